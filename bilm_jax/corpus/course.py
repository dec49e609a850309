"""A run's course through its data: which corpus each batch row reads at a step, and how far in.

This is arithmetic on the corpora's sizes, and a function of the step and the global row alone.
Most rows stay with one corpus. A row at the border between two corpora's weights alternates, some
steps at a time, so that the weights hold for any number of rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bilm_jax.config.schema import TrainConfig
from bilm_jax.errors import BilmError

_PHASES, _SPELL = 256, 4
# Bit-reversed counting visits the phases evenly over any number of steps.
_PHASE_AT = np.repeat([int(f"{i:08b}"[::-1], 2) for i in range(_PHASES)], _SPELL)
PERIOD = len(_PHASE_AT)


class Share(NamedTuple):
    name: str
    fingerprint: str
    targets: int
    weight: float


@dataclass(frozen=True)
class Origin:
    """Where a run stood when it began to cut its data into rows as it now does."""

    step: int = 0
    tokens: int = 0
    epochs: float = 0.0
    """Those that count towards `train.epochs`."""
    places: Mapping[str, float] = field(default_factory=dict)
    """For each corpus's fingerprint, the epochs of it that had been read."""


class Course:
    """The first share is the main corpus, in whose epochs a run's length is counted."""

    def __init__(self, train: TrainConfig, shares: Sequence[Share], origin: Origin) -> None:
        self._train, self.shares, self.origin = train, shares, origin
        rows = train.global_batch
        # Each corpus owns a range of (row, phase) slots. Scattering the rows gives every device
        # about the same mixture.
        self._bounds = np.round(np.cumsum([0, *(x.weight for x in shares)]) * rows * _PHASES)
        self._slots = _PHASES * np.argsort(np.argsort(np.arange(rows) * 0.6180339887498949 % 1))
        self.turns = self._turns_among(_PHASE_AT)
        """For each corpus and row, the steps in a period at which that row reads that corpus."""
        for share, turns in zip(shares, self.turns, strict=True):
            if share.weight and not turns.any():
                raise BilmError(f"The weight of {share.name}, {share.weight:g}, rounds to nothing.")
            if share.weight and not self._steps_per_epoch(share, turns):
                part = "one batch" if share.weight == 1 else f"{share.weight:g} of one batch"
                raise BilmError(
                    f"The corpus {share.name} has {share.targets:,} tokens, fewer than {part} of "
                    f"{rows} x {train.unroll}. Add text, or lower train.global_batch or "
                    "train.unroll."
                )
        self.steps_per_epoch = self._steps_per_epoch(shares[0], self.turns[0])

    @property
    def total_steps(self) -> int:
        if self._train.steps:
            return self._train.steps
        remaining = self._train.total_epochs - self.origin.epochs
        return max(1, self.origin.step + round(remaining * self.steps_per_epoch))

    def owners(self, step: int) -> np.ndarray:
        """The corpus that each row reads."""
        phase = _PHASE_AT[self._steps_read(step) % PERIOD]
        return np.searchsorted(self._bounds, self._slots + phase, "right") - 1

    def windows(self, step: int) -> np.ndarray:
        """For each corpus and row, the windows that the row has read of it since the origin."""
        periods, within = divmod(self._steps_read(step), PERIOD)
        return periods * self.turns + self._turns_among(_PHASE_AT[:within])

    def tokens(self, step: int) -> int:
        return self.origin.tokens + (step - self.origin.step) * self._train.tokens_per_step

    def epochs(self, step: int) -> float:
        return self.origin.epochs + (step - self.origin.step) / self.steps_per_epoch

    def places(self, step: int) -> dict[str, float]:
        """For each corpus that the run or its ancestors have read, the epochs of it read so far."""
        places = dict(self.origin.places)
        for share, turns in zip(self.shares, self.turns, strict=True):
            if share.weight:
                read = self._steps_read(step) / self._steps_per_epoch(share, turns)
                places[share.fingerprint] = places.get(share.fingerprint, 0.0) + read
        return places

    def origin_at(self, step: int) -> Origin:
        """For a branch that cuts the data otherwise. It adds `train.data_offset` anew."""
        places = self.places(step - self._train.data_offset)
        return Origin(step, self.tokens(step), self.epochs(step), places)

    def _steps_read(self, step: int) -> int:
        return step - self.origin.step + self._train.data_offset

    def _steps_per_epoch(self, share: Share, turns: np.ndarray) -> int:
        return share.targets // self._train.unroll * PERIOD // int(turns.sum())

    def _turns_among(self, phases: np.ndarray) -> np.ndarray:
        return np.diff(
            np.searchsorted(np.sort(phases), self._bounds[:, None] - self._slots), axis=0
        )
