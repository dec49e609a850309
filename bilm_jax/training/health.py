"""Telling a loss that has blown up from one that is only noisy, and remembering where it was good.

Every process sees the same losses, and so comes to the same verdict.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

_MEMORY = 0.95  # of the smoothed loss
_SPIKE_RATIO = 1.5
_SPIKE_NATS = 3.0
_GOOD_NATS = 0.5


@dataclass(frozen=True)
class Health:
    """A checkpoint stores this, so that a restart forgets nothing."""

    smoothed: float | None = None
    lowest: float | None = None
    """The lowest value that `smoothed` has had."""
    spike_steps: int = 0
    """Each step of a spike adds one, and each other step takes one away."""
    good_step: int | None = None
    """The last checkpoint whose loss was near the lowest, and whose next step went well."""
    saved_step: int | None = None
    """A checkpoint that will be the good one, if the next step goes well."""

    def after(self, loss: float, guessing: float, shuffled: bool) -> Self:
        """`guessing` is the loss of a model to which all words are equally likely."""
        if not math.isfinite(loss):
            return replace(self, saved_step=None)
        # A run that starts from ruined weights must not take their loss for normal.
        lowest = min(loss, _SPIKE_RATIO * guessing) if self.lowest is None else self.lowest
        # Text that is read in its own order may turn much harder, but not harder than guessing.
        rise = min(guessing, lowest + _SPIKE_NATS) if shuffled else guessing
        limit = max(_SPIKE_RATIO * lowest, rise)
        spiked = loss > limit
        before = loss if self.smoothed is None else self.smoothed
        smoothed = _MEMORY * before + (1 - _MEMORY) * min(loss, limit)
        confirms_save = self.saved_step is not None and not spiked
        return replace(
            self,
            smoothed=smoothed,
            lowest=min(lowest, smoothed),
            spike_steps=max(0, self.spike_steps + (1 if spiked else -1)),
            good_step=self.saved_step if confirms_save else self.good_step,
            saved_step=None,
        )

    def saving(self, step: int) -> Self:
        near = self.smoothed is None or self.smoothed <= (self.lowest or 0) + _GOOD_NATS
        return replace(self, saved_step=step if near and not self.spike_steps else None)
