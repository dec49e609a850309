"""This very code, and the versions that it runs with, as an archive for hosts that have neither."""

import io
import re
import tarfile
from importlib import metadata
from pathlib import Path

import bilm_jax
from bilm_jax.locations import bundled


def write_bundle(path: Path, accelerator: str) -> None:
    def source_only(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if Path(entry.name).name in ("__pycache__", "_bundled") else entry

    requirements = "".join(f"{line}\n" for line in _requirements(accelerator)).encode()
    with tarfile.open(path, "w:gz") as archive:
        archive.add(Path(bilm_jax.__file__).parent, "bilm_jax", filter=source_only)
        for folder in ("configs", "data", "launch"):
            archive.add(bundled(folder), folder)
        entry = tarfile.TarInfo("requirements.txt")
        entry.size = len(requirements)
        archive.addfile(entry, io.BytesIO(requirements))


def _requirements(accelerator: str) -> list[str]:
    lines = [f"jax[{accelerator}]=={metadata.version('jax')}"]
    for line in metadata.requires("bilm-jax") or ():
        if "extra ==" not in line and (name := re.match(r"([\w.-]+)(\[.*?\])?", line)):
            lines.append(line if ";" in line else f"{name[0]}=={metadata.version(name[1])}")
    return lines
