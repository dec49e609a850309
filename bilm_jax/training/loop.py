"""The training loop: step, log, save, evaluate. `policy.py` decides when; `trainer.py` acts."""

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bilm_jax.training.hooks.interface import Hooks
from bilm_jax.training.metrics import Meter, Step
from bilm_jax.training.policy import Flags, Policy, TrainResult, result
from bilm_jax.training.position import Progress
from bilm_jax.training.requests import Requests

if TYPE_CHECKING:
    from bilm_jax.training.trainer import Trainer

_WORSE_THAN_GUESSING = (
    "Held-out perplexity is worse than guessing. If the loss looks normal and the run is from an "
    "older release, its LSTMs do not recover from the zero state at which its evaluation starts. A "
    "branch of it starts from a state that training reached."
)

log = logging.getLogger(__name__)


class _Signalled(Exception):
    pass


@dataclass(frozen=True)
class Loop:
    trainer: "Trainer"
    policy: Policy
    requests: Requests
    meter: Meter
    hooks: Hooks

    def run(self, progress: Progress) -> tuple[TrainResult, Progress]:
        policy = self.policy
        agreed = self._agree(progress)
        if policy.evaluation_due(progress, agreed):  # a model was taken over, or a job missed it
            progress = self._evaluate(progress)
            agreed = self._agree(progress)

        if finished := policy.finished(progress, agreed):
            ending = result(
                progress, "finished", f"Nothing to do: the run is finished, {finished}."
            )
            self.trainer.finish_saving(None)
        else:
            ending, progress = self._train(progress, agreed)
            self.trainer.finish_saving(
                policy.keep(progress, has_finished=ending.state == "finished")
            )
        log.log(logging.ERROR if ending.state == "diverged" else logging.INFO, ending.message)
        return ending, progress

    def _train(self, progress: Progress, agreed: Flags) -> tuple[TrainResult, Progress]:
        """The next step starts before the host reads the last one's result, so that devices never
        wait. The state can be saved or evaluated only when no step is running."""
        trainer = self.trainer
        policy = self.policy
        if ending := policy.ending(progress, agreed):
            return ending, progress

        trainer.compile()
        began = time.monotonic() - progress.position.elapsed_s  # the clock leaves out start-up
        self.meter.restart(progress.step)
        self.hooks.between_steps(progress, {})

        running = deque[Callable[[], Step]]()
        while True:
            started = progress.step + len(running) + 1
            flags = self.requests.flags(progress.position)
            running.append(trainer.start_step(flags, with_norms=policy.logs_at(started)))

            while running and (
                len(running) > trainer.steps_in_flight
                or policy.pauses_at(started, progress, agreed)
            ):
                step = running.popleft()()
                progress = policy.after_step(
                    progress, _loss(step, progress), time.monotonic() - began
                )
                agreed = self.requests.flags(progress.position) if trainer.alone else step.flags
                ends = policy.finished(progress, agreed) or policy.diverged(progress, agreed)
                progress = self._log(progress, step, is_last=bool(ends) and not running)
            if running:
                continue

            agreed = self._agree(progress)
            if policy.save_due(progress, agreed):
                progress = self._save(progress)
                agreed = agreed._replace(save=False)
            if policy.evaluation_due(progress, agreed):
                progress = self._evaluate(progress)
                agreed = self._agree(progress)
            if ending := policy.ending(progress, agreed):
                return ending, progress

    def _agree(self, progress: Progress) -> Flags:
        return self.trainer.agree(self.requests.flags(progress.position))

    def _log(self, progress: Progress, step: Step, is_last: bool) -> Progress:
        metrics = self.meter.of_step(progress.position, step)
        self.hooks.between_steps(progress, metrics)
        if not (self.policy.logs_at(progress.step) or is_last):
            return progress
        self.hooks.log(progress, metrics)
        self.meter.restart(progress.step)
        return progress.logged()

    def _save(self, progress: Progress) -> Progress:
        self.hooks.before_save(progress)
        progress = progress.saved()
        self.trainer.save(progress.position, self.policy.keep(progress))
        self.requests.saved()
        return progress

    def _evaluate(self, progress: Progress) -> Progress:
        signals = self.requests.signals

        def poll() -> None:
            # Several processes could not agree on where to break off.
            if self.trainer.alone and (signals.preempted or signals.interrupted):
                raise _Signalled

        with contextlib.suppress(_Signalled):
            main, mixed = self.trainer.evaluate(poll)
            progress = progress.evaluated(main.both)
            if max(main) > 2 * self.policy.vocabulary and not progress.position.health.spike_steps:
                log.warning(_WORSE_THAN_GUESSING)
            self.hooks.log(progress, self.meter.of_evaluation(progress.step, main, mixed))
            self.meter.restart(progress.step)
        return progress


def _loss(step: Step, before: Progress) -> float:
    """NaN stands for a step whose update was skipped."""
    if math.isfinite(step.loss) and math.isfinite(step.grad_norm):
        return step.loss
    log.warning(f"step {before.step + 1}: the loss or gradient is not finite; update skipped.")
    return math.nan
