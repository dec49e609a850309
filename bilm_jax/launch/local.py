"""Several processes on this host, on loopback, restarted together when one fails."""

import ctypes
import logging
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Annotated

from bilm_jax.errors import Exit
from bilm_jax.launch.command import restart_until_settled, verdict
from bilm_jax.launch.job import Flag, Job
from bilm_jax.launch.preflight import check_run
from bilm_jax.runtime.signals import Signals, catch_signals

_GRACE_S = 10  # for the others to end by themselves, and say why, once one has ended
_PR_SET_PDEATHSIG = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LocalJob(Job):
    processes: Annotated[int, Flag("N")]
    devices_per_process: Annotated[int, Flag("N")] = 1
    max_restarts: int = 10  # fewer than elsewhere, where preemptions and time limits count too

    def check(self) -> None:
        check_run(self.train, self.processes * self.devices_per_process, shares_files=True)

    def describe(self) -> str:
        lines = []
        for index in range(self.processes):
            variables = [
                f"{name}={value}" for name, value in self._environment(index, 8476).items()
            ]
            lines.append(shlex.join(["env", *variables, *self._command()]))
        return "\n".join(lines)

    def launch(self) -> int:
        with catch_signals() as signals:
            return restart_until_settled(
                lambda restarts: self._attempt(signals), self.max_restarts, signals
            )

    def _command(self) -> list[str]:
        return [sys.executable, "-m", "bilm_jax", *self.train.arguments()]

    def _environment(self, index: int, port: int) -> dict[str, str]:
        each = self.devices_per_process
        return {
            "BILM_COORDINATOR": f"127.0.0.1:{port}",
            "BILM_PROCESSES": str(self.processes),
            "BILM_PROCESS": str(index),
            "BILM_LOCAL_DEVICES": ",".join(str(index * each + i) for i in range(each)),
            "JAX_NUM_CPU_DEVICES": str(each),
        }

    def _attempt(self, signals: Signals) -> int:
        port, children = free_port(), []
        try:
            for index in range(self.processes):
                # In a session of its own, a child gets the terminal's Ctrl-C once, from here.
                child = subprocess.Popen(
                    self._command(),
                    env=os.environ | self._environment(index, port),
                    start_new_session=True,
                    preexec_fn=_stop_with_parent,
                )
                children.append(child)
            _supervise(children, signals)
        finally:
            for child in children:
                child.kill()
        return verdict([child.wait() for child in children])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _supervise(children: list[subprocess.Popen[bytes]], signals: Signals) -> None:
    running, deadline, forwarded = dict(enumerate(children)), float("inf"), False
    while running and time.monotonic() < deadline:
        if not forwarded and (signals.interrupted or signals.preempted):
            forwarded = True
            for child in running.values():
                child.send_signal(signal.SIGINT if signals.interrupted else signal.SIGTERM)
        for index, child in list(running.items()):
            if (code := child.poll()) is None:
                continue
            del running[index]
            if code < 0:
                log.warning(f"Process {index} was killed by {signal.Signals(-code).name}.")
            elif code == Exit.FAILED:
                log.warning(f"Process {index} failed.")
            if code != Exit.DONE:
                deadline = min(deadline, time.monotonic() + (_GRACE_S if code > 0 else 1))
        time.sleep(0.05)


def _stop_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
