"""When a run logs, saves, evaluates and stops. Every process must reach the same decisions."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from bilm_jax.config.schema import Config
from bilm_jax.runs.run import best_step
from bilm_jax.runtime.signals import Signals
from bilm_jax.training.position import Position

RunState = Literal["finished", "diverged", "stopped", "preempted", "interrupted"]
Keep = Callable[[list[int]], set[int]]
"""Chooses, from the steps that have a checkpoint, those that stay."""


@dataclass(frozen=True)
class TrainResult:
    """How a call of `train` ended."""

    state: RunState
    """`finished`, `diverged`, or `stopped` by a hook or by `bilm stop`. With `take_over_process`,
    it is `preempted` after SIGTERM and `interrupted` after Ctrl-C."""
    step: int
    """The number of steps that the run has taken, in this call and earlier ones."""
    heldout_perplexity: float | None
    """From the latest evaluation, if there was one."""
    message: str
    """Why it ended, in a sentence."""


class Flags(NamedTuple):
    """What one process may notice before the others. Each step carries the flags to all."""

    preempted: bool = False
    interrupted: bool = False
    stop: bool = False
    out_of_time: bool = False
    save: bool = False


@dataclass
class Policy:
    config: Config
    total_steps: int
    vocabulary: int
    has_heldout: bool
    baseline_step: int | None
    """Where the run took over a trained model, which is evaluated before it changes."""
    recovery_command: Callable[[int], str]
    """Returns the command that branches from a good step."""
    signals: Signals
    position: Position
    perplexities: dict[int, float]
    pauses_to_log: bool = False
    """The user's hooks may read the weights, so no later step may be changing them."""

    def __post_init__(self) -> None:
        self.agreed = Flags()
        self.stop_requested = False
        self.skipped_in_a_row = 0
        self._eval_steps = self.config.eval.every_steps if self.has_heldout else 0
        self._owes_evaluation = False
        self.saved()
        self.start_clock()

    def start_clock(self) -> None:
        """The run's elapsed time goes on from here, so that it leaves out start-up."""
        self._began = time.monotonic() - self.position.elapsed_s

    def own_flags(self) -> Flags:
        most_minutes = self.config.train.max_minutes or math.inf
        save_minutes = self.config.checkpoint.every_minutes or math.inf
        return Flags(
            preempted=self.signals.preempted,
            interrupted=self.signals.interrupted,
            stop=self.stop_requested,
            out_of_time=self.position.elapsed_s - self.position.inherited_s >= 60 * most_minutes,
            save=self.save_requested or time.monotonic() - self._saved_at >= 60 * save_minutes,
        )

    def stepped(self, loss: float, finite: bool) -> None:
        position = self.position
        position.step += 1
        position.elapsed_s = time.monotonic() - self._began
        guessing = math.log(self.vocabulary)
        position.health.observe(loss if finite else math.nan, guessing, self.config.train.shuffle)
        if finite:
            position.unlogged_losses.add(loss)
            self.skipped_in_a_row = 0
        else:
            position.skipped_steps += 1
            self.skipped_in_a_row += 1
            # What was due at this step happens at the next finite one.
            self.save_requested |= self._saves_at(position.step)
            self._owes_evaluation |= self._evaluates_at(position.step)

    def saved(self) -> None:
        self._saved_step = self.position.step
        self._saved_at = time.monotonic()
        self.save_requested = False
        self.agreed = self.agreed._replace(save=False)

    def evaluated(self, perplexity: float) -> None:
        self.perplexities[self.position.step] = (
            perplexity if math.isfinite(perplexity) else math.inf
        )
        self._owes_evaluation = False

    def logs_at(self, step: int) -> bool:
        return step % self.config.log.every_steps == 0 or step >= self.total_steps

    def pauses_at(self, step: int) -> bool:
        """Whether no later step may start until this one has been dealt with."""
        scheduled = self._saves_at(step) or (self.pauses_to_log and self.logs_at(step))
        return scheduled or any(self.agreed) or self.diverged() is not None

    def save_due(self) -> bool:
        """After a step that was not finite, only a job that must stop saves."""
        if self.position.step == self._saved_step or self.diverged():
            return False
        if self.skipped_in_a_row:
            return self.stopping()
        return self._saves_at(self.position.step) or any(self.agreed)

    def evaluation_due(self) -> bool:
        step = self.position.step
        if not self._eval_steps or step != self._saved_step or step in self.perplexities:
            return False
        scheduled = step > 0 and (self._evaluates_at(step) or self.finished() is not None)
        due = scheduled or self._owes_evaluation or step == self.baseline_step
        return due and not self.stopping()

    def keep(self, ended: bool = False) -> Keep:
        """Keeps the latest checkpoints, the best, the last good one, and those of `keep_every`."""
        saving = self.config.checkpoint
        health = self.position.health
        good = (health.saved_step if ended and self.finished() else None) or health.good_step

        def kept(steps: list[int]) -> set[int]:
            special = best_step(self.perplexities, steps), good
            lasting = {*steps[-saving.keep :], *(x for x in special if x is not None)}
            return lasting | self._at_multiples(steps)

        return kept

    def stopping(self) -> bool:
        """A request to stop that comes as the run finishes lets it finish."""
        signalled = self.agreed.preempted or self.agreed.interrupted
        return signalled or (self.agreed.stop and not self.finished())

    def finished(self) -> str | None:
        """Says where and why the run has reached its end, if it has."""
        step = self.position.step
        target = self.config.train.target_perplexity
        patience = self.config.train.patience
        if step >= self.total_steps:
            return f"at step {step}"
        if step and target and self.perplexities.get(step, math.inf) <= target:
            return f"at step {step}, having reached the target perplexity of {target:g}"
        if patience and step in self.perplexities:
            best = min(self.perplexities, key=self.perplexities.__getitem__)
            if sum(later > best for later in self.perplexities) >= patience:
                return f"at step {step}, with no better held-out perplexity since step {best}"
        if self.agreed.out_of_time:
            return f"at step {step}, having reached its time limit"
        return None

    def diverged(self) -> str | None:
        """Says how the run has diverged, if it has. At its end, less is enough."""
        at_the_end = self.finished() is not None
        if self.skipped_in_a_row >= (1 if at_the_end else self.config.train.max_skipped_steps):
            return f"the last {self.skipped_in_a_row} steps were not finite"
        health = self.position.health
        most = self.config.train.max_spike_steps
        if most and health.spike_steps >= (math.ceil(most / 20) if at_the_end else most):
            return (
                f"its loss has been far above its lowest, {health.lowest:.2f}, for "
                f"{health.spike_steps} steps"
            )
        return None

    def ending(self) -> TrainResult | None:
        saved = f"step {self._saved_step} is saved" if self._saved_step else "nothing is saved"
        if how := self.diverged():
            advice = "No checkpoint is good. Start a new run with a lower optimizer.learning_rate."
            if good := self.position.health.good_step:
                advice = (
                    f"Step {good} is its last good checkpoint. To go on from there at lower "
                    f"learning rates, run:\n{self.recovery_command(good)}"
                )
            return self.result("diverged", f"The run diverged: {how}; {saved}. {advice}")
        if self.agreed.preempted or self.agreed.interrupted:
            message = f"Stopped by a signal; {saved}. The same command resumes."
            return self.result("interrupted" if self.agreed.interrupted else "preempted", message)
        if finished := self.finished():
            return self.result("finished", f"Finished {finished}.")
        if self.agreed.stop:
            return self.result("stopped", f"Stopped as asked; {saved}. The same command resumes.")
        return None

    def result(self, state: RunState, message: str) -> TrainResult:
        latest = self.perplexities[max(self.perplexities)] if self.perplexities else None
        return TrainResult(state, self.position.step, latest, message)

    def _evaluates_at(self, step: int) -> bool:
        return self._eval_steps > 0 and step % self._eval_steps == 0

    def _saves_at(self, step: int) -> bool:
        intervals = self.config.checkpoint.every_steps, self.config.checkpoint.keep_every
        scheduled = any(interval and step % interval == 0 for interval in intervals)
        return scheduled or self._evaluates_at(step) or step >= self.total_steps

    def _at_multiples(self, steps: list[int]) -> set[int]:
        """A save that was put off by steps that were not finite stands in for its multiple."""
        every = self.config.checkpoint.keep_every
        if not every:
            return set()
        most_delay = min(self.position.skipped_steps, self.config.train.max_skipped_steps)
        near = [step for step in steps if step >= every and step % every <= most_delay]
        return set({step // every: step for step in reversed(near)}.values())
