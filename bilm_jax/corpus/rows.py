"""The words of any rows of any step, as a function of (seed, step, global row) alone."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from bilm_jax.config.schema import TrainConfig
from bilm_jax.corpus.seeds import Purpose, generator, permutation
from bilm_jax.corpus.sentences import Sentences, Stream
from bilm_jax.errors import BilmError

Ids = Int[np.ndarray, "direction time rows"]

_SLACK = 16  # steps


class RowReader:
    """Each epoch and direction shuffles the sentences and cuts their stream into equal,
    contiguous rows. What is left over, less than one batch, sits that epoch out.

    Without shuffling, the forward model reads the text as it stands, and the backward model reads
    it from its end."""

    def __init__(self, sentences: Sentences, train: TrainConfig, seed: int) -> None:
        self._sentences, self._unroll, self._seed = sentences, train.unroll, seed
        self._shuffles = train.shuffle
        self.steps_per_epoch = sentences.targets // train.tokens_per_step
        if not self.steps_per_epoch:
            raise BilmError(
                f"The corpus has {sentences.targets:,} tokens, fewer than one batch of "
                f"{train.global_batch} x {train.unroll}. Add text, or lower train.global_batch "
                "or train.unroll."
            )
        self._shuffler = ThreadPoolExecutor(2, "shuffle")
        self._lock = threading.Lock()
        self._epochs: dict[int, list[Future[Stream]]] = {}

    def read(self, step: int, rows: ArrayLike) -> tuple[Ids, Ids]:
        """The input and target word types of a step, counted from 0."""
        epoch, within = divmod(step, self.steps_per_epoch)
        # The next epoch is shuffled in the background, once this one is half over. The last
        # one stays for a while, for threads that read steps out of order.
        wanted = [epoch, epoch + 1] if 2 * (within + 1) > self.steps_per_epoch else [epoch]
        with self._lock:
            kept = {e: s for e, s in self._epochs.items() if e == epoch - 1 and within < _SLACK}
            self._epochs = kept | {
                e: self._epochs.get(e) or self._start_shuffles(e) for e in wanted
            }
            streams = self._epochs[epoch]
        starts = (np.array(rows, np.int64) * self.steps_per_epoch + within) * self._unroll
        both = [s.result().read_rows(starts, self._unroll, bool(d)) for d, s in enumerate(streams)]
        inputs, targets = np.stack(both, axis=1).swapaxes(2, 3)
        return inputs, targets

    def sample(self, rows: int, count: int) -> list[Ids]:
        """Returns `count` typical inputs of `rows` batch rows. Every host draws the same ones."""
        text, random = self._sentences, generator(self._seed, Purpose.SAMPLE)
        size, samples = 2 * rows * self._unroll, []
        for _ in range(count):
            # Three times the sentences needed, since a row takes only a part of the last.
            chosen = random.randint(len(text), size=1 + 3 * size * len(text) // text.targets)
            stream = Stream(text, chosen)
            starts = np.linspace(0, stream.starts[-1], 2 * rows, endpoint=False).astype(np.int64)
            positions = (starts[:, None] + np.arange(self._unroll)) % stream.starts[-1]
            words = stream.read(positions, backward=False).inputs
            samples.append(words.reshape(2, rows, -1).transpose(0, 2, 1))
        return samples

    def close(self) -> None:
        self._shuffler.shutdown(cancel_futures=True)

    def _start_shuffles(self, epoch: int) -> list[Future[Stream]]:
        return [self._shuffler.submit(self._shuffle, epoch, direction) for direction in (0, 1)]

    def _shuffle(self, epoch: int, direction: int) -> Stream:
        if not self._shuffles:
            order = np.arange(len(self._sentences), dtype=np.int32)
            return Stream(self._sentences, order[::-1] if direction else order)
        order = permutation(len(self._sentences), self._seed, Purpose.SHUFFLE, epoch, direction)
        return Stream(self._sentences, order)
