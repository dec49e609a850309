"""Where things are kept, on disk or on gs://, and how they get there whole."""

import contextlib
import fcntl
import glob
import hashlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from bilm_jax.errors import BilmError

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    return os.fspath(path).startswith("gs://")


def locate(path: PathLike) -> epath.Path:
    """An absolute local path or a gs:// one. Any other scheme is refused."""
    text = os.fspath(path)
    if is_remote(text):
        return epath.Path(text)
    if scheme := re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", text):
        raise BilmError(
            f"{text}: {scheme[0]} is not supported. Use a local or mounted folder, or gs://."
        )
    return epath.Path(os.path.abspath(os.path.expanduser(text)))


def bundled(folder: str) -> Path:
    """`configs`, `data` or `launch`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    inside = package / "_bundled" / folder
    return inside if inside.is_dir() else package.parent / folder


def cache_folder(purpose: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("BILM_CACHE") or Path(home) / "bilm-jax") / purpose
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def replace_file(path: epath.Path, content: bytes) -> None:
    """Readers see the old content or the new, never a part."""
    if is_remote(path):
        path.write_bytes(content)
        return
    draft = Path(path.parent, f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def refuse_existing(out: epath.Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BilmError(f"{out} already exists. Choose another --out, or remove it first.")


@contextlib.contextmanager
def new_folder(out: PathLike, manifest: str) -> Iterator[Path]:
    """A scratch folder whose files become `out` only if the block succeeds.

    gs:// cannot rename a folder, so there the file `manifest`, which readers require, goes last.
    """
    target = locate(out)
    refuse_existing(target)
    beside = Path(tempfile.gettempdir()) if is_remote(target) else Path(target).resolve().parent
    for earlier in beside.glob(f".{glob.escape(target.name)}.????????.partial"):
        with contextlib.suppress(OSError):  # its writer is alive, or it is not ours to remove
            os.close(_hold(earlier))
            shutil.rmtree(earlier)
    draft = beside / f".{target.name}.{uuid.uuid4().hex[:8]}.partial"
    draft.mkdir(parents=True)
    held = contextlib.ExitStack()
    with contextlib.suppress(OSError):  # where folders cannot be locked, none is ever removed
        held.callback(os.close, _hold(draft))
    try:
        yield draft
        refuse_existing(target)
        if is_remote(target):
            for file in sorted(draft.iterdir(), key=lambda file: file.name == manifest):
                copy_file(file, target / file.name)
        else:
            draft.replace(Path(target).resolve())
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        held.close()


def _hold(folder: Path) -> int:
    """A lock that ends with its process, and so tells a live draft from one that a kill left."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def copy_file(source: PathLike, target: PathLike) -> None:
    with epath.Path(source).open("rb") as reader, epath.Path(target).open("wb") as writer:
        shutil.copyfileobj(reader, writer, 16 << 20)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
