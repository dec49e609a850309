"""The words of any rows of any step, as a function of (seed, step, global row) alone."""

import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from bilm_jax.config.schema import TrainConfig
from bilm_jax.corpus.seeds import Purpose, generator, permutation
from bilm_jax.corpus.sentences import Sentences, Stream, running_total

Ids = Int[np.ndarray, "direction time rows"]
Windows = Int[np.ndarray, "2 windows direction time rows"]
"""The inputs, and then the targets."""

_CACHED_POSITIONS = 100_000  # the indices of so many stay in a core's own cache
_SLACK = 512  # steps; no thread reads further ahead of another


class RowReader:
    """Each epoch and direction shuffles the sentences and cuts their stream into contiguous rows.
    What is left over, less than one batch, sits that epoch out.

    Without shuffling, the forward model reads the text as it stands, and the backward model reads
    it from its end."""

    def __init__(
        self,
        sentences: Sentences,
        train: TrainConfig,
        seed: int,
        row_weights: np.ndarray | None = None,
        epochs_read: float = 0.0,
    ) -> None:
        """Rows get text in proportion to `row_weights`, which by default are equal."""
        self._sentences = sentences
        self._unroll = train.unroll
        self._seed = seed
        self._shuffles = train.shuffle
        row_weights = np.ones(train.global_batch, np.int64) if row_weights is None else row_weights
        lengths = sentences.targets // train.unroll * row_weights // row_weights.sum()
        self._firsts = running_total(lengths)[:-1]
        self._lengths = np.maximum(lengths, 1)
        self._read_before = np.round(epochs_read * self._lengths).astype(np.int64)
        self._used = row_weights > 0
        self.steps_per_epoch = int(lengths.max())
        self._shuffler = ThreadPoolExecutor(2, "shuffle")
        self._lock = threading.Lock()
        self._epochs: dict[int, list[Future[Stream]]] = {}

    def read(self, windows: int | np.ndarray, rows: ArrayLike) -> tuple[Ids, Ids]:
        """Returns the input and target word types that `rows` read after that many windows. Where
        all rows read this text at every step, that number is the step, counted from 0."""
        inputs, targets = self.read_windows(windows, rows, 1)[:, 0]
        return inputs, targets

    def read_windows(self, windows: int | np.ndarray, rows: ArrayLike, count: int) -> Windows:
        """Returns what `read` gives for `count` windows in turn. Most of its time goes to finding
        each row's place in the text, which this does once for them all."""
        rows = np.asarray(rows, np.int64)
        epochs, within = np.divmod(windows + self._read_before, self._lengths)
        room = int((self._lengths - within)[rows].min(initial=count))
        if room < count:  # a row's epoch ends
            before = self.read_windows(windows, rows, room)
            return np.concatenate(
                [before, self.read_windows(windows + room, rows, count - room)], 1
            )

        streams = self._streams(epochs, within)
        starts = (self._firsts + within)[rows] * self._unroll
        length = count * self._unroll
        words = np.empty((2, 2, len(rows), length), np.int32)
        for epoch in np.unique(epochs[rows]).tolist():
            alike = np.flatnonzero(epochs[rows] == epoch)
            for own in np.array_split(alike, math.ceil(len(alike) * length / _CACHED_POSITIONS)):
                forward, backward = (stream.result() for stream in streams[epoch])
                words[:, 0, own] = forward.read_rows(starts[own], length, backward=False)
                words[:, 1, own] = backward.read_rows(starts[own], length, backward=True)
        return words.reshape(2, 2, len(rows), count, self._unroll).transpose(0, 3, 1, 4, 2)

    def sample(self, rows: int, count: int) -> list[Ids]:
        """Returns `count` typical inputs of `rows` batch rows. They decide the step's shapes, so
        every host draws the same ones, whatever the run's seed."""
        text = self._sentences
        random = generator(0, Purpose.SAMPLE)
        size = 2 * rows * self._unroll
        samples = []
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

    def _streams(self, epochs: np.ndarray, within: np.ndarray) -> dict[int, list[Future[Stream]]]:
        """The next epoch is shuffled in the background, once a row is half through this one. The
        last one stays for a while, for threads that read steps out of order."""
        ending = 2 * (within + 1) > self._lengths
        begun = within < _SLACK
        wanted = {*epochs[self._used].tolist(), *(epochs[self._used & ending] + 1).tolist()}
        kept = set((epochs[self._used & begun] - 1).tolist())
        with self._lock:
            self._epochs = {e: x for e, x in self._epochs.items() if e in kept} | {
                e: self._epochs.get(e) or self._start_shuffles(e) for e in sorted(wanted)
            }
            return self._epochs

    def _start_shuffles(self, epoch: int) -> list[Future[Stream]]:
        return [self._shuffler.submit(self._shuffle, epoch, direction) for direction in (0, 1)]

    def _shuffle(self, epoch: int, direction: int) -> Stream:
        if not self._shuffles:
            order = np.arange(len(self._sentences), dtype=np.int32)
            return Stream(self._sentences, order[::-1] if direction else order)
        order = permutation(len(self._sentences), self._seed, Purpose.SHUFFLE, epoch, direction)
        return Stream(self._sentences, order)
