"""The training loop: step, report, save, evaluate. `policy.py` decides when; `trainer.py` acts."""

import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from bilm_jax.training.policy import Flags, Policy, Position, TrainResult

if TYPE_CHECKING:
    from bilm_jax.training.trainer import Trainer

_LOST_FROM_ZERO = (
    "Held-out perplexity is worse than guessing. If the loss looks normal and the run is from an "
    "older release, it goes astray from the zero state at which its evaluation starts. A branch of "
    "it starts from a state that training reached."
)

log = logging.getLogger(__name__)


class Step(NamedTuple):
    loss: float
    grad_norm: float
    learning_rate: float
    flags: Flags


class Perplexities(NamedTuple):
    both: float
    forward: float
    backward: float


class Listener:
    """What the loop reports to. Only process 0 has one that does anything."""

    def started(self, step: int) -> None: ...
    def stepped(self, at: Position, result: Step) -> None: ...
    def ending(self) -> None: ...
    def saving(self) -> None: ...
    def evaluated(self, step: int, main: Perplexities, mixed: dict[str, Perplexities]) -> None: ...


class _Signalled(Exception):
    pass


def run_loop(trainer: "Trainer", policy: Policy, listener: Listener) -> TrainResult:
    policy.agreed = trainer.agree(policy.own_flags())
    _evaluate_if_due(trainer, policy, listener)  # the last job may have stopped just before it
    if finished := policy.finished():
        result = policy.result("finished", f"Nothing to do: the run is finished, {finished}.")
    else:
        result = policy.ending() or _train(trainer, policy, listener)
    trainer.finish_saving(None if finished else policy.keep(ended=True))
    log.log(logging.ERROR if result.state == "diverged" else logging.INFO, result.message)
    return result


def _train(trainer: "Trainer", policy: Policy, listener: Listener) -> TrainResult:
    """The next step starts before the host reads the last one, so that devices never wait."""
    trainer.compile()
    policy.start_clock()
    listener.started(step := policy.at.step)
    running = deque[Callable[[], Step]]()
    while running or not (ending := policy.ending()):
        running.append(trainer.start_step(policy.own_flags()))
        step += 1
        while len(running) > (0 if policy.pauses_at(step) else trainer.steps_in_flight):
            _observe(running.popleft()(), trainer, policy, listener)
        if running or not policy.pauses_at(step):
            continue
        if policy.finished() or policy.diverged():
            listener.ending()
        if not policy.skipped_in_a_row and not policy.diverged():
            listener.saving()
            policy.at.health.saving(step)
            trainer.save(policy.at, policy.keep())
            policy.saved()
            _evaluate_if_due(trainer, policy, listener)
    return ending


def _observe(result: Step, trainer: "Trainer", policy: Policy, listener: Listener) -> None:
    policy.stepped(
        result.loss, finite=math.isfinite(result.loss) and math.isfinite(result.grad_norm)
    )
    policy.agreed = policy.own_flags() if trainer.alone else result.flags
    if policy.skipped_in_a_row:
        log.warning(f"step {policy.at.step}: the loss or gradient is not finite; update skipped.")
    listener.stepped(policy.at, result)


def _evaluate_if_due(trainer: "Trainer", policy: Policy, listener: Listener) -> None:
    def poll() -> None:
        if trainer.alone:  # several processes could not agree on where to break off
            policy.agreed = policy.agreed._replace(**vars(policy.signals))
            if policy.signalled():
                raise _Signalled

    if policy.evaluation_due():
        with contextlib.suppress(_Signalled):
            main, mixed = trainer.evaluate(poll)
            policy.perplexities[policy.at.step] = (
                main.both if math.isfinite(main.both) else math.inf
            )
            if max(main) > 2 * policy.facts.vocabulary and not policy.at.health.spike_steps:
                log.warning(_LOST_FROM_ZERO)
            listener.evaluated(policy.at.step, main, mixed)
