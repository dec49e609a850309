"""A clock that moves only when a test moves it, shared by the launcher and by shell scripts.

A script finds `SLEEP` on its PATH as `sleep`, which blocks on a pipe until the clock wakes it.
"""

import contextlib
import os

import psutil
import pytest

from tests import tiny

SLEEP = """
pipe=$CLOCK/$(($(<"$CLOCK/now") + ${1%.*}))-$$
mkfifo "$pipe.new" && exec 3<>"$pipe.new" && mv "$pipe.new" "$pipe" && read -r <&3
"""
_LIMIT_S = 3 * 3600


class Clock:
    def __init__(self, folder, sessions):
        """`sessions` returns the ids of the sessions in which scripts run."""
        self.folder = folder
        self._sessions = sessions
        self._events = iter(())
        self._condition = None
        folder.mkdir()
        self._set(0)

    def schedule(self, events):
        """`events` is a generator that yields conditions. It goes on once each has come true."""
        self._events = events
        self._condition = next(events)

    @property
    def has_events_left(self):
        return self._condition is not None

    def sleep(self, seconds):
        """Stands in for `time.sleep`. It returns once every script is asleep again."""
        tiny.wait_until(self._all_asleep)
        self._set(self.now + int(seconds))
        if self.now > _LIMIT_S:
            pytest.fail("Three hours have passed on the test's clock.")
        for pipe, (wake_time, _) in self._sleepers().items():
            if wake_time <= self.now:
                _wake(pipe)
        tiny.wait_until(self._all_asleep)
        while self._condition and self._condition():
            self._condition = None  # an event may run a command that sleeps too
            self._condition = next(self._events, None)

    def run_until(self, condition):
        while not condition():
            self.sleep(30)

    def _set(self, now):
        self.now = now
        (self.folder / "now").write_text(str(now))

    def _sleepers(self):
        """The time to wake and the process id, for each pipe."""
        pipes = self.folder.glob("*-*[0-9]")
        return {pipe: tuple(map(int, pipe.name.split("-"))) for pipe in pipes}

    def _all_asleep(self):
        """Whether each process is a `sleep` or waits for a child, on two looks in a row."""
        sleepers = {pid for _, pid in self._sleepers().values()}
        processes = self._processes()
        parents = {parent for parent, _ in processes.values()}
        waiting = all(status == psutil.STATUS_SLEEPING for _, status in processes.values())
        return waiting and processes.keys() <= sleepers | parents and processes == self._processes()

    def _processes(self):
        """The parent and the status of each live process of the scripts."""
        sessions = self._sessions()
        found = {}
        for pid in psutil.pids():
            with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(pid) in sessions:
                    process = psutil.Process(pid)
                    found[pid] = process.ppid(), process.status()
        return {pid: state for pid, state in found.items() if state[1] != psutil.STATUS_ZOMBIE}


def _wake(pipe):
    descriptor = os.open(pipe, os.O_RDWR)  # this does not block if the sleeper has been killed
    pipe.unlink()
    os.write(descriptor, b"\n")
    os.close(descriptor)
