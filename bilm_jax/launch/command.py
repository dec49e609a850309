"""The `train` or `doctor` command that a launcher runs, and what every launcher does with it."""

import json
import logging
import re
import shutil
import subprocess
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from bilm_jax.config.keys import settings_of
from bilm_jax.config.loading import load_config, preset_names
from bilm_jax.errors import BilmError, Exit
from bilm_jax.io.paths import bundled
from bilm_jax.runtime.signals import Signals

NEVER_RESTARTED = (Exit.BAD_INPUT, Exit.DIVERGED, Exit.INTERRUPTED)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainCommand:
    config: str
    data: str
    out: str
    assignments: Sequence[str] = ()
    init_from: str | None = None
    verb: Literal["train", "doctor"] = "train"
    skip_path_checks: bool = False

    def arguments(self, portable: bool = False) -> list[str]:
        """`portable` spells out a config file, for hosts that do not have it."""
        config, assignments = self.config, list(self.assignments)
        if portable and config not in preset_names():
            settings = settings_of(load_config(config, assignments))
            config, assignments = "elmo", [f"{key}={json.dumps(x)}" for key, x in settings.items()]
        options = [("data", self.data), ("out", self.out), *(("set", x) for x in assignments)]
        options += [("init-from", self.init_from)] if self.init_from else []
        return [self.verb, *(f"--{name}={value}" for name, value in options), "--", config]


def verdict(codes: Iterable[int]) -> int:
    """One exit code for a job. A cause on one process outranks the failures it brings to others."""
    seen = set(codes)
    if seen == {Exit.DONE}:
        return Exit.DONE
    return next((c for c in (*NEVER_RESTARTED, Exit.PREEMPTED) if c in seen), Exit.FAILED)


def restart_until_settled(attempt: Callable[[int], int], most: int, signals: Signals) -> int:
    """Calls `attempt(restarts so far)` until its exit code, or a signal, says to stop."""
    for restarts in range(most + 1):
        if restarts:
            log.warning(f"Restarting from the last checkpoint ({restarts}/{most}).")
        code = attempt(restarts)
        if code == Exit.DONE or code in NEVER_RESTARTED:
            return code
        if signals.interrupted or signals.preempted:
            return Exit.INTERRUPTED if signals.interrupted else Exit.PREEMPTED
    log.error(f"Giving up after {most} restarts. The same command resumes.")
    return code


def parse_environment(assignments: Sequence[str]) -> dict[str, str]:
    for assignment in assignments:
        if not re.match(r"[A-Za-z_][A-Za-z0-9_]*=", assignment):
            raise BilmError(f"--env {assignment}: write NAME=VALUE.")
    return dict(assignment.split("=", 1) for assignment in assignments)


def render(name: str, **values: object) -> str:
    """A file of `launch/`, with each `@{name}` filled in. The caller quotes for the shell."""
    template = (bundled("launch") / name).read_text()
    return re.sub(r"@\{(\w+)\}", lambda match: str(values[match[1]]), template)


def require_program(name: str) -> None:
    if shutil.which(name) is None:
        raise BilmError(f"{name} is not on PATH. Run this where it is, or look with --dry-run.")


def submit(command: Sequence[str], document: str) -> str:
    require_program(command[0])
    result = subprocess.run(command, input=document, capture_output=True, text=True, check=False)
    if result.returncode:
        raise BilmError(f"{command[0]} refused the job: {result.stderr.strip()}")
    return result.stdout.strip()
