"""The version of everything that is stored, and the JSON manifest that states it."""

import json
from typing import Any

from etils import epath

from bilm_jax.errors import BilmError, DamagedError
from bilm_jax.io.paths import PathLike, read_file, replace_file
from bilm_jax.version import __version__

VERSIONS = {"corpus": 1, "run": 2, "checkpoint": 1, "export": 2, "task model": 1, "tpu job": 1}


def stamp(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    header = {"format": f"bilm-jax {kind}", "version": VERSIONS[kind], "written_by": __version__}
    return header | content


def check_stamp(kind: str, content: Any, where: object) -> dict[str, Any]:
    if (
        not isinstance(content, dict)
        or content.get("format") != f"bilm-jax {kind}"
        or not isinstance(content.get("version"), int)
    ):
        raise DamagedError(f"{where} does not describe a bilm-jax {kind}.")
    if content["version"] > VERSIONS[kind]:
        raise BilmError(
            f"{where} has {kind} format version {content['version']}, newer than the version "
            f"{VERSIONS[kind]} that this release reads. Upgrade bilm-jax."
        )
    return content


def write_manifest(path: PathLike, kind: str, content: dict[str, Any]) -> None:
    text = json.dumps(stamp(kind, content), indent=2) + "\n"
    replace_file(epath.Path(path), text.encode())


def read_manifest(path: PathLike, kind: str) -> dict[str, Any]:
    stored = read_file(path)
    try:
        content = json.loads(stored)
    except ValueError as error:
        raise DamagedError(f"{path} is damaged: {error}. Restore it from a copy.") from None
    return check_stamp(kind, content, path)
