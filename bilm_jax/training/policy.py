"""When a run saves, evaluates and stops. Every process must reach the same decisions."""

import math
import time
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from bilm_jax.config.schema import Config
from bilm_jax.runs.run import best_step
from bilm_jax.runtime.signals import Signals
from bilm_jax.training.health import Health

RunState = Literal["finished", "diverged", "preempted", "interrupted"]
Keep = Callable[[list[int]], set[int]]
"""Chooses, from the steps that have a checkpoint, those that stay."""


@dataclass(frozen=True)
class TrainResult:
    """How a call of `train` ended."""

    state: RunState
    """`finished` or `diverged`. With `take_over_process`, it is `preempted` after SIGTERM and
    `interrupted` after Ctrl-C."""
    step: int
    """The number of steps that the run has taken, in this call and earlier ones."""
    heldout_perplexity: float | None
    """From the latest evaluation, if there was one."""
    message: str
    """Why it ended, in a sentence."""


@dataclass
class Position:
    """How far a run has come. A checkpoint stores it beside the arrays."""

    step: int = 0
    elapsed_s: float = 0.0
    skipped_steps: int = 0
    health: Health = field(default_factory=Health)

    @classmethod
    def stored_in(cls, metadata: Mapping[str, Any]) -> Self:
        """A checkpoint from a run of format 1 has no health, and is taken to be good."""
        health = metadata.get("health", {"saved_step": metadata["step"]})
        return cls(
            metadata["step"], metadata["elapsed_s"], metadata["skipped_steps"], Health(**health)
        )


@dataclass(frozen=True)
class Facts:
    """What the policy must know of a run besides its config."""

    total_steps: int
    vocabulary: int
    has_heldout: bool
    recovery: Callable[[int], str]
    """Returns the command that branches from a good step."""
    baseline_step: int | None = None
    """Where the run took over trained weights, which are evaluated before they change."""


class Flags(NamedTuple):
    """What one process may notice before the others. Each step carries the flags to all."""

    preempted: bool = False
    interrupted: bool = False
    out_of_time: bool = False
    save: bool = False


class Policy:
    def __init__(self, config: Config, facts: Facts, signals: Signals, at: Position) -> None:
        self._config, self.facts, self.signals, self.at = config, facts, signals, deepcopy(at)
        self._total_steps = facts.total_steps
        self._eval_steps = config.eval.every_steps if facts.has_heldout else 0
        self.perplexities: dict[int, float] = {}
        self.agreed, self.skipped_in_a_row = Flags(), 0
        self.saved()
        self.start_clock()

    def start_clock(self) -> None:
        """The run's elapsed time goes on from here, so that it leaves out start-up."""
        self._began = time.monotonic() - self.at.elapsed_s

    def own_flags(self) -> Flags:
        limit, interval = self._config.train.max_minutes, self._config.checkpoint.every_minutes
        return Flags(
            **vars(self.signals),
            out_of_time=limit is not None and self.at.elapsed_s >= 60 * limit,
            save=interval is not None and time.monotonic() - self._saved_at >= 60 * interval,
        )

    def stepped(self, loss: float, finite: bool) -> None:
        guessing, shuffled = math.log(self.facts.vocabulary), self._config.train.shuffle
        self.at.health.observe(loss if finite else math.nan, guessing, shuffled)
        self.at.step += 1
        self.at.elapsed_s = time.monotonic() - self._began
        self.at.skipped_steps += not finite
        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1

    def saved(self) -> None:
        self._saved_step, self._saved_at = self.at.step, time.monotonic()
        self.agreed = self.agreed._replace(save=False)

    def pauses_at(self, step: int) -> bool:
        """Whether no later step may start until this one has been saved and evaluated."""
        saving = self._config.checkpoint
        intervals = saving.every_steps, saving.keep_every, self._eval_steps
        scheduled = step >= self._total_steps or any(n and step % n == 0 for n in intervals)
        return scheduled or any(self.agreed) or self.diverged() is not None

    def evaluation_due(self) -> bool:
        step, every = self.at.step, self._eval_steps
        scheduled = every and step and (step % every == 0 or self.finished())
        due = scheduled or (every and step == self.facts.baseline_step)
        return bool(due) and step not in self.perplexities and not self.signalled()

    def keep(self, ended: bool = False) -> Keep:
        """Keeps the latest checkpoints, the best, the last good one, and those of `keep_every`."""
        saving, health, measured = self._config.checkpoint, self.at.health, self.perplexities
        good = (health.saved_step if ended and self.finished() else None) or health.good_step

        def kept(steps: list[int]) -> set[int]:
            lasting = [
                step for step in steps if saving.keep_every and step % saving.keep_every == 0
            ]
            special = best_step(measured, steps), good
            return {*steps[-saving.keep :], *lasting, *(x for x in special if x is not None)}

        return kept

    def signalled(self) -> bool:
        return self.agreed.preempted or self.agreed.interrupted

    def finished(self) -> str | None:
        """Says where and why the run has reached its end, if it has."""
        step, target = self.at.step, self._config.train.target_perplexity
        if step >= self._total_steps:
            return f"at step {step}"
        if step and target and self.perplexities.get(step, math.inf) <= target:
            return f"at step {step}, having reached the target perplexity of {target:g}"
        if (patience := self._config.train.patience) and step in self.perplexities:
            best = min(self.perplexities, key=self.perplexities.__getitem__)
            if sum(later > best for later in self.perplexities) >= patience:
                return f"at step {step}, with no better held-out perplexity since step {best}"
        if self.agreed.out_of_time:
            return f"at step {step}, having reached its time limit"
        return None

    def diverged(self) -> str | None:
        """Says how the run has diverged, if it has. At its end, less is enough."""
        ending, train = self.finished() is not None, self._config.train
        if self.skipped_in_a_row >= (1 if ending else train.max_skipped_steps):
            return f"the last {self.skipped_in_a_row} steps were not finite"
        health, most = self.at.health, train.max_spike_steps
        if most and health.spike_steps >= (math.ceil(most / 20) if ending else most):
            return (
                f"its loss has been far above its lowest, {health.lowest:.2f}, for "
                f"{health.spike_steps} steps"
            )
        return None

    def ending(self) -> TrainResult | None:
        saved = f"step {self._saved_step} is saved" if self._saved_step else "nothing is saved"
        if how := self.diverged():
            advice = "No checkpoint is good. Start a new run with a lower optimizer.learning_rate."
            if good := self.at.health.good_step:
                advice = (
                    f"Step {good} is its last good checkpoint. To go on from there at lower "
                    f"learning rates, run:\n{self.facts.recovery(good)}"
                )
            return self.result("diverged", f"The run diverged: {how}; {saved}. {advice}")
        if self.signalled():
            message = f"Stopped by a signal; {saved}. The same command resumes."
            return self.result("interrupted" if self.agreed.interrupted else "preempted", message)
        if finished := self.finished():
            return self.result("finished", f"Finished {finished}.")
        return None

    def result(self, state: RunState, message: str) -> TrainResult:
        latest = self.perplexities[max(self.perplexities)] if self.perplexities else None
        return TrainResult(state, self.at.step, latest, message)
