"""What one process asks of the job between steps: its signals, its hooks and its clock."""

import math
import time

from bilm_jax.config.schema import Config
from bilm_jax.runtime.signals import Signals
from bilm_jax.training.policy import Flags
from bilm_jax.training.position import Position


class Requests:
    """Hooks set `stop` and `save`. The loop only reads them, as flags, until a save clears one."""

    def __init__(self, config: Config, signals: Signals) -> None:
        self.signals = signals
        self.stop = False
        self._limit_s = 60 * (config.train.max_minutes or math.inf)
        self._save_every_s = 60 * (config.checkpoint.every_minutes or math.inf)
        self.saved()

    def saved(self) -> None:
        self.save = False
        self._saved_at = time.monotonic()

    def flags(self, position: Position) -> Flags:
        return Flags(
            preempted=self.signals.preempted,
            interrupted=self.signals.interrupted,
            stop=self.stop,
            out_of_time=position.elapsed_s - position.inherited_s >= self._limit_s,
            save=self.save or time.monotonic() - self._saved_at >= self._save_every_s,
        )
