"""How far a run has come. A checkpoint stores this beside the arrays."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from pydantic import TypeAdapter

from bilm_jax.training.health import Health


@dataclass
class LossSummary:
    """The finite losses of some steps."""

    count: int = 0
    total: float = 0.0
    largest: float = 0.0

    def add(self, loss: float) -> None:
        self.count += 1
        self.total += loss
        self.largest = max(self.largest, loss)


@dataclass
class Position:
    step: int = 0
    elapsed_s: float = 0.0
    inherited_s: float = 0.0
    """The part of `elapsed_s` that the run's ancestors took."""
    skipped_steps: int = 0
    health: Health = field(default_factory=Health)
    unlogged_losses: LossSummary = field(default_factory=LossSummary)

    @classmethod
    def stored_in(cls, metadata: Mapping[str, Any]) -> Self:
        """A checkpoint from a run of format 1 has no health, and is taken to be good."""
        older = {"health": {"saved_step": metadata["step"]}}
        return TypeAdapter(cls).validate_python(older | dict(metadata))

    def as_metadata(self) -> dict[str, Any]:
        return asdict(self)

    def for_a_branch(self) -> Self:
        """A branch may read other text, so it learns anew what a normal loss is. One that starts
        inside a spike keeps its parent's idea of that."""
        before = self.health
        health = Health(
            good_step=self.step if self.step in (before.saved_step, before.good_step) else None
        )
        if before.spike_steps:
            health = replace(health, smoothed=before.smoothed, lowest=before.lowest)
        return replace(self, inherited_s=self.elapsed_s, health=health)
