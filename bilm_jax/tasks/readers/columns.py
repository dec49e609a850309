"""Which column of a table holds the text, and which the label."""

import logging
import re
from collections import Counter
from dataclasses import dataclass
from typing import NoReturn, Self

from bilm_jax.errors import BilmError
from bilm_jax.tasks.readers.layouts import Table
from bilm_jax.tasks.schemes import scheme_of

_LABELS = ["class", "category", "sentiment", "target", "labels"]
_TAGS = ["tags", "ner", "ner_tag", "ner_tags", "pos", "upos", "entity"]
# By whether a row is a word: the name that is taken first, and then the others.
TEXT_NAMES = {
    False: ["text", "sentence", "review", "tweet", "token", "tokens", "word", "words"],
    True: ["token", "tokens", "word", "words", "form", "text"],
}
LABEL_NAMES = {
    False: ["label", *_LABELS, "tag", "tags"],
    True: ["tag", "label", *_LABELS, *_TAGS],
}
# As GLUE, SuperGLUE, SNLI, SICK, FEVER and Transformers name the two texts of an example.
PAIR_NAMES = [
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence_a", "sentence_b"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("claim", "evidence"),
    ("#1 string", "#2 string"),
]
_FLAGS = "Name the columns with --text-column and --label-column"
_PAIRS = "--task pairs reads two texts"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Columns:
    """The user's choices: a name, a number from 1, or nothing."""

    by_word: bool
    text: str | None = None
    label: str | None = None

    @classmethod
    def of(cls, by_word: bool, text: str | int | None, label: str | int | None) -> Self:
        return cls(by_word, *(None if x is None else str(x) for x in (text, label)))

    def is_header(self, cells: list[str]) -> bool:
        if len(cells) < 2:
            return False
        if named := [x.lower() for x in (self.text, self.label) if x and not x.isdecimal()]:
            return not set(named).isdisjoint(cells)
        usual = TEXT_NAMES[self.by_word], LABEL_NAMES[self.by_word]
        has_both = all(set(names) & set(cells) for names in usual)
        return has_both or (not self.by_word and named_pair(cells) is not None)

    def find(self, table: Table, width: int) -> tuple[int, int]:
        """Returns the places of the text and the label, from 0."""
        if not self.by_word and not self.text and (pair := named_pair(table.header)):
            raise BilmError(
                f"{table.name} has two texts, '{pair[0]}' and '{pair[1]}'. --task pairs reads "
                "both. To classify one of them alone, name it with --text-column."
            )
        text = place(table, width, self.text, TEXT_NAMES[self.by_word], "--text-column")
        label = place(table, width, self.label, LABEL_NAMES[self.by_word], "--label-column")
        if text is None and label is None and not table.header:
            return self._unnamed_words(table, width) if self.by_word else _unnamed(table, width)
        if (width == 2 and (self.text or self.label)) or (self.by_word and not table.header):
            if text is None and label is not None:
                text = 1 if label == 0 else 0
            if label is None:
                label = 0 if text == width - 1 else width - 1
        if text is None or label is None or text == label:
            _refuse_unclear(table, width, "it is not clear which columns to read")
        return text, label

    def _unnamed_words(self, table: Table, width: int) -> tuple[int, int]:
        firsts, lasts = _outer_columns(table)
        numbered = width > 2 and all(re.fullmatch(r"[\d.-]+", x) for x in firsts)
        if numbered or len(lasts) > len(firsts):
            refuse(table, "the first column does not look like words, or the last like tags")
        return 0, width - 1

    def warn_of_rivals(self, table: Table, width: int, places: tuple[int, int]) -> None:
        """Of a column that is left out, though it may be what the user meant."""
        text, label = places
        others = [i for i in range(width) if i not in places]
        if self.by_word and not self.label:
            for other in (i for i in others if _marks_entities(table.column(i))):
                log.warning(
                    f"{table.name}: the tags are read from column {table.column_name(label)}, but "
                    f"column {table.column_name(other)} marks spans. --label-column chooses."
                )
        if not self.by_word and not self.text:
            for other in (i for i in others if is_prose(table, i)):
                log.warning(
                    f"{table.name}: only column {table.column_name(text)} is read, but column "
                    f"{table.column_name(other)} has text too. {_PAIRS}; --text-column chooses."
                )

    def refuse_unknown_header(self, table: Table, texts: list[str], labels: list[str]) -> None:
        """A header of unknown names shows as a first label that is unlike the others."""
        if table.header or len(labels) < 3 or labels[0] in labels[1:]:
            return
        text = texts[0].lower()
        label = labels[0].lower()
        others = Counter(labels[1:])
        known = text in TEXT_NAMES[self.by_word] or label in ("label", "tag", *_LABELS)
        if self.by_word:
            odd = others.most_common(1)[0][0][:2].isupper() and not labels[0][:2].isupper()
        else:
            others_repeat = len(labels) > 4 and min(others.values()) > 1
            odd = others_repeat or all(map(str.isdecimal, others))
        are_names = all(re.fullmatch(r"[^\W\d][\w-]*( \w+)?", x) for x in (text, label))
        if (known or odd) and are_names:
            refuse(table, "the first row may be a header. If it is not, add one")


def named_pair(header: list[str]) -> tuple[str, str] | None:
    return next((pair for pair in PAIR_NAMES if set(pair) <= set(header)), None)


def is_prose(table: Table, column: int) -> bool:
    cells = table.column(column)
    return sum(len(re.findall(r"[^\W\d]\S* ", cell[:200])) > 1 for cell in cells) > len(cells) / 2


def place(table: Table, width: int, given: str | None, names: list[str], flag: str) -> int | None:
    """The column that the user gave, or else the one that has one of the usual `names`."""
    if given and given.lower() in table.header:
        return table.header.index(given.lower())
    if given and given in map(str, range(1, width + 1)):
        return int(given) - 1
    if given:
        refuse(table, f"it has no column '{given}', which {flag} names")
    found = [name for name in table.header if name in names[:1]]
    found = found or [name for name in table.header if name in names]
    if len(found) > 1:
        refuse(table, f"{flag} could be {' or '.join(map(repr, found))}")
    return table.header.index(found[0]) if found else None


def refuse(table: Table, problem: str, remedy: str = _FLAGS) -> NoReturn:
    first = table.header or table.filled_rows()[0].cells
    shown = table.delimiter.join(first)[:80]
    raise BilmError(f"{table.name} begins {shown!r}, and {problem}. {remedy}.")


def _refuse_unclear(table: Table, width: int, problem: str) -> NoReturn:
    if sum(is_prose(table, i) for i in range(width)) > 1:
        refuse(table, f"{problem}. It has several columns of text, and {_PAIRS}")
    refuse(table, problem)


def _outer_columns(table: Table) -> tuple[Counter[str], Counter[str]]:
    rows = table.filled_rows()
    return Counter(row.cells[0] for row in rows), Counter(row.cells[-1] for row in rows)


def _unnamed(table: Table, width: int) -> tuple[int, int]:
    firsts, lasts = _outer_columns(table)
    if table.delimiter == " ":
        label = 0
        if 1 < len(lasts) < len(firsts) and all(re.search(r"\w", x) for x in lasts):
            refuse(table, "the label may be the last word of a line, which is column 2")
    else:
        # Labels repeat and, where that tells nothing, they are the column without spaces.
        first, last = ((len(x), any(" " in cell for cell in x)) for x in (firsts, lasts))
        if width > 2 or first == last:
            _refuse_unclear(table, width, "it is not clear which column holds the labels")
        label = int(last < first)
    counts = list((lasts if label else firsts).values())
    if len(counts) > 4 and counts.count(1) > len(counts) / 2:
        refuse(table, "no column looks like labels, since most values occur only once")
    return 1 - label, label


def _marks_entities(cells: list[str]) -> bool:
    """CoNLL-2003's third column marks spans too, but they are syntactic chunks."""
    tags = Counter(cells)
    is_chunks = "B-NP" in tags or "I-NP" in tags
    return "" not in tags and not is_chunks and scheme_of(tags) in ("prefix", "suffix")
