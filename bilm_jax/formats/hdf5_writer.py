"""Creating an HDF5 file on a disk that may fill up.

After a failed write, the HDF5 library crashes the process when it closes the file. So it is told
that every write succeeded, and the first failure is raised from Python.
"""

import contextlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py


@contextlib.contextmanager
def create_hdf5(path: Path) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """Yields the file, and a function that raises any failure so far. Call that after each dataset,
    so that the library never reads back what was not written."""
    with _Forgiving(path, "w+") as raw:
        try:
            with h5py.File(raw, "w") as file:
                yield file, raw.check
        finally:
            raw.check()  # it is also the cause of whatever the library raised after it


class _Forgiving(io.FileIO):
    failure: OSError | None = None

    def check(self) -> None:
        if self.failure:
            raise OSError(self.failure.errno, self.failure.strerror, str(self.name))

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data)
        with self._noting_failure():
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        with self._noting_failure():
            return super().truncate(size)
        return 0

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error
