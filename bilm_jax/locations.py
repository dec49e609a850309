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
from typing import TYPE_CHECKING

from etils import epath

from bilm_jax.errors import BilmError
from bilm_jax.retries import retried

if TYPE_CHECKING:
    from gcsfs import GCSFileSystem

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    return os.fspath(path).startswith("gs://")


def locate(path: PathLike) -> epath.Path:
    """An absolute local path or a gs:// one. Any other scheme is refused."""
    text = os.fspath(path)
    if is_remote(text):
        _disable_listing_cache()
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


@retried
def exists(path: PathLike) -> bool:
    """Unlike `Path.exists`, this does not take a failure of the storage for a missing file."""
    try:
        gcs().info(os.fspath(path)) if is_remote(path) else os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


@retried
def list_folder(folder: epath.Path) -> list[epath.Path]:
    """What a folder holds directly. A missing folder holds nothing."""
    try:
        return sorted(folder.iterdir())
    except FileNotFoundError:
        return []


@retried
def file_sizes(folder: epath.Path) -> dict[str, int]:
    """The bytes of each file at any depth, by its path within `folder`, even as files come and go.

    epath cannot do this: its `walk` drops gs://, and its `stat` fails if a group has no name.
    """
    if is_remote(folder):
        prefix = str(folder).removeprefix("gs://") + "/"
        found = gcs().find(str(folder), detail=True)
        return {
            name.removeprefix(prefix): file["size"]
            for name, file in found.items()
            if not name.endswith("/")  # a placeholder for a folder
        }
    sizes = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                sizes[str(path.relative_to(folder))] = path.stat().st_size
    return sizes


@retried
def read_file(path: PathLike) -> bytes:
    """On gs:// this is one request, so a file that is replaced meanwhile still comes whole."""
    return gcs().cat_file(os.fspath(path)) if is_remote(path) else Path(path).read_bytes()


@retried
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
    if exists(out) and (not out.is_dir() or list_folder(out)):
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


@retried
def copy_file(source: PathLike, target: PathLike) -> None:
    if is_remote(source) and is_remote(target):
        gcs().cp_file(os.fspath(source), os.fspath(target))  # within the service
        return
    with locate(source).open("rb") as reader, locate(target).open("wb") as writer:
        shutil.copyfileobj(reader, writer, 16 << 20)


def gcs() -> "GCSFileSystem":
    import fsspec

    _disable_listing_cache()
    return fsspec.filesystem("gcs")


def _disable_listing_cache() -> None:
    """gcsfs, which epath and Orbax also use, would never see what other processes write."""
    import fsspec.config

    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
