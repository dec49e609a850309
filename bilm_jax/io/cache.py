"""The cache of downloads, copies from gs:// and compiled programs."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from bilm_jax.io.folders import new_folder


def cache_folder(purpose: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("BILM_CACHE") or Path(home) / "bilm-jax") / purpose
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached_folder(purpose: str, key: str, fill: Callable[[Path], None]) -> Path:
    """The first process to ask for `key` fills its folder, while any others wait."""
    folder = cache_folder(purpose) / key
    unfinished = Path(f"{folder}.unfinished")  # on a mounted bucket, a folder appears file by file
    with FileLock(f"{folder}.lock"):
        if unfinished.exists():
            shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            unfinished.touch()
            with new_folder(folder) as draft:
                fill(draft)
            unfinished.unlink()
    return folder
