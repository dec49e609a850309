"""An HDF5 file of vectors that appears only when whole, and whose writing can be resumed.

A kill can ruin an open HDF5 file. So lines are written to small part files, each closed and
renamed when full, and the parts are joined at the end.
"""

import shutil
import time
from pathlib import Path
from types import TracebackType
from typing import Self

import h5py
import numpy as np
from filelock import FileLock, Timeout

from bilm_jax.errors import BilmError

POOLED_DATASET = "sentences"
PART_BYTES, PART_SECONDS = 128 << 20, 30


class VectorFile:
    """Dataset `str(i)` for line i or, given the number of `rows`, one matrix with a row a line.

    `job` identifies the model, text and options: parts left by another job are refused.
    """

    def __init__(self, path: Path, job: str, sample: np.ndarray, rows: int | None) -> None:
        self._path, self._sample, self._rows = path, sample, rows
        self._folder = path.with_name(f"{path.name}.partial")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self._folder / "lock", timeout=0)
        try:
            self._lock.acquire()
        except Timeout:
            raise BilmError(f"Another job is writing {path}. Choose another --out.") from None
        self._parts = sorted(self._folder.glob("*.npz"))
        if self._parts and not (self._folder / job).exists():
            self._lock.release()
            raise BilmError(
                f"{self._folder} holds unfinished work for another model, text or options. "
                "Finish that job, remove the folder, or choose another --out."
            )
        (self._folder / job).touch()
        # Parts are taken in from the first, so a gap means that a join was cut short.
        if self._parts and _span(self._parts[0])[0] != 0:
            for part in self._parts:
                part.unlink()
            self._parts = []
        self.lines = _span(self._parts[-1])[1] if self._parts else 0
        self.bytes_written = sum(part.stat().st_size for part in self._parts)
        self._waiting: list[np.ndarray] = []
        self._waiting_bytes, self._flushed_at = 0, time.monotonic()

    def append(self, vectors: np.ndarray) -> None:
        self._waiting.append(vectors)
        self._waiting_bytes += vectors.nbytes
        if self._waiting_bytes >= PART_BYTES or time.monotonic() - self._flushed_at > PART_SECONDS:
            self._flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        try:
            if kind is None or not issubclass(kind, OSError):
                self._flush()
            if kind is None:
                self._join()
        finally:
            self._lock.release()
        if kind is None or not self._parts:
            shutil.rmtree(self._folder)

    def _flush(self) -> None:
        if self._waiting:
            end, draft = self.lines + len(self._waiting), self._folder / "draft"
            with draft.open("wb") as file:
                joined = np.concatenate([np.atleast_3d(x) for x in self._waiting], axis=1)
                np.savez(
                    file, joined=joined, sizes=[np.atleast_3d(x).shape[1] for x in self._waiting]
                )
            self._parts.append(draft.replace(self._folder / f"{self.lines:012}-{end:012}.npz"))
            self.lines = end
        self._waiting, self._waiting_bytes, self._flushed_at = [], 0, time.monotonic()

    def _join(self) -> None:
        draft = self._folder / "joined.hdf5"
        # With room for both, the parts stay until the end, and even the join can be interrupted.
        size = sum(part.stat().st_size for part in self._parts)
        tight = shutil.disk_usage(self._folder).free < 1.5 * size
        with h5py.File(draft, "w") as file:
            if self._rows is not None:
                file.create_dataset(
                    POOLED_DATASET, (self._rows, self._sample.size), self._sample.dtype
                )
            for part in self._parts:
                first, end = _span(part)
                with np.load(part) as content:
                    joined, sizes = content["joined"], content["sizes"]
                if self._rows is not None:
                    file[POOLED_DATASET][first:end] = joined.reshape(end - first, -1)
                else:
                    for line, x in enumerate(
                        np.split(joined, np.cumsum(sizes)[:-1], axis=1), first
                    ):
                        file[str(line)] = x
                if tight:
                    part.unlink()
        draft.replace(self._path)


def _span(part: Path) -> tuple[int, int]:
    first, end = part.stem.split("-")
    return int(first), int(end)
