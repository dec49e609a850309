"""An HDF5 file of vectors that appears only when whole, and whose writing can be resumed.

A kill can ruin an open HDF5 file. So lines are written to small part files, each closed and
renamed when full, and the parts are joined at the end. They stay until the whole file is there.
"""

import re
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np
from filelock import FileLock, Timeout

from bilm_jax.errors import BilmError, DamagedError
from bilm_jax.formats.hdf5_writer import create_hdf5

POOLED_DATASET = "sentences"
PART_BYTES, PART_SECONDS = 128 << 20, 30
_JOB, _PART, _DRAFT = r"[0-9a-f]{64}", r"\d{12}-\d{12}\.npz", r"draft|joined\.hdf5"


class VectorFile:
    """Dataset `str(i)` for line i or, given the number of `rows`, one matrix with a row a line.

    `job` is a SHA-256 of the model, text and options: parts left by another job are refused.
    `ids` has the names that some lines came with.
    """

    def __init__(
        self, path: Path, job: str, sample: np.ndarray, rows: int | None, ids: Mapping[int, str]
    ) -> None:
        self._path, self._sample, self._rows, self._ids = path, sample, rows, ids
        self._folder = path.with_name(f"{path.name}.partial")
        self._folder.mkdir(parents=True, exist_ok=True)
        names = {entry.name for entry in self._folder.iterdir()} - {"lock"}
        if names and not any(re.fullmatch(_JOB, name) for name in names):
            raise BilmError(
                f"{self._folder} is in the way: `embed` keeps its unfinished work under that name. "
                "Move it, or choose another --out."
            )
        self._lock = FileLock(self._folder / "lock", timeout=0)
        try:
            self._lock.acquire()
        except Timeout:
            raise BilmError(f"Another job is writing {path}. Choose another --out.") from None
        found = sorted(x for x in self._folder.iterdir() if re.fullmatch(_PART, x.name))
        if found and not (self._folder / job).exists():
            self._lock.release()
            raise BilmError(
                f"{self._folder} holds unfinished work for another model, text or options. "
                "Finish that job, remove the folder, or choose another --out."
            )
        (self._folder / job).touch()
        self._remove(_DRAFT)
        self._parts: list[Path] = []
        for part in found:  # what follows a missing part is written again
            if _span(part)[0] == (_span(self._parts[-1])[1] if self._parts else 0):
                self._parts.append(part)
            else:
                part.unlink()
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
            self._remove(_DRAFT)
            self._lock.release()
        if kind is None or not self._parts:
            self._remove(f"{_PART}|{_JOB}|lock")
            if not any(self._folder.iterdir()):
                self._folder.rmdir()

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
        with create_hdf5(draft) as (file, check):
            if self._rows is not None:
                shape = self._rows, self._sample.size
                file.create_dataset(POOLED_DATASET, shape, self._sample.dtype)
                if self._ids:
                    file["ids"] = [self._ids.get(line, "") for line in range(self._rows)]
            for part in self._parts:
                (first, end), (joined, sizes) = _span(part), _read(part)
                if self._rows is not None:
                    file[POOLED_DATASET][first:end] = joined.reshape(end - first, -1)
                    check()
                    continue
                for line, x in enumerate(np.split(joined, np.cumsum(sizes)[:-1], axis=1), first):
                    dataset = file.create_dataset(str(line), data=x)
                    if line in self._ids:
                        dataset.attrs["id"] = self._ids[line]
                    check()
        draft.replace(self._path)

    def _remove(self, pattern: str) -> None:
        for entry in self._folder.iterdir():
            if re.fullmatch(pattern, entry.name):
                entry.unlink()


def _read(part: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with part.open("rb") as file, np.load(file) as content:
            return content["joined"], content["sizes"]
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError):
        part.unlink()
        raise DamagedError(f"{part} was damaged. Run the same command to make it again.") from None


def _span(part: Path) -> tuple[int, int]:
    first, end = part.stem.split("-")
    return int(first), int(end)
