"""The words that the softmax predicts, and the files that list them."""

import logging
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Self

import numpy as np
from etils import epath

from bilm_jax.errors import BilmError, DamagedError
from bilm_jax.io.paths import PathLike, locate
from bilm_jax.text.characters import MARKERS
from bilm_jax.text.reader import read_lines

VOCABULARY_FILE = "vocab.txt"

log = logging.getLogger(__name__)


class Vocabulary:
    """A word's id is its place in `words`, which hold the three markers somewhere."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self.bos, self.eos, self.unk = (self.words.index(marker) for marker in MARKERS)

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def index(self) -> dict[str, int]:
        return {word: i for i, word in enumerate(self.words)}

    def ids(self, words: Iterable[str]) -> np.ndarray:
        return np.array([self.index.get(word, self.unk) for word in words], np.int32)

    def save(self, folder: PathLike) -> None:
        (epath.Path(folder) / VOCABULARY_FILE).write_bytes(as_lines(self.words))

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """The vocabulary of a corpus, run or export, exactly in its stored order."""
        path = epath.Path(folder) / VOCABULARY_FILE
        try:
            return cls(path.read_bytes().decode("utf-8-sig").split())
        except (FileNotFoundError, ValueError) as error:
            raise DamagedError(f"{path} is missing or damaged: {error}") from None


def as_lines(words: Iterable[str]) -> bytes:
    return "".join(f"{word}\n" for word in words).encode()


def read_word_list(path: PathLike, encoding: str = "utf-8") -> list[str]:
    """The words of a user's file, in order: one a row, with or without a count on either side."""
    if not locate(path).exists() or locate(path).is_dir():
        raise BilmError(f"{path}: no such vocabulary file.")
    with locate(path).open("rb") as file:
        lines = [line for block in read_lines(file, str(path), encoding) for line in block]
    rows = {number: line.split() for number, line in enumerate(lines, 1) if line.strip()}
    if not rows:
        raise BilmError(f"{path} has no words in it.")
    words = _word_column(rows, str(path))
    distinct = list(dict.fromkeys(words))
    if repeats := len(words) - len(distinct):
        log.warning(f"{path}: {repeats:,} duplicate rows were left out; the first of each stands.")
    return distinct


def _word_column(rows: dict[int, list[str]], name: str) -> list[str]:
    plain = [row for row in rows.values() if row[0] not in MARKERS]
    if plain and all(len(row) == 1 and re.fullmatch(r".+[,;]\d+", row[0]) for row in plain):
        return [_unquote(re.sub(r"[,;]\d*$", "", row[0])) for row in rows.values()]
    pairs = {number: row for number, row in rows.items() if len(row) > 1}
    counted = [sum(_is_number(row[side]) for row in pairs.values()) for side in (0, 1)]
    count_side = 0 if counted[0] > counted[1] else 1
    for number, row in pairs.items():
        if len(row) > 2 or not _is_number(row[count_side]):
            raise BilmError(
                f"{name}, line {number}: expected a word, or a word and its count, but found "
                f"{' '.join(row)[:60]!r}. Remove or mend the line."
            )
    return [row[1 - count_side] if len(row) > 1 else row[0] for row in rows.values()]


def _unquote(cell: str) -> str:
    quoted = len(cell) > 2 and cell[0] == cell[-1] == '"'
    return cell[1:-1].replace('""', '"') if quoted else cell


def _is_number(text: str) -> bool:
    return re.fullmatch(r"-?\d[\d,.]*(e[-+]?\d+)?", text) is not None
