"""A Cloud TPU slice for the length of one run: created, watched, replaced and deleted by gcloud."""

import logging
import re
import shlex
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from bilm_jax.errors import BilmError, Exit
from bilm_jax.launch.bundle import write_bundle
from bilm_jax.launch.command import (
    TrainCommand,
    render,
    require_program,
    restart_until_settled,
    verdict,
)
from bilm_jax.locations import is_remote
from bilm_jax.training.signals import Signals, catch_signals

POLL_S = 30.0
_PATIENCE = 10  # polls, for a worker that does not answer or a job that has begun to end
_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_BUNDLE = "bilm-jax.tar.gz"
_LABEL = "bilm-launch"
_ASK = 'echo "bilm-exit=$(cat ~/bilm-jax/exit-code 2>/dev/null || echo none)"'
_STOP = 'kill -TERM -- "-$(cat ~/bilm-jax/pid)"'
_TAIL = "tail -n 20 ~/bilm-jax/train.log"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TpuJob:
    train: TrainCommand
    name: str
    zone: str
    accelerator: str
    project: str | None = None
    runtime: str | None = None
    spot: bool = False
    max_restarts: int = 50
    _mark: str = field(default_factory=lambda: uuid.uuid4().hex, init=False)
    """A label on the slice, so that no slice but this launcher's own is ever deleted."""

    def describe(self) -> str:
        self._check()
        commands = [
            self._create(),
            *self._install(Path(_BUNDLE)),
            self._start(),
            self._describe(),
            self._ssh(_ASK),
            self._gcloud("delete", self.name),
        ]
        return "\n".join(map(shlex.join, commands))

    def launch(self) -> int:
        self._check()
        require_program("gcloud")
        if self._state() != "ABSENT":
            raise BilmError(
                f"A TPU called {self.name} exists in {self.zone}, or gcloud cannot tell. "
                "Choose another --name."
            )
        with tempfile.TemporaryDirectory() as scratch, catch_signals() as signals:
            write_bundle(bundle := Path(scratch, _BUNDLE), "tpu")
            try:
                return self._keep_running(bundle, signals)
            finally:
                self._delete()

    def _keep_running(self, bundle: Path, signals: Signals) -> int:
        installed = False

        def attempt(restarts: int) -> int:
            nonlocal installed
            if restarts:
                time.sleep(POLL_S)
            if not installed or self._state() != "READY":
                self._delete()
                log.info(f"Creating {self.name} and installing bilm-jax on it")
                installed = all(_succeeds(c) for c in (self._create(), *self._install(bundle)))
            stopping = signals.interrupted or signals.preempted
            if not installed or stopping or not _succeeds(self._start()):
                return Exit.FAILED
            log.info(f"Training. Follow it with: bilm status {shlex.quote(self.train.out)}")
            return self._watch(signals)

        return restart_until_settled(attempt, self.max_restarts, signals)

    def _watch(self, signals: Signals) -> int:
        patience, told_to_stop = _PATIENCE, False
        while True:
            time.sleep(POLL_S)
            if not told_to_stop and (signals.interrupted or signals.preempted):
                told_to_stop = _succeeds(self._ssh(_STOP))
            if (state := self._state()) == "UNKNOWN":
                continue  # this machine may be offline, while the job is well
            if state != "READY":
                log.warning(f"{self.name} is {state}.")
                return Exit.PREEMPTED
            answer = _run(self._ssh(_ASK))
            replies = re.findall(r"bilm-exit=(\w+)", answer.stdout)
            codes = [int(reply) for reply in replies if reply != "none"]
            patience = patience - 1 if codes or answer.returncode else _PATIENCE
            if not patience or (codes and len(codes) == len(replies) and not answer.returncode):
                if (code := verdict(codes)) != Exit.DONE:
                    log.warning(f"The job ended:\n{_run(self._ssh(_TAIL)).stdout}")
                return code

    def _state(self) -> str:
        """Cloud TPU's state, or ABSENT, FOREIGN, or UNKNOWN when gcloud does not answer."""
        result = _run(self._describe())
        if result.returncode:
            if "NOT_FOUND" in result.stderr:
                return "ABSENT"
            log.warning(result.stderr.strip())
            return "UNKNOWN"
        state, *mark = result.stdout.split() or ["UNKNOWN"]
        return state if mark == [self._mark] else "FOREIGN"

    def _delete(self) -> None:
        for _ in range(3):
            if (state := self._state()) in ("ABSENT", "FOREIGN"):
                return
            log.info(f"Deleting {self.name}")
            if state != "UNKNOWN" and _succeeds(self._gcloud("delete", self.name)):
                return
            time.sleep(POLL_S)
        command = shlex.join(self._gcloud("delete", self.name))
        log.error(f"{self.name} may still exist, and cost money. Delete it with: {command}")

    def _check(self) -> None:
        for flag, path in (("--data", self.train.data), ("--out", self.train.out)):
            if not is_remote(path):
                raise BilmError(
                    f"{flag} {path} must be on gs://, since a slice's disks go with it."
                )
        if not re.fullmatch(r"[a-z][-a-z0-9]*", self.name):
            raise BilmError(f"--name {self.name}: use small letters, digits and hyphens.")
        if not self.runtime and self.accelerator.split("-")[0] not in _RUNTIMES:
            raise BilmError(f"No runtime is known for {self.accelerator}. Name it with --runtime.")

    def _gcloud(self, *words: str) -> list[str]:
        project = [f"--project={self.project}"] if self.project else []
        return [
            "gcloud",
            "compute",
            "tpus",
            "tpu-vm",
            *words,
            f"--zone={self.zone}",
            *project,
            "--quiet",
        ]

    def _create(self) -> list[str]:
        return self._gcloud(
            "create",
            self.name,
            f"--accelerator-type={self.accelerator}",
            f"--version={self.runtime or _RUNTIMES[self.accelerator.split('-')[0]]}",
            f"--labels={_LABEL}={self._mark}",
            *["--spot"] * self.spot,
        )

    def _describe(self) -> list[str]:
        return self._gcloud("describe", self.name, f"--format=value(state,labels.{_LABEL})")

    def _ssh(self, script: str) -> list[str]:
        return self._gcloud("ssh", self.name, "--worker=all", f"--command={script}")

    def _install(self, bundle: Path) -> list[list[str]]:
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        return [
            self._gcloud("scp", str(bundle), f"{self.name}:{_BUNDLE}", "--worker=all"),
            self._ssh(render("tpu-install.sh", python_version=python)),
        ]

    def _start(self) -> list[str]:
        command = shlex.join(self.train.arguments(portable=True))
        return self._ssh(render("tpu-start.sh", command=command))


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    # In a session of its own, gcloud is not cut off halfway by the terminal's Ctrl-C.
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, start_new_session=True
    )


def _succeeds(command: list[str]) -> bool:
    if (result := _run(command)).returncode:
        log.warning(f"gcloud's {command[4]} failed: {result.stderr.strip()}")
    return not result.returncode
