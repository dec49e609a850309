"""What each device is given for a step, built on the host ahead of time."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from bilm_jax.config.schema import Config
from bilm_jax.corpus.negatives import Draw, draw_negatives, log_expected_count
from bilm_jax.corpus.rows import Ids, RowReader
from bilm_jax.corpus.store import Corpus
from bilm_jax.model.distinct import PackedWords, WordBucket, pack_words, plan_buckets
from bilm_jax.model.softmax import Candidates
from bilm_jax.parallel.mesh import from_local, local_indices
from bilm_jax.text.characters import Spellings, columns_needed
from bilm_jax.training.flops import step_flops

_AHEAD, _THREADS = 6, 3

A = TypeVar("A", Array, np.ndarray)


class Batch(NamedTuple):
    """One microbatch of one device. Consecutive rows that share their negatives form a draw."""

    step: Int[Array | np.ndarray, "..."]
    first_row: Int[Array | np.ndarray, "..."]
    words: PackedWords
    targets: Candidates
    """Vocabulary ids, of shape (direction, draws, time x rows in a draw)."""
    negatives: Candidates
    """Vocabulary ids, of shape (direction, draws, negatives)."""


@dataclass(frozen=True)
class BatchShape:
    config: Config
    vocabulary: int
    devices: int
    buckets: tuple[WordBucket, ...]
    flops: float

    @classmethod
    def fitting(
        cls, samples: Sequence[Ids], words: Spellings, config: Config, vocabulary: int, devices: int
    ) -> Self:
        """`samples` are typical inputs of one microbatch."""
        width = config.model.encoder.max_characters
        needs = [columns_needed(words.character_ids(np.unique(s), width)) for s in samples]
        flops = step_flops(config, vocabulary, devices * config.cluster.microbatches, needs)
        return cls(config, vocabulary, devices, plan_buckets(needs, width), flops)

    @property
    def rows(self) -> int:
        return self.config.train.global_batch // self.devices

    @property
    def microbatch_rows(self) -> int:
        return self.rows // self.config.cluster.microbatches

    @property
    def block_rows(self) -> int:
        softmax, batch = self.config.softmax, self.config.train.global_batch
        return min((softmax.negatives and softmax.block_rows) or batch, batch)

    @property
    def draw_rows(self) -> int:
        """The batch rows in one draw. It divides both sizes, so no draw spans two blocks."""
        return math.gcd(self.microbatch_rows, self.block_rows)

    @property
    def exchange_capacity(self) -> int:
        """How many softmax words two devices exchange in one round. More take a second round."""
        blocks = -(-(self.rows - self.draw_rows) // self.block_rows) + 1
        negatives = self.config.softmax.negatives or self.vocabulary
        most = 2 * (self.rows * self.config.train.unroll + blocks * negatives)
        each = min(most, self.vocabulary) / self.devices
        return min(math.ceil(each + 4 * each**0.5), -(-self.vocabulary // self.devices))

    def assemble(
        self,
        step: int,
        first_row: int,
        spellings: Spellings,
        inputs: Ids,
        targets: Ids,
        draw: Callable[[int, int], Draw],
    ) -> Batch:
        """The microbatch that starts at `first_row`; `draw(block, direction)` gives negatives."""
        words = pack_words(
            inputs, spellings, self.config.model.encoder.max_characters, self.buckets
        )
        firsts = range(first_row, first_row + self.microbatch_rows, self.draw_rows)
        targets = by_draw(targets, len(firsts))
        if self.config.softmax.negatives is None:
            negatives = np.tile(np.arange(self.vocabulary, dtype=np.int32), (2, len(firsts), 1))
            correct: Callable[[np.ndarray], np.ndarray] = partial(np.zeros_like, dtype=np.float32)
        else:
            draws = [[draw(first // self.block_rows, d) for first in firsts] for d in (0, 1)]
            negatives = np.array([[one.ids for one in row] for row in draws], np.int32)
            tries = np.array([[[one.tries] for one in row] for row in draws])
            correct = partial(log_expected_count, tries=tries, vocabulary=self.vocabulary)
        return Batch(
            step=np.array(step, np.int32),
            first_row=np.array(first_row, np.int32),
            words=words,
            targets=Candidates(targets, correct(targets)),
            negatives=Candidates(negatives, correct(negatives)),
        )


def by_draw(x: A, draws: int) -> A:
    """(direction, time, rows, ...) to (direction, draws, time x rows in a draw, ...)."""
    split = x.reshape(*x.shape[:2], draws, -1, *x.shape[3:])
    return split.swapaxes(1, 2).reshape(len(x), draws, -1, *x.shape[3:])


def to_devices(mesh: Mesh, parts: Sequence[Batch]) -> Batch:
    return from_local(mesh, jax.tree.map(lambda *leaves: np.stack(leaves), *parts))


class Batches:
    def __init__(self, corpus: Corpus, rows: RowReader, config: Config, mesh: Mesh) -> None:
        self._corpus, self._rows, self._mesh = corpus, rows, mesh
        self._samplers = ThreadPoolExecutor(4, "negatives")
        samples = rows.sample(config.train.global_batch // mesh.size // config.cluster.microbatches)
        self.shape = BatchShape.fitting(
            samples, corpus.train.spellings, config, len(corpus.vocabulary), mesh.size
        )

    def local_parts(self, step: int) -> list[Batch]:
        """Reads only the rows of this process's devices."""
        shape, corpus, parts = self.shape, self._corpus, []
        places, negatives = local_indices(self._mesh), shape.config.softmax.negatives or 0
        own = range(places[0] * shape.rows, (places[-1] + 1) * shape.rows, shape.draw_rows)
        sample = partial(draw_negatives, shape.vocabulary, negatives, shape.config.seed, step)
        blocks = {row // shape.block_rows for row in own} if negatives else set()
        draws = {(b, d): self._samplers.submit(sample, b, d) for b in blocks for d in (0, 1)}

        def draw(block: int, direction: int) -> Draw:
            return draws[block, direction].result()

        for first in range(own.start, own.stop, shape.microbatch_rows):
            inputs, types = self._rows.read(step, range(first, first + shape.microbatch_rows))
            spellings, targets = corpus.train.spellings, corpus.target_ids(types)
            parts.append(shape.assemble(step, first, spellings, inputs, targets, draw))
        return parts

    def at(self, step: int) -> Batch:
        return to_devices(self._mesh, self.local_parts(step))

    def starting_at(self, step: int) -> Generator[Batch]:
        """Yields batches without end, which threads build ahead. Closing it ends those threads."""
        threads = 1 if self._mesh.devices[0].platform == "cpu" else _THREADS
        pool, steps = ThreadPoolExecutor(threads, "batches"), itertools.count(step)
        try:
            ahead = deque(pool.submit(self.at, next(steps)) for _ in range(_AHEAD))
            while True:
                yield ahead.popleft().result()
                ahead.append(pool.submit(self.at, next(steps)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        self._samplers.shutdown(wait=False)
