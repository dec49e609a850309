"""The training loop: step, hooks, save, evaluate. `policy.py` decides when; `trainer.py` acts."""

import contextlib
import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from bilm_jax.training.hooks.interface import Hooks
from bilm_jax.training.metrics import Meter, Step
from bilm_jax.training.policy import Policy, TrainResult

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


def run_loop(trainer: "Trainer", policy: Policy, meter: Meter, hooks: Hooks) -> TrainResult:
    policy.agreed = trainer.agree(policy.own_flags())
    if policy.evaluation_due():  # of a model that was taken over, or one that the last job missed
        _evaluate(trainer, policy, meter, hooks)
    if finished := policy.finished():
        result = policy.result("finished", f"Nothing to do: the run is finished, {finished}.")
    else:
        result = policy.ending() or _train(trainer, policy, meter, hooks)
    trainer.finish_saving(None if finished else policy.keep(ended=True))
    log.log(logging.ERROR if result.state == "diverged" else logging.INFO, result.message)
    return result


def _train(trainer: "Trainer", policy: Policy, meter: Meter, hooks: Hooks) -> TrainResult:
    position = policy.position
    trainer.compile()
    policy.start_clock()
    meter.restart(position.step)
    hooks.between_steps({})

    steps = _run_ahead(trainer, policy)
    while True:
        step, paused = next(steps)
        finite = math.isfinite(step.loss) and math.isfinite(step.grad_norm)
        if not finite:
            log.warning(
                f"step {position.step + 1}: the loss or gradient is not finite; update skipped."
            )
        policy.stepped(step.loss, finite)
        policy.agreed = policy.own_flags() if trainer.alone else step.flags

        metrics = meter.of_step(position, step)
        hooks.between_steps(metrics)
        is_last = paused and (policy.finished() or policy.diverged())
        if policy.logs_at(position.step) or is_last:
            hooks.log(metrics)
            meter.logged(position)
        if not paused:
            continue

        policy.agreed = trainer.agree(policy.own_flags())
        if policy.save_due():
            hooks.before_save()
            position.health.saving(position.step)
            trainer.save(position, policy.keep())
            policy.saved()
        if policy.evaluation_due():
            _evaluate(trainer, policy, meter, hooks)
        if ending := policy.ending():
            return ending


def _run_ahead(trainer: "Trainer", policy: Policy) -> Iterator[tuple[Step, bool]]:
    """Yields each step's result, and whether the devices have paused after that step.

    The next step starts before the host reads the last one's result, so that devices never wait.
    The state can be saved or evaluated only in a pause.
    """
    running = deque[Callable[[], Step]]()
    for step in itertools.count(policy.position.step + 1):
        running.append(trainer.start_step(policy.own_flags(), with_norms=policy.logs_at(step)))
        while len(running) > (0 if policy.pauses_at(step) else trainer.steps_in_flight):
            result = running.popleft()()
            yield result, not running


def _evaluate(trainer: "Trainer", policy: Policy, meter: Meter, hooks: Hooks) -> None:
    def poll() -> None:
        # Several processes could not agree on where to break off.
        if trainer.alone and (policy.signals.preempted or policy.signals.interrupted):
            raise _Signalled

    position = policy.position
    with contextlib.suppress(_Signalled):
        main, mixed = trainer.evaluate(poll)
        policy.evaluated(main.both)
        if max(main) > 2 * policy.vocabulary and not position.health.spike_steps:
            log.warning(_WORSE_THAN_GUESSING)
        hooks.log(meter.of_evaluation(position.step, main, mixed))
        meter.restart(position.step)
    policy.agreed = trainer.agree(policy.own_flags())
