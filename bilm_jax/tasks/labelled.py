"""Labelled text: tagged words and classified sentences."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from bilm_jax.errors import BilmError
from bilm_jax.io.paths import PathLike
from bilm_jax.tasks.columns import Columns
from bilm_jax.tasks.layouts import Table, read_table
from bilm_jax.text.tables import Row
from bilm_jax.text.tokenizers import Tokenizer

MAX_TASK_TOKENS = 5_000  # in one example
MAX_LABELS = 5_000

_SENTENCE_COLUMN = r"sent(ence)?[ _-]?(id|idx|index|no|num|number|#)?"

log = logging.getLogger(__name__)


class Example(NamedTuple):
    words: list[str]
    labels: list[str]
    """One for each word, or one for the sentence."""


def read_labelled(
    paths: Sequence[PathLike], columns: Columns, tokenizer: Tokenizer, encoding: str = "utf-8"
) -> list[list[Example]]:
    """Reads a task's files. The first settles the columns for any other that has no header."""
    parts, settled, known = list[list[Example]](), dict[int, tuple[int, int]](), set[str]()
    for path in paths:
        table = read_table(path, encoding, columns.by_word, columns.is_header)
        if not (rows := [row for row in table.rows if row.cells]):
            raise BilmError(f"{table.name} has no examples.")
        prose = table.delimiter == " " and not columns.by_word
        width = 2 if prose else max(2, len(table.header or rows[0].cells))
        places = (not table.header and settled.get(width)) or columns.find(table, width)
        settled.setdefault(width, places)
        pairs = [_pair(table, row, places, None if prose else width) for row in rows]
        texts, labels = map(list, zip(*pairs, strict=True))
        if not (parts and labels[0] in known):
            columns.refuse_unknown_header(table, texts, labels)
        if columns.by_word:
            examples = _sentences(table, pairs, width)
        else:
            examples = [Example(tokenizer.tokenize(text), [label]) for text, label in pairs]
            for row, example in zip(rows, examples, strict=True):
                check_length(table, row, example.words)
        _describe(table, examples, Counter(labels), known)
        parts.append(examples)
        known = known or set(labels)
    return parts


def check_length(table: Table, row: Row, words: Sequence[str]) -> None:
    if len(words) > MAX_TASK_TOKENS:
        raise table.malformed(row, f"the example is over the limit of {MAX_TASK_TOKENS:,} tokens")


def _pair(table: Table, row: Row, places: tuple[int, int], width: int | None) -> tuple[str, str]:
    """With no `width`, the label is the first or last word of a line, and the text is the rest."""
    cells = row.cells
    if width is None:
        cut, width = -1 if places[1] else 1, 2
        cells = [" ".join(cells[:cut]), " ".join(cells[cut:])]
    text, label = ("".join(cells[i : i + 1]) for i in places)
    if len(table.header) == width >= len(cells) and not (text and label):
        raise table.malformed(row, f"'{table.header[places[bool(text)]]}' is empty")
    if not text or not label or len(cells) > width or (len(cells) < width and not table.header):
        raise table.malformed(
            row,
            f"expected a text in column {places[0] + 1} and a label in column {places[1] + 1}, of "
            f"{width} divided by {table.delimiter!r} (a text with that in it needs quotes)",
        )
    return text, label


def _sentences(table: Table, pairs: list[tuple[str, str]], width: int) -> list[Example]:
    """A sentence ends at an empty row, or where a column of sentence numbers has a new one."""
    ids = [i for i, name in enumerate(table.header) if re.fullmatch(_SENTENCE_COLUMN, name)][:1]
    examples, words, current = [Example([], [])], iter(pairs), ""
    for row in table.rows:
        number = "".join(row.cells[i] for i in ids if i < len(row.cells)) or current
        if examples[-1].words and (not row.cells or number != current):
            examples.append(Example([], []))
        if row.cells:
            for part, value in zip(examples[-1], next(words), strict=True):
                part.append(value)
            check_length(table, row, examples[-1].words)
        current = number
    if len(examples) == 1 and width > 2 and not ids and table.header[:2] != ["id", "form"]:
        raise BilmError(
            f"{table.name} does not say where sentences end. Put an empty row after each, or name "
            "the column of their numbers `sentence` in a header."
        )
    return [example for example in examples if example.words]


def _describe(table: Table, examples: list[Example], labels: Counter[str], known: set[str]) -> None:
    words, own = (" ".join(part)[:100] for part in examples[0])
    first = f"The first example is {words!r}, labelled {own!r}"
    remedy = "If that is wrong, see --text-column and --label-column."
    if len(labels) > MAX_LABELS:
        problem = f"has {len(labels):,} different labels; the limit is {MAX_LABELS:,}"
        raise BilmError(f"{table.name} {problem}. {first}. {remedy}")
    if known and known.isdisjoint(labels):
        raise BilmError(f"{table.name} has none of the training file's labels. {first}. {remedy}")
    shown = ", ".join(repr(label[:30]) for label, _ in labels.most_common(5))
    log.info(f"{table.name}: {len(examples):,} examples, {len(labels):,} labels, such as {shown}")
    log.info(f"  {first}")
