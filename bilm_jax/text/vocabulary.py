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
from bilm_jax.text.reader import read_whole
from bilm_jax.text.tables import loose_cells

VOCABULARY_FILE = "vocab.txt"
_END_OF_LIST = "!!!MAXTERMID"  # a row of the benchmark's official file, which bilm-tf skips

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
    lines = enumerate(read_whole(path, encoding), 1)
    rows = {
        number: line.split() for number, line in lines if line.strip() not in ("", _END_OF_LIST)
    }
    if not rows:
        raise BilmError(f"{path} has no words in it.")
    words = _word_column(rows, str(path))
    distinct = list(dict.fromkeys(words))
    if repeats := len(words) - len(distinct):
        log.warning(f"{path}: {repeats:,} duplicate rows were left out; the first of each stands.")
    return distinct


def read_bilm_tf_vocabulary(path: PathLike) -> Vocabulary:
    """Line i names word i of bilm-tf's softmax, so no line may be corrected or moved."""
    rows = [row for row in map(str.strip, read_whole(path, "utf-8")) if row != _END_OF_LIST]
    if missing := [marker for marker in MARKERS if marker not in rows]:
        raise BilmError(f"{path} lacks {' '.join(missing)}, so bilm-tf did not train with it.")
    # bilm-tf gives a repeated word its last row. The rows that no word reaches get made-up names.
    last = {word: i for i, word in enumerate(rows)}
    usable = (len(word.split()) == 1 and last[word] == i for i, word in enumerate(rows))
    return Vocabulary(
        [w if ok else f"<unused-{i}>" for i, (w, ok) in enumerate(zip(rows, usable, strict=True))]
    )


def _word_column(rows: dict[int, list[str]], name: str) -> list[str]:
    plain = [" ".join(row) for row in rows.values() if row[0] not in MARKERS]
    if re.match(r'[\[{]\s*"[^"]+"\s*[:,]', " ".join(plain[:2])):
        raise BilmError(f"{name} is JSON. A vocabulary has one word a row.")
    if delimiter := _delimiter(plain):
        rows = {n: loose_cells(" ".join(row), delimiter) for n, row in rows.items()}
    elif _are_quoted(rows.values()):
        rows = {n: [_unquoted(cell) for cell in row] for n, row in rows.items()}
    pairs = {number: row for number, row in rows.items() if len(row) > 1}
    numbers = [sum(_is_number(row[side]) for row in pairs.values()) for side in (0, 1)]
    count_side, first = int(numbers[0] <= numbers[1]), next(iter(rows))
    if len(pairs.get(first, ())) == 2 and any(numbers) and not any(map(_is_number, rows[first])):
        log.info(f"{name}: the first row is a header.")
        del rows[first], pairs[first]
    for number, row in pairs.items():
        if len(row) > 2 or not _is_number(row[count_side]) or len(row[1 - count_side].split()) != 1:
            raise BilmError(
                f"{name}, line {number}: expected a word, or a word and its count, but found "
                f"{' '.join(row)[:60]!r}. Remove or mend the line."
            )
    return [row[1 - count_side] if len(row) > 1 else row[0] for row in rows.values() if row]


def _delimiter(lines: list[str]) -> str | None:
    """Returns the comma or semicolon that divides a word from its count on most lines, if any."""
    count = r'"?\d+(\.\d+)?([eE][-+]?\d+)?"?'
    for delimiter in ",;":
        word_first = rf"[^\d\s].*{delimiter} ?{count}({delimiter}.*)?"
        count_first = rf"{count}{delimiter}.*[^\d\s,].*"
        counted = f"{word_first}|{count_first}"
        if 2 * sum(bool(re.fullmatch(counted, line[:200])) for line in lines) >= len(lines) > 0:
            return delimiter
    return None


def _are_quoted(rows: Iterable[list[str]]) -> bool:
    """Whether every word is in quotes, as R and pandas can write them."""
    return all(_is_number(cell) or _unquoted(cell) != cell for row in rows for cell in row)


def _unquoted(cell: str) -> str:
    if len(cell) > 2 and cell[0] == cell[-1] == '"':
        return cell[1:-1].replace('""', '"')
    return cell


def _is_number(text: str) -> bool:
    return re.fullmatch(r"-?\d[\d,.]*([eE][-+]?\d+)?", text) is not None
