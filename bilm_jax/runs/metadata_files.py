"""Checksums of the files in which Orbax describes a checkpoint.

Orbax trusts those files, and fails in ways that look like bugs when a byte of one has changed.
"""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from etils import epath

from bilm_jax.errors import DamagedError
from bilm_jax.io.paths import file_sizes, read_file, replace_file

CHECKSUMS_FILE = "metadata.sha256"
_LINE = re.compile(rb"[0-9a-f]{64}  ([\w./-]+)\n")  # as sha256sum writes it
_READERS = 16  # a checkpoint has two small files for each process


def write_checksums(checkpoint: epath.Path) -> None:
    names = sorted(name for name in file_sizes(checkpoint) if "/d/" not in name)  # d/ has the data
    replace_file(checkpoint / CHECKSUMS_FILE, b"".join(_lines(checkpoint, names)))


def verify_checksums(checkpoint: epath.Path) -> bool:
    """Returns False if there are none: an earlier release, or a job that was killed just then,
    wrote the checkpoint."""
    try:
        stored = read_file(checkpoint / CHECKSUMS_FILE).splitlines(keepends=True)
    except FileNotFoundError:
        return False
    names = [match[1].decode() for line in stored if (match := _LINE.fullmatch(line))]
    if not names or len(names) < len(stored):
        raise DamagedError(f"{checkpoint}: {CHECKSUMS_FILE} is not a list of checksums.")
    for name, expected, found in zip(names, stored, _lines(checkpoint, names), strict=True):
        if found != expected:
            raise DamagedError(f"{checkpoint}: {name} does not match its checksum.")
    return True


def read_metadata_file(checkpoint: epath.Path, name: str) -> bytes:
    """Orbax does not tell a missing file from one that it cannot reach."""
    try:
        return read_file(checkpoint / name)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise DamagedError(f"{checkpoint} has lost its file {name}.") from None


def _lines(checkpoint: epath.Path, names: list[str]) -> list[bytes]:
    with ThreadPoolExecutor(_READERS) as pool:
        contents = list(pool.map(partial(read_metadata_file, checkpoint), names))
    return [
        f"{hashlib.sha256(content).hexdigest()}  {name}\n".encode()
        for name, content in zip(names, contents, strict=True)
    ]
