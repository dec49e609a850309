"""The cache of downloads, copies from buckets and compiled programs."""

import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from bilm_jax.io.folders import new_folder
from bilm_jax.io.inventory import Inventory

log = logging.getLogger(__name__)


def cache_folder(purpose: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("BILM_CACHE") or Path(home) / "bilm-jax") / purpose
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached_folder(purpose: str, key: str, fill: Callable[[Path], None]) -> Path:
    """The first process to ask for `key` fills its folder, while any others wait. A folder whose
    files have changed since is filled again."""
    folder = cache_folder(purpose) / key
    unfinished = Path(f"{folder}.unfinished")  # on a mounted bucket, a folder appears file by file
    inventory = Inventory(folder)
    with FileLock(f"{folder}.lock"):
        if folder.exists() and not unfinished.exists():
            if inventory.holds():
                return folder
            log.warning(f"The cached copy {folder} is damaged, so it is being made again.")
        unfinished.touch()
        shutil.rmtree(folder, ignore_errors=True)
        with new_folder(folder) as draft:
            fill(draft)
        inventory.take()
        unfinished.unlink()
    return folder
