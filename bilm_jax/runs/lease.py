"""One job at a time in a run's folder, that job's heartbeat, and requests that it stop.

A file lock ends with its process. Where there are no locks, as on gs://, the heartbeat serves as a
lease: a new job watches it for a while, and takes over only if it has stopped.
"""

import contextlib
import errno
import json
import logging
import os
import socket
import threading
import time
import uuid
from typing import Any, NotRequired

from filelock import BaseFileLock, FileLock, Timeout
from pydantic import TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from bilm_jax.errors import BilmError, Exit
from bilm_jax.io.paths import exists, is_remote, read_file, replace_file
from bilm_jax.runs.run import Run

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_STOP_FILE = ".stop"  # it names the job, so that it stops no later one

log = logging.getLogger(__name__)


@with_config(extra="allow", allow_inf_nan=False)
class _Status(TypedDict):
    state: str
    time: float
    lease_s: float
    step: NotRequired[int]
    steps: NotRequired[int]
    good_step: NotRequired[int | None]
    tokens_per_s: NotRequired[float]
    current: NotRequired[str]


_STATUS = TypeAdapter(_Status)


def read_status(run: Run) -> dict[str, Any]:
    """A damaged heartbeat counts as none, since the next job writes it anew."""
    try:
        return dict(_STATUS.validate_json(read_file(run.status)))
    except (FileNotFoundError, ValidationError):
        return {}


def is_alive(status: dict[str, Any]) -> bool:
    return status.get("state") == "running" and time.time() - status["time"] <= status["lease_s"]


def request_stop(run: Run) -> bool:
    """Asks the run's job to save and stop, and waits until it has. Returns False if no job is
    running, or if the job dies first."""
    asked = None
    while is_alive(status := read_status(run)):
        if status.get("job") != asked:  # a launcher may have restarted the job meanwhile
            asked = status.get("job")
            replace_file(run.path / _STOP_FILE, str(asked).encode())
        time.sleep(0.5)
    return asked is not None and status.get("state") in ("stopped", "finished", "diverged")


class Lease:
    def __init__(self, run: Run, lease_s: float) -> None:
        self._run = run
        self._lock = self._take_lock(run)
        self.stop_requested = False
        self._beat_s = min(10.0, lease_s / 4)
        before = read_status(run)
        if self._lock is None and before.get("state") == "running":
            self._outwait(before)
        self._predecessor = before.get("job")
        self.job = uuid.uuid4().hex
        self._status = before | {
            "job": self.job,
            "state": "running",
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "lease_s": lease_s,
        }
        self._write()
        if self._lock is None:  # if two jobs start at once, the one that wrote last goes on
            time.sleep(2)
            if self._is_lost():
                raise _taken(run, read_status(run))
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._thread.start()

    def update(self, **status: str | float | None) -> None:
        self._status = self._status | status

    def release(self) -> None:
        """A job that has not said how it ended has failed."""
        self._released.set()
        self._thread.join(self._beat_s)
        if self._status["state"] == "running":
            self.update(state="failed")
        with contextlib.suppress(OSError):
            if not self._is_lost():
                self._write()
        if self._lock is not None:
            self._lock.release()

    @staticmethod
    def _take_lock(run: Run) -> BaseFileLock | None:
        if is_remote(run.path):
            return None
        run.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(run.path / ".lock", blocking=False, preserve_lock_file=True)
        try:
            lock.acquire()
        except Timeout:
            raise _taken(run, read_status(run)) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            return None
        return lock

    def _outwait(self, before: dict[str, Any]) -> None:
        log.info(f"Waiting up to {before['lease_s']:.0f} s to see whether the last job is alive.")
        deadline = time.monotonic() + before["lease_s"]
        while time.monotonic() < deadline:
            time.sleep(1)
            if (now := read_status(self._run)).get("state") != "running":
                return
            if now != before:
                raise _taken(self._run, now)

    def _is_lost(self) -> bool:
        """Whether another job has taken the run over, which only storage without locks allows."""
        if self._lock is not None:
            return False
        status = read_status(self._run)
        owner = status.get("job", self.job)
        # The job that this one took over from may write once more as it leaves.
        has_left = owner == self._predecessor and status.get("state") != "running"
        return owner != self.job and not has_left

    def _beat(self) -> None:
        while not self._released.wait(self._beat_s):
            try:
                if self._is_lost():
                    log.error(f"Another job has taken over {self._run.path}. Stopping.")
                    os._exit(Exit.BAD_INPUT)
                self._write()
                request = self._run.path / _STOP_FILE
                self.stop_requested = exists(request) and read_file(request) == self.job.encode()
            except OSError as error:  # the storage may be back before the lease runs out
                log.warning(f"Could not write {self._run.status}: {error}")

    def _write(self) -> None:
        replace_file(self._run.status, json.dumps(self._status | {"time": time.time()}).encode())


def _taken(run: Run, status: dict[str, Any]) -> BilmError:
    return BilmError(
        f"Another job is training in {run.path} (process {status.get('pid', '?')} on "
        f"{status.get('host', '?')}). Stop it first, or choose another --out."
    )
