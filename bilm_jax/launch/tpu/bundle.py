"""This very code, and the versions that it runs with, as an archive for hosts that have neither."""

import io
import tarfile
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from bilm_jax.io.paths import bundled

_WORKERS = {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux"}


def make_bundle(extras: tuple[str, ...]) -> bytes:
    """A .tar.gz, whose `requirements.txt` installs what bilm-jax with those extras needs."""

    def source_only(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if Path(entry.name).name in ("__pycache__", "_bundled") else entry

    requirements = "".join(f"{line}\n" for line in _pinned(extras)).encode()
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        archive.add(Path(__file__).parents[2], "bilm_jax", filter=source_only)
        for folder in ("configs", "data", "launch"):
            archive.add(bundled(folder), folder)
        entry = tarfile.TarInfo("requirements.txt")
        entry.size = len(requirements)
        archive.addfile(entry, io.BytesIO(requirements))
    return content.getvalue()


@cache
def _pinned(extras: tuple[str, ...]) -> tuple[str, ...]:
    """Every dependency, direct or not, at the version that is installed here. One that is not
    installed here, such as libtpu, keeps the range that its dependant asks for."""
    lines: set[str] = set()
    seen: set[tuple[str, str]] = set()
    waiting = [("bilm-jax", extra) for extra in ("", *extras)]
    while waiting:
        name, feature = waiting.pop()
        for needed in map(Requirement, metadata.requires(name) or ()):
            if needed.marker and not needed.marker.evaluate(_WORKERS | {"extra": feature}):
                continue
            package = canonicalize_name(needed.name)
            try:
                lines.add(f"{package}=={Version(metadata.version(package)).public}")
            except metadata.PackageNotFoundError:
                needed.marker = None
                lines.add(str(needed))
                continue
            features = {(package, feature) for feature in ("", *needed.extras)} - seen
            seen |= features
            waiting += features
    return tuple(sorted(lines))
