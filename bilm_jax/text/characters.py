"""Words as the character ids that the encoder reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Int

SENTENCE_START, SENTENCE_END, WORD_START, WORD_END, PADDING = range(256, 261)
CHARACTERS = 261
BOS, EOS, UNK = MARKERS = ("<S>", "</S>", "<UNK>")


@dataclass(frozen=True)
class Spellings:
    """The UTF-8 bytes of many words in one array, so that millions of them open at once."""

    data: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, words: Sequence[str]) -> Self:
        encoded = [word.encode("utf-8", "ignore") for word in words]
        sizes = np.array([len(word) for word in encoded], np.int64)
        # The last byte gives an empty word something to point at.
        data = np.frombuffer(b"".join(encoded) + b"\n", np.uint8)
        return cls(data, np.cumsum(sizes) - sizes, sizes)

    @classmethod
    def of_lines(cls, lines: bytes) -> Self:
        data = np.frombuffer(lines, np.uint8)
        ends = np.flatnonzero(data == ord("\n"))
        starts = np.concatenate([[0], ends[:-1] + 1])
        return cls(data, starts, ends - starts)

    def __len__(self) -> int:
        return len(self.sizes)

    def word(self, index: int) -> str:
        start = self.starts[index]
        return self.data[start : start + self.sizes[index]].tobytes().decode()

    def character_ids(
        self, words: Int[np.ndarray, " words"], max_characters: int
    ) -> Int[np.ndarray, "words chars"]:
        """Word-start, the bytes (cut even inside a character), word-end, padding."""
        sizes = self.sizes[words]
        # Enough bytes to recognise a marker, even when words are cut shorter than one.
        columns = np.arange(max(len(EOS), min(sizes.max(initial=0), max_characters - 2)))
        letters = self.data.take(self.starts[words, None] + columns, mode="clip").astype(np.int16)
        kept = np.minimum(sizes, max_characters - 2)
        for marker, character in ((BOS, SENTENCE_START), (EOS, SENTENCE_END)):
            same = (letters[:, : len(marker)] == list(marker.encode())).all(axis=1)
            found = same & (sizes == len(marker))
            letters[found, 0], kept[found] = character, 1
        letters[columns >= kept[:, None]] = PADDING
        letters = letters[:, : max_characters - 2]

        ids = np.full((len(words), max_characters), PADDING, np.int16)
        ids[:, 0] = WORD_START
        ids[:, 1 : 1 + letters.shape[1]] = letters
        ids[np.arange(len(words)), kept + 1] = WORD_END
        return ids


def columns_needed(ids: Int[np.ndarray, "words chars"]) -> Int[np.ndarray, " words"]:
    """Returns the width that each word needs: its characters and one of padding, since all later
    windows of pure padding give the same response."""
    return np.minimum((ids != PADDING).sum(axis=1) + 1, ids.shape[1])


def marker_ids(max_characters: int) -> Int[np.ndarray, "direction chars"]:
    """Returns the character ids of `<S>` and `</S>`, with which the two directions start."""
    return Spellings.of([BOS, EOS]).character_ids(np.arange(2), max_characters)
