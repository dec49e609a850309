"""Sentences as word ids, and the stream in which a direction reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from bilm_jax.text.characters import BOS, EOS, Spellings

_GROUP = 32


@dataclass(frozen=True)
class Sentences:
    """Ids cover every word type, in the vocabulary or not, so that no spelling is lost."""

    tokens: np.ndarray
    offsets: np.ndarray
    spellings: Spellings
    bos: int
    eos: int

    @classmethod
    def of(cls, sentences: Sequence[Sequence[str]]) -> Self:
        ids = {BOS: 0, EOS: 1}
        tokens = [ids.setdefault(word, len(ids)) for sentence in sentences for word in sentence]
        offsets = running_total(np.array([len(sentence) for sentence in sentences], np.int64))
        return cls(np.array(tokens, np.int32), offsets, Spellings.of(list(ids)), 0, 1)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets).astype(np.int32)

    @property
    def words(self) -> int:
        return int(self.offsets[-1])

    @property
    def targets(self) -> int:
        """What one direction predicts: every word, and a marker for each sentence."""
        return self.words + len(self)

    def head(self, targets: int) -> Self:
        """The first sentences that have at most this many targets, but at least one sentence."""
        ends = self.offsets[1:] + np.arange(1, len(self) + 1)
        offsets = self.offsets[: 1 + max(1, int(np.searchsorted(ends, targets, "right")))]
        return type(self)(self.tokens[: offsets[-1]], offsets, self.spellings, self.bos, self.eos)


class Positions(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray
    sentence: np.ndarray
    place: np.ndarray
    """0 where the opening marker is read, k where the k-th word in reading order is."""


class Stream:
    """Sentences end to end in `order`. One of n words takes n + 1 positions: forward it reads
    `<S> w1..wn` and predicts `w1..wn </S>`, and backward mirrors that."""

    def __init__(self, sentences: Sentences, order: np.ndarray) -> None:
        self._sentences, self._order = sentences, order
        self.starts = running_total(sentences.lengths[order] + 1)
        self._group_starts = self.starts[::_GROUP].copy()

    def read(self, positions: np.ndarray, backward: bool) -> Positions:
        text = self._sentences
        rank = np.searchsorted(self.starts, positions, "right") - 1
        place, sentence = positions - self.starts[rank], self._order[rank]
        first, end = text.offsets[sentence], text.offsets[sentence + 1]
        opening, closing = (text.eos, text.bos) if backward else (text.bos, text.eos)

        def word(k: np.ndarray, present: np.ndarray, marker: int) -> np.ndarray:
            ids = np.full(k.shape, marker, np.int32)
            ids[present] = text.tokens[(end - 1 - k if backward else first + k)[present]]
            return ids

        inputs = word(place - 1, place > 0, opening)
        targets = word(place, place < end - first, closing)
        return Positions(inputs, targets, sentence, place)

    def read_rows(self, starts: np.ndarray, length: int, backward: bool) -> np.ndarray:
        """Returns the inputs and the targets that `read` gives for `length` positions from each
        start, as (2, rows, length). It looks each sentence up once, and not each position."""
        text = self._sentences
        opening, closing = (text.eos, text.bos) if backward else (text.bos, text.eos)
        # A binary search of millions of sentences misses the cache at every level. This one finds
        # only a group of them, and the rest is one contiguous read.
        group = _GROUP * (np.searchsorted(self._group_starts, starts, "right") - 1)
        near = self.starts.take(group[:, None] + np.arange(_GROUP + length + 1), mode="clip")
        near -= starts[:, None]
        # A piece is the part of one sentence that lies in one row.
        row, column = np.nonzero((near[:, :-1] < length) & (near[:, 1:] > 0))
        begins, ends = near[row, column], near[row, column + 1]
        sizes, origins = np.minimum(ends, length) - np.maximum(begins, 0), row * length + begins
        # Each position's target is a token, and its input the token before, but at the two ends.
        step, sentence = -1 if backward else 1, self._order[group[row] + column]
        first_word = text.offsets[sentence + 1] - 1 if backward else text.offsets[sentence]
        at = np.repeat(first_word - step * origins, sizes) + step * np.arange(sizes.sum())
        words = text.tokens.take(np.stack([at - step, at]), mode="clip")
        words[0, origins[begins >= 0]] = opening
        words[1, (row * length + ends - 1)[ends <= length]] = closing
        return words.reshape(2, -1, length)


def running_total(sizes: np.ndarray) -> np.ndarray:
    """Where each item starts, and where the last one ends."""
    totals = np.zeros(len(sizes) + 1, np.int64)
    totals[1:] = sizes
    return np.cumsum(totals, out=totals)
