"""Records SIGTERM and Ctrl-C, so that the loop can answer them between steps."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from bilm_jax.errors import Exit


@dataclass
class Signals:
    preempted: bool = False
    interrupted: bool = False

    def receive(self, number: int, frame: FrameType | None) -> None:
        if number != signal.SIGINT:
            self.preempted = True
        elif self.interrupted:
            self.abort()
        else:
            self.interrupted = True
            os.write(2, b"\nSaving, then stopping. Ctrl-C again stops at once, without saving.\n")

    def abort(self) -> None:
        """The answer to a second Ctrl-C."""
        os._exit(Exit.INTERRUPTED)


@contextlib.contextmanager
def catch_signals(kind: type[Signals] = Signals) -> Iterator[Signals]:
    signals = kind()
    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if main else ()
    before = {number: signal.signal(number, signals.receive) for number in numbers}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
