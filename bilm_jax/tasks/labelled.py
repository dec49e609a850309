"""Labelled text: tagged words, classified sentences, and uses of word senses."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bilm_jax.errors import BilmError
from bilm_jax.io.paths import PathLike, locate
from bilm_jax.text.reader import read_lines
from bilm_jax.text.tokenizers import Tokenizer

MAX_TASK_TOKENS = 5_000  # in one example
MAX_LABELS = 5_000

_LABEL_NAMES = {"label", "labels", "class", "category", "sentiment", "target", "tag", "tags", "ner"}
_LABEL_NAMES |= {"ner_tag", "pos", "upos", "entity", "sense", "key"}
_TEXT_NAMES = {"text", "sentence", "review", "tweet", "token", "tokens", "word", "words", "form"}
_DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons", " ": "spaces"}
_CONLLU_COLUMNS, _FORM, _UPOS = 10, 1, 3

log = logging.getLogger(__name__)


class Example(NamedTuple):
    words: list[str]
    labels: list[str]
    """One for each word, or one for the sentence."""


class SenseUse(NamedTuple):
    sense: str
    position: int
    words: tuple[str, ...]

    @property
    def lemma(self) -> str:
        """The lemma, with its part of speech if the sense is a WordNet key. WordNet's types 3 and 5
        are both adjectives."""
        lemma, _, rest = self.sense.partition("%")
        return f"{lemma}%{rest[:1].replace('5', '3')}" if re.match(r"[1-5]:", rest) else lemma


class _Lines:
    """A file's lines that have content, each under its number."""

    def __init__(self, path: PathLike, encoding: str) -> None:
        self.name = str(path)
        with locate(path).open("rb") as file:
            self.all = [line for block in read_lines(file, self.name, encoding) for line in block]
        self.filled = {n: line for n, line in enumerate(self.all, 1) if line.strip()}
        if not self.filled:
            raise BilmError(f"{self.name} has no examples.")

    def malformed(self, number: int, problem: str) -> BilmError:
        return BilmError(f"{self.name}, line {number}: {problem}: {self.all[number - 1][:80]!r}")

    def delimiter(self) -> str:
        """Spaces, unless a header or the first lines show another."""
        sample = list(self.filled.values())[:200]
        if sum("\t" in line for line in sample) >= len(sample) / 2:
            return "\t"
        first_words = {line.split()[0] for line in sample}
        for delimiter in ",;":
            rows = [_trimmed(next(csv.reader([x[:50_000]], delimiter=delimiter))) for x in sample]
            divided = [row for row in rows if len(row) > 1]
            if _header(rows[0]):
                return delimiter
            if len(divided) > 0.7 * sum(map(bool, rows)):
                # Sentences have commas too, so one of the outer columns must look like labels.
                firsts, lasts = ({row[i] for row in divided} for i in (0, -1))
                one_word = sum(" " not in row[0] for row in divided) > 0.9 * len(divided)
                if one_word or len(firsts) <= len(divided) / 2 or len(lasts) <= len(first_words):
                    return delimiter
        return " "

    def rows(self, delimiter: str, quoted: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line and its fields. A row of only delimiters has none. Between tabs,
        quotes hold a tab or a line break together only if `quoted`."""
        if delimiter in "\t " and not quoted:
            for number, line in enumerate(self.all, 1):
                fields = line.split() if delimiter == " " else map(_unquoted, line.split("\t"))
                yield number, _trimmed(list(fields))
            return
        lines = (line + "\n" for line in self.all)
        reader, number = csv.reader(lines, delimiter=delimiter, strict=True), 1
        try:
            for fields in reader:
                yield number, _trimmed(fields)
                number = reader.line_num + 1
        except csv.Error as error:
            problem = f"its quotes do not close, or it is too long ({error})"
            raise self.malformed(number, problem) from None


def read_tagged(path: PathLike, encoding: str = "utf-8") -> list[Example]:
    """CoNLL-U with its universal tags, or a word and its tag on each line. The tag is the last
    column unless a header says otherwise, and a blank line ends a sentence."""
    lines = _Lines(path, encoding)
    first = next((line for line in lines.filled.values() if not line.startswith("#")), "")
    is_conllu = re.match(r"[\d.-]+\t", first) and first.count("\t") >= _CONLLU_COLUMNS - 1
    examples = [Example([], [])]
    for number, pair in _conllu_pairs(lines) if is_conllu else _column_pairs(lines):
        if pair:
            examples[-1].words.append(pair[0])
            examples[-1].labels.append(pair[1])
            _check_length(lines, number, examples[-1].words)
        elif examples[-1].words:
            examples.append(Example([], []))
    return _some(lines, [example for example in examples if example.words])


def read_classified(path: PathLike, tokenizer: Tokenizer, encoding: str = "utf-8") -> list[Example]:
    """A label and a text on each row. Without a header the label is first, unless only the last
    column looks like labels."""
    lines = _Lines(path, encoding)
    delimiter = lines.delimiter()
    try:
        examples = _classified(lines, tokenizer, delimiter)
    except BilmError as error:
        if delimiter != "\t":
            raise
        try:  # as a spreadsheet or pandas writes a text with a tab or a line break in it
            examples = _classified(lines, tokenizer, delimiter, quoted=True)
        except BilmError:
            raise error from None
    return _some(lines, examples)


def _classified(
    lines: _Lines, tokenizer: Tokenizer, delimiter: str, quoted: bool = False
) -> list[Example]:
    rows = [(number, fields) for number, fields in lines.rows(delimiter, quoted) if fields]
    if delimiter == " ":
        rows = [(number, _trimmed([first, " ".join(rest)])) for number, (first, *rest) in rows]
    if rows and (header := _header(rows[0][1])):
        (text, label), columns = header, len(rows.pop(0)[1])
    else:
        firsts, lasts = ({fields[i] for _, fields in rows} for i in (0, -1))
        label = int(max(map(len, lasts), default=0) < max(map(len, firsts), default=0))
        label *= len(lasts) <= len(firsts)
        text, columns = 1 - label, 2
    examples = []
    for number, fields in rows:
        if not max(text, label) < len(fields) <= columns or not fields[label] or not fields[text]:
            raise lines.malformed(
                number,
                f"expected a label and a text in {columns} columns divided by "
                f"{_DELIMITERS[delimiter]} (more columns need a header that names `label` and "
                "`text`, and a text with the delimiter in it needs quotes)",
            )
        examples.append(Example(tokenizer.tokenize(fields[text]), [fields[label]]))
        _check_length(lines, number, examples[-1].words)
    return examples


def read_senses(path: PathLike, encoding: str = "utf-8") -> list[SenseUse]:
    """A sense (`lemma%...`), the index of its word from 0, and the tokenized sentence."""
    lines, uses = _Lines(path, encoding), []
    sentences: dict[str, tuple[str, ...]] = {}
    rows = [(number, fields) for number, fields in lines.rows(lines.delimiter()) if fields]
    has_header = rows and "%" not in rows[0][1][0] and not any(map(str.isdecimal, rows[0][1]))
    for number, fields in rows[1:] if has_header else rows:
        if len(fields) != 3 or "%" not in fields[0] or not re.fullmatch(r"\d{1,9}", fields[1]):
            raise lines.malformed(number, "expected lemma%sense, a word's index and a sentence")
        words = sentences.setdefault(fields[2], tuple(fields[2].split()))
        if int(fields[1]) >= len(words):
            raise lines.malformed(number, f"the index is past the sentence's {len(words)} words")
        _check_length(lines, number, words)
        uses.append(SenseUse(fields[0], int(fields[1]), words))
    if not uses:
        raise BilmError(f"{lines.name} has no examples.")
    return uses


def _conllu_pairs(lines: _Lines) -> Iterator[tuple[int, tuple[str, str] | None]]:
    for number, line in enumerate(lines.all, 1):
        fields = _trimmed(line.split("\t"))
        if not fields or line.startswith("#"):
            yield number, None
        elif len(fields) != _CONLLU_COLUMNS or not re.fullmatch(r"\d+([-.]\d+)?", fields[0]):
            raise lines.malformed(number, "expected CoNLL-U's ten columns, divided by tabs")
        elif fields[0].isdecimal():  # not a multiword range or an empty node
            yield number, (fields[_FORM], fields[_UPOS])


def _column_pairs(lines: _Lines) -> Iterator[tuple[int, tuple[str, str] | None]]:
    delimiter, (word, tag), columns = lines.delimiter(), (0, -1), 0
    for number, fields in lines.rows(delimiter):
        if not fields or fields[0] == "-DOCSTART-":
            yield number, None
            continue
        if not columns:
            columns = max(2, len(fields))
            if header := _header(fields):
                word, tag = header
                continue
        if len(fields) != columns or not fields[word] or not fields[tag]:
            problem = f"expected a word and its tag in {columns} columns divided by "
            raise lines.malformed(number, problem + _DELIMITERS[delimiter])
        yield number, (fields[word], fields[tag])


def _header(fields: list[str]) -> tuple[int, int] | None:
    """The columns of the text and of the label, if this row names them."""
    names = [field.lower() for field in fields]
    text, label = (
        [i for i, x in enumerate(names) if x in kind] for kind in (_TEXT_NAMES, _LABEL_NAMES)
    )
    label += [names.index("label")] if "label" in names else []
    return (text[0], label[-1]) if text and label else None


def _unquoted(field: str) -> str:
    """Removes a spreadsheet's quoting. In a file of tabs, any other quotation mark is text."""
    quoted = re.fullmatch(r'"((?:[^"]|"")+)"', field)
    return quoted[1].replace('""', '"') if quoted and quoted[1] == quoted[1].strip() else field


def _trimmed(fields: list[str]) -> list[str]:
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _check_length(lines: _Lines, number: int, words: Sequence[str]) -> None:
    if len(words) > MAX_TASK_TOKENS:
        problem = f"the example is longer than the limit of {MAX_TASK_TOKENS:,} tokens"
        raise lines.malformed(number, problem)


def _some(lines: _Lines, examples: list[Example]) -> list[Example]:
    """Says what was read, since columns without a header can be taken for one another."""
    if not examples:
        raise BilmError(f"{lines.name} has no examples.")
    labels = Counter(label for example in examples for label in example.labels)
    shown = ", ".join(repr(label[:30]) for label, _ in labels.most_common(5))
    if len(labels) > MAX_LABELS:
        raise BilmError(
            f"{lines.name} has {len(labels):,} different labels, such as {shown}; the limit is "
            f"{MAX_LABELS:,}. If those are not labels, add a header that names `text` and `label`."
        )
    log.info(f"{lines.name}: {len(examples):,} examples, {len(labels):,} labels, such as {shown}")
    return examples
