"""When a run saves, evaluates and stops. Every process must reach the same decisions."""

import math
import time
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from bilm_jax.config.schema import Config
from bilm_jax.runtime.signals import Signals

RunState = Literal["finished", "diverged", "preempted", "interrupted"]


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


class Flags(NamedTuple):
    """What one process may notice before the others. Each step carries the flags to all."""

    preempted: bool = False
    interrupted: bool = False
    out_of_time: bool = False
    save: bool = False


class Policy:
    def __init__(
        self,
        config: Config,
        steps_per_epoch: int,
        has_heldout: bool,
        signals: Signals,
        at: Position,
    ) -> None:
        self._config, self.signals, self.at = config, signals, replace(at)
        self._total_steps = config.train.total_steps(steps_per_epoch)
        self._eval_steps = config.eval.every_steps if has_heldout else 0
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

    def stepped(self, finite: bool) -> None:
        self.at.step += 1
        self.at.elapsed_s = time.monotonic() - self._began
        self.at.skipped_steps += not finite
        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1

    def saved(self) -> None:
        self._saved_step, self._saved_at = self.at.step, time.monotonic()
        self.agreed = self.agreed._replace(save=False)

    def pauses_at(self, step: int) -> bool:
        """Whether no later step may start until this one has been saved and evaluated."""
        intervals = self._config.checkpoint.every_steps, self._eval_steps
        scheduled = step >= self._total_steps or any(n and step % n == 0 for n in intervals)
        return scheduled or any(self.agreed) or self.diverged()

    def evaluation_due(self) -> bool:
        step, every = self.at.step, self._eval_steps
        due = step and every and (step % every == 0 or self.finished())
        return bool(due) and step not in self.perplexities and not self.signalled()

    def signalled(self) -> bool:
        return self.agreed.preempted or self.agreed.interrupted

    def finished(self) -> str | None:
        """Says where and why the run has reached its end, if it has."""
        step, target = self.at.step, self._config.train.target_perplexity
        if step >= self._total_steps:
            return f"at step {step}"
        if target and self.perplexities.get(step, math.inf) <= target:
            return f"at step {step}, having reached the target perplexity of {target:g}"
        if self.agreed.out_of_time:
            return f"at step {step}, having reached its time limit"
        return None

    def diverged(self) -> bool:
        at_the_end = self.skipped_in_a_row > 0 and self.finished() is not None
        return at_the_end or self.skipped_in_a_row >= self._config.train.max_skipped_steps

    def ending(self) -> TrainResult | None:
        saved = f"step {self._saved_step} is saved" if self._saved_step else "nothing is saved"
        if self.diverged():
            return self.result(
                "diverged",
                f"The run diverged: the last {self.skipped_in_a_row} steps were not finite; "
                f"{saved}. Try a new run with a lower optimizer.learning_rate.",
            )
        if self.signalled():
            message = f"Stopped by a signal; {saved}. The same command resumes."
            return self.result("interrupted" if self.agreed.interrupted else "preempted", message)
        if finished := self.finished():
            return self.result("finished", f"Finished {finished}.")
        return None

    def result(self, state: RunState, message: str) -> TrainResult:
        latest = self.perplexities[max(self.perplexities)] if self.perplexities else None
        return TrainResult(state, self.at.step, latest, message)
