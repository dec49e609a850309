"""Which column of a table holds the text, and which the label."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import NoReturn, Self

from bilm_jax.errors import BilmError
from bilm_jax.tasks.layouts import Table

_LABELS = ["class", "category", "sentiment", "target", "labels"]
_TAGS = ["tags", "ner", "ner_tag", "ner_tags", "pos", "upos", "entity"]
# By whether a row is a word: the name that is taken first, and then the others.
_TEXT_NAMES = {
    False: ["text", "sentence", "review", "tweet", "token", "tokens", "word", "words"],
    True: ["token", "tokens", "word", "words", "form", "text"],
}
_LABEL_NAMES = {
    False: ["label", *_LABELS, "tag", "tags"],
    True: ["tag", "label", *_LABELS, *_TAGS],
}
_FLAGS = "Name the columns with --text-column and --label-column"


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
        named = [x.lower() for x in (self.text, self.label) if x and not x.isdecimal()]
        usual = _TEXT_NAMES[self.by_word], _LABEL_NAMES[self.by_word]
        return len(cells) > 1 and all(set(x) & set(cells) for x in ([named] if named else usual))

    def find(self, table: Table, width: int) -> tuple[int, int]:
        """Returns the places of the text and the label, from 0."""
        text = _place(table, width, self.text, _TEXT_NAMES[self.by_word], "--text-column")
        label = _place(table, width, self.label, _LABEL_NAMES[self.by_word], "--label-column")
        if text is None and label is None and not table.header:
            return self._unnamed(table, width)
        if (width == 2 and (self.text or self.label)) or (self.by_word and not table.header):
            text = text if text is not None else None if label is None else int(label == 0)
            label = label if label is not None else 0 if text == width - 1 else width - 1
        if text is None or label is None or text == label:
            _refuse(table, "it is not clear which columns to read")
        return text, label

    def _unnamed(self, table: Table, width: int) -> tuple[int, int]:
        rows = [row.cells for row in table.rows if row.cells]
        firsts, lasts = (Counter(cells[side] for cells in rows) for side in (0, -1))
        if self.by_word:
            numbered = width > 2 and all(re.fullmatch(r"[\d.-]+", x) for x in firsts)
            if numbered or len(lasts) > len(firsts):
                _refuse(table, "the first column does not look like words, or the last like tags")
            return 0, width - 1
        if table.delimiter == " ":
            label = 0
            if 1 < len(lasts) < len(firsts) and all(re.search(r"\w", x) for x in lasts):
                _refuse(table, "the label may be the last word of a line, which is column 2")
        else:
            # Labels repeat and, where that tells nothing, they are the column without spaces.
            first, last = ((len(x), any(" " in cell for cell in x)) for x in (firsts, lasts))
            if width > 2 or first == last:
                _refuse(table, "it is not clear which column holds the labels")
            label = int(last < first)
        counts = list((firsts, lasts)[label].values())
        if len(counts) > 4 and counts.count(1) > len(counts) / 2:
            _refuse(table, "no column looks like labels, since most values occur only once")
        return 1 - label, label

    def refuse_unknown_header(self, table: Table, texts: list[str], labels: list[str]) -> None:
        """A header of unknown names shows as a first label that is unlike the others."""
        if table.header or len(labels) < 3 or labels[0] in labels[1:]:
            return
        first, others = [texts[0].lower(), labels[0].lower()], Counter(labels[1:])
        known = first[0] in _TEXT_NAMES[self.by_word] or first[1] in ("label", "tag", *_LABELS)
        if self.by_word:
            odd = others.most_common(1)[0][0][:2].isupper() and not labels[0][:2].isupper()
        else:
            odd = (len(labels) > 4 and min(others.values()) > 1) or all(map(str.isdecimal, others))
        if (known or odd) and all(re.fullmatch(r"[^\W\d][\w-]*( \w+)?", x) for x in first):
            _refuse(table, "the first row may be a header. If it is not, add one")


def _place(table: Table, width: int, given: str | None, names: list[str], flag: str) -> int | None:
    if given and given.lower() in table.header:
        return table.header.index(given.lower())
    if given and given in map(str, range(1, width + 1)):
        return int(given) - 1
    if given:
        _refuse(table, f"it has no column '{given}', which {flag} names")
    found = [name for name in table.header if name == names[0]]
    if len(found := found or [name for name in table.header if name in names]) > 1:
        _refuse(table, f"{flag} could be {' or '.join(map(repr, found))}")
    return table.header.index(found[0]) if found else None


def _refuse(table: Table, problem: str) -> NoReturn:
    first = table.header or next(row.cells for row in table.rows if row.cells)
    shown = table.delimiter.join(first)[:80]
    raise BilmError(f"{table.name} begins {shown!r}, and {problem}. {_FLAGS}.")
