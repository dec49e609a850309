"""Recognising an installation that cannot work, so that no launcher restarts a job in it."""

import re
import shlex
import sys
import traceback
from importlib import metadata

# These break one another unless their versions match.
_JAX_STACK = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint")


def explain_failed_import(error: Exception) -> str | None:
    """The cause and the remedy, if `error` means that a dependency cannot be imported."""
    package = _failed_package(error)
    if package is None:
        return None
    cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    versions = ", ".join(f"{name} {_version(name)}" for name in _JAX_STACK)
    command = shlex.join([sys.executable, "-m", "pip", "install", *_requirements()])
    return (
        f"This installation cannot work: {package} cannot be imported ({cause}). It has "
        f"{versions}. Install bilm-jax in a new virtual environment, or put the supported "
        f"versions into this one:\n{command}"
    )


def _failed_package(error: Exception) -> str | None:
    """The dependency whose import raised `error`. Failing that it is our own module, which is how
    a name that a dependency lacks shows."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None):
        return None  # the machine or its file system failed, and the files may be sound
    modules = [
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "<module>"
    ]
    if isinstance(error, ImportError):
        modules.append(error.name or "")
    modules = [name for name in modules if name and not name.endswith("__main__")]
    theirs = [name.partition(".")[0] for name in modules if not name.startswith("bilm_jax")]
    return theirs[0] if theirs else next(reversed(modules), None)


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "(missing)"


def _requirements() -> list[str]:
    """What bilm-jax requires without extras. A checkout that was never installed does not say."""
    try:
        declared = metadata.requires("bilm-jax") or []
    except metadata.PackageNotFoundError:
        return ["."]
    return [line for line in declared if not re.search(r"\bextra *==", line)]
