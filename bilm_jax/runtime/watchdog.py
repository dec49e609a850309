"""Ends the process, naming the cause, when something that it waits for stops moving."""

import contextlib
import logging
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bilm_jax.errors import Exit

_TICK_S = 0.5
_FIRST_TIME = 20  # The first call of anything compiles, so it may take this many timeouts.
_SLOWER = 4  # On slow hardware, work may take this many times its recent duration.

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Watch:
    what: str
    limit_s: float
    waited_s: float = 0.0

    def reset(self) -> None:
        self.waited_s = 0.0


class Watchdog:
    def __init__(self, timeout_s: float, has_peers: bool) -> None:
        self.timeout_s, self._has_peers = timeout_s, has_peers
        self._watches: list[Watch] = []
        self._recent_s: dict[str, deque[float]] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Outside this block, nothing times out."""
        stopped = threading.Event()
        thread = threading.Thread(target=self._run, args=[stopped], name="watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    @contextlib.contextmanager
    def expect(self, what: str) -> Iterator[Watch]:
        """For work that holds up other processes. A lone process may take as long as it likes."""
        recent = self._recent_s.setdefault(what, deque(maxlen=8))
        limit = (
            max(self.timeout_s, _SLOWER * min(recent)) if recent else _FIRST_TIME * self.timeout_s
        )
        with self._watch(what, limit if self._has_peers else math.inf) as watch:
            yield watch
        recent.append(watch.waited_s)

    @contextlib.contextmanager
    def expect_change(self, what: str, measure: Callable[[], object]) -> Iterator[None]:
        """For work of any length, as long as `measure()` keeps changing."""
        done = threading.Event()

        def poll(watch: Watch) -> None:  # in its own thread, since a stalled disk blocks it too
            last = None
            while not done.wait(self.timeout_s / 10):
                try:
                    now = measure()
                except OSError as error:
                    log.warning(f"Could not see whether {what} moves on: {error}")
                    continue
                if now != last:
                    last = now
                    watch.reset()

        with self._watch(what, self.timeout_s) as watch:
            threading.Thread(target=poll, args=[watch], daemon=True).start()
            try:
                yield
            finally:
                done.set()

    @contextlib.contextmanager
    def _watch(self, what: str, limit_s: float) -> Iterator[Watch]:
        watch = Watch(what, limit_s)
        self._watches.append(watch)
        try:
            yield watch
        finally:
            self._watches.remove(watch)

    def _run(self, stopped: threading.Event) -> None:
        # Counting ticks, not reading a clock, keeps a suspended job from timing itself out.
        while not stopped.wait(_TICK_S):
            for watch in list(self._watches):
                watch.waited_s += _TICK_S
                if watch.waited_s >= watch.limit_s:
                    log.error(
                        f"Stalled for {watch.waited_s:.0f} s while {watch.what}. Stopping; the "
                        "last checkpoint stands. If it was only slow, raise cluster.timeout_s."
                    )
                    os._exit(Exit.FAILED)
