"""The errors that users see, and the exit codes that launchers act on."""

import errno
import math
import os
import re
import traceback
from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    DIVERGED = 3
    FELL_SHORT = 4
    PREEMPTED = 75
    INTERRUPTED = 130


class BilmError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""


class DamagedError(BilmError):
    """Something stored is no longer what was written."""


class UnavailableError(OSError):
    """Storage or a peer does not answer now. A later attempt may succeed."""


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    try:
        allowed = value in choices
    except TypeError:  # NumPy could not read it as a type
        allowed = False
    if not allowed:
        raise BilmError(f"{name} is {value!r}; choose from {', '.join(map(str, choices))}.")


def require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise BilmError(f"{name} is {value!r}, but must be a number above 0.")


def require_at_most(limit: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and value > limit:
            raise BilmError(f"--{name} is {value:,}, more than the limit of {limit:,}.")


def require_paths(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, str | os.PathLike):
            is_table = hasattr(value, "columns")
            remedy = " Write it to a file first, as CSV or JSON Lines." if is_table else ""
            raise BilmError(f"{name} must be a path, and not a {type(value).__name__}.{remedy}")


def is_out_of_memory(error: Exception) -> bool:
    xla_status = getattr(error, "error_code_string", None)  # JaxRuntimeError has one
    return isinstance(error, MemoryError) or xla_status == "RESOURCE_EXHAUSTED"


_NO_GPU_BACKEND = r"Unable to initialize backend '(cuda|gpu)'"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MISTAKES = (
    errno.EACCES, errno.EEXIST, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOENT,
    errno.ENOTDIR, errno.EPERM, errno.EROFS,
)  # fmt: skip


def explain(error: Exception) -> tuple[str, Exit]:
    """The message and the exit code for an exception. An unknown one keeps its traceback."""
    if isinstance(error, UnavailableError):
        return str(error), Exit.FAILED
    if isinstance(error, OSError) and error.errno in _FULL:
        return f"The disk is full: {error}. Free some space and run again.", Exit.BAD_INPUT
    if isinstance(error, OSError) and error.errno in _MISTAKES and error.filename:
        return f"{error.filename}: {error.strerror}. Check the path.", Exit.BAD_INPUT
    if is_out_of_memory(error):
        cause = str(error).partition("\n")[0]
        return f"Out of memory: {cause} `bilm plan` shows what a config needs.", Exit.BAD_INPUT
    if isinstance(error, RuntimeError) and re.search(_NO_GPU_BACKEND, str(error)):
        advice = "Check the driver with nvidia-smi, and that the `cuda` or `cuda12` extra suits it."
        return f"{error} {advice}", Exit.BAD_INPUT
    message = "".join(traceback.format_exception(error))
    if re.search(r"Gloo|NCCL|CoordinationService", str(error)):
        message += "A collective failed. If another process failed first, its log has the cause."
    return message, Exit.FAILED
