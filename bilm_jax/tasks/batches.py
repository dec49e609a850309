"""Examples in padded batches of a few shapes."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bilm_jax.inference.model import Model
from bilm_jax.model.padded import bucketed
from bilm_jax.tasks.network import NO_WORD, UNKNOWN, TaskSpec
from bilm_jax.text.sentence_lists import padded_ids

NO_LABEL = -1
_FULL_LENGTH = 128  # a batch of longer sentences has fewer rows


class Bucket(NamedTuple):
    members: list[int]
    rows: int
    length: int


def buckets(lengths: Sequence[int], rows: int, order: Iterable[int]) -> list[Bucket]:
    """Sentences of like length, taken in `order`. Lengths go 16, 24, 32, 48, 64, 96 and so on."""
    alike = defaultdict(list)
    for i in order:
        alike[bucketed(lengths[i], 16)].append(i)
    batches = []
    for length, members in alike.items():
        size = max(1, min(rows, rows * _FULL_LENGTH // length))
        batches += [
            Bucket(members[i : i + size], size, length) for i in range(0, len(members), size)
        ]
    return batches


def padded(items: Sequence[np.ndarray], rows: int, length: int, filler: int = 0) -> np.ndarray:
    """Each item's first axis runs over words."""
    batch = np.full((rows, length, *items[0].shape[1:]), filler, items[0].dtype)
    for row, item in zip(batch, items, strict=False):
        row[: len(item)] = item
    return batch


def word_ids(spec: TaskSpec, sentences: Sequence[Sequence[str]], bucket: Bucket) -> np.ndarray:
    ids = [
        np.array([spec.word_ids.get(token.lower(), UNKNOWN) for token in sentences[i]], np.int32)
        for i in bucket.members
    ]
    return padded(ids, bucket.rows, bucket.length, NO_WORD)


class Vectors:
    """A biLM's layers for every sentence, computed once and kept in a scratch file."""

    def __init__(self, model: Model, sentences: Sequence[Sequence[str]]) -> None:
        self._starts = np.cumsum([0, *map(len, sentences)])
        with tempfile.TemporaryFile() as file:
            for vectors in model.iter_embed(sentences, dtype="float16"):
                file.write(vectors.swapaxes(0, 1).tobytes())
            file.flush()
            self._all = np.memmap(file, np.float16, "r").reshape(-1, model.layers, model.dim)

    def of(self, bucket: Bucket) -> np.ndarray:
        items = [self._all[self._starts[i] : self._starts[i + 1]] for i in bucket.members]
        return padded(items, bucket.rows, bucket.length).swapaxes(1, 2)


class Characters(NamedTuple):
    """The input of a biLM that is being tuned, or of a task's own character CNN."""

    sentences: Sequence[Sequence[str]]
    max_characters: int

    def of(self, bucket: Bucket) -> np.ndarray:
        ids = padded_ids([self.sentences[i] for i in bucket.members], self.max_characters)
        return padded(list(ids), bucket.rows, bucket.length)


Context = Vectors | Characters | None
