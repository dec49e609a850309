"""Files of word senses, each with a sentence that uses it."""

import re
from typing import NamedTuple

from bilm_jax.errors import BilmError
from bilm_jax.io.paths import PathLike
from bilm_jax.tasks.raw_text import check_tokens
from bilm_jax.tasks.readers.layouts import read_table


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


def read_senses(path: PathLike, encoding: str = "utf-8") -> list[SenseUse]:
    """A sense (`lemma%...`), the index of its word from 0, and the tokenized sentence."""

    def is_header(cells: list[str]) -> bool:
        return len(cells) == 3 and all(re.fullmatch(r"[^\W\d][\w ]*", cell) for cell in cells)

    table, uses = read_table(path, encoding, by_word=False, is_header=is_header), []
    sentences: dict[str, tuple[str, ...]] = {}
    for row in (row for row in table.rows if row.cells):
        cells = row.cells
        if len(cells) != 3 or "%" not in cells[0] or not re.fullmatch(r"\d{1,9}", cells[1]):
            raise table.malformed(row, "expected lemma%sense, a word's index and a sentence")
        words = sentences.setdefault(cells[2], tuple(cells[2].split()))
        if int(cells[1]) >= len(words):
            raise table.malformed(row, f"the index is past the sentence's {len(words)} words")
        check_tokens(words, table.where(row))
        uses.append(SenseUse(cells[0], int(cells[1]), words))
    if not uses:
        raise BilmError(f"{table.name} has no examples.")
    return uses
