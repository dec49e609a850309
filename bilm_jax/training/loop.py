"""The training loop: batch, step, log, save, evaluate.

Every process runs it and takes the same turns. Whatever only one of them can know (a signal, the
time) goes into the next step as a request, and comes out of it known to all.
"""

import contextlib
import logging
import math
import time
from collections import deque
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from bilm_jax.cluster.mesh import from_local
from bilm_jax.cluster.processes import gather
from bilm_jax.cluster.watchdog import Watchdog
from bilm_jax.corpus.store import Corpus
from bilm_jax.errors import Exit
from bilm_jax.model.compute import Compute
from bilm_jax.training.batches import Batches
from bilm_jax.training.heldout import heldout_perplexities
from bilm_jax.training.reporter import Reporter
from bilm_jax.training.saving import Saver
from bilm_jax.training.signals import Signals
from bilm_jax.training.state import StateLayout, TrainState
from bilm_jax.training.step import StepResult, make_step

_LOST_FROM_ZERO = (
    "Held-out perplexity is worse than guessing. If the loss looks normal, the model goes astray "
    "from a zero state, which training shows it only once: see train.state_resets in the docs."
)

log = logging.getLogger(__name__)


class Requests(NamedTuple):
    preempted: bool = False
    interrupted: bool = False
    out_of_time: bool = False
    save: bool = False


class Outcome(NamedTuple):
    exit: Exit
    message: str


@dataclass
class Position:
    """How far a run has come. A checkpoint stores it beside the arrays."""

    step: int = 0
    elapsed_s: float = 0.0
    skipped_steps: int = 0


class _Stopped(Exception):
    pass


@dataclass
class Loop:
    layout: StateLayout
    compute: Compute
    corpus: Corpus
    batches: Batches
    saver: Saver
    watchdog: Watchdog
    signals: Signals
    reporter: Reporter | None
    total_steps: int
    state: TrainState
    at: Position
    perplexities: dict[int, float]
    _agreed: Requests = field(default_factory=Requests)
    _skipped_in_a_row: int = 0

    def __post_init__(self) -> None:
        self.config = self.layout.config
        self._saved_step, self._saved_at = self.at.step, time.monotonic()
        self._began = time.monotonic() - self.at.elapsed_s

    def run(self) -> Outcome:
        self._agreed = Requests(*np.max(gather(self._requests()), axis=0))
        self._evaluate_if_due()  # the last job may have stopped between saving and evaluating
        if finished := self._finished():
            return Outcome(Exit.DONE, f"Nothing to do: the run is finished, {finished}.")
        if not self._outcome():
            self._train()
        self.saver.wait()
        self.saver.prune(self.perplexities)
        outcome = self._outcome()
        assert outcome is not None
        return outcome

    def _train(self) -> None:
        step, place = self.at.step, cache(partial(_place, self.layout.table.mesh))
        train_step = self._compile(place(Requests()))
        running: deque[StepResult] = deque()
        # One step stays in flight while the one before is read, so that devices never wait for
        # the host. A lone CPU process is its own device, and gains nothing from that.
        in_flight = int(self.compute.accelerator or jax.process_count() > 1)
        with contextlib.closing(self.batches.starting_at(step)) as batches:
            while running or not self._outcome():
                with self.watchdog.expect("reading a batch"):
                    batch = next(batches)
                with self.watchdog.expect("starting a step"):
                    self.state, result = train_step(self.state, batch, place(self._requests()))
                step += 1
                running.append(result)
                while len(running) > (0 if self._pauses_at(step) else in_flight):
                    self._observe(running.popleft())
                if not running and self._pauses_at(step):
                    self._pause()

    def _compile(self, requests: jax.Array) -> Any:
        log.info("Compiling the step")
        with self.watchdog.expect("compiling the step"):
            step = make_step(self.batches.shape, self.layout.table, self.compute)
            # From the layout, so that a fresh state and a restored one share a cached program.
            batch = self.batches.at(self.at.step)
            compiled = step.lower(self.layout.abstract, batch, requests).compile()
            gather(None)  # hosts compile at different speeds, and start together
        self._began = time.monotonic() - self.at.elapsed_s
        if self.reporter:
            self.reporter.profile.after(self.at.step)
            self.reporter.restart_clock(self.at.step)
        return compiled

    def _observe(self, result: StepResult) -> None:
        with self.watchdog.expect("waiting for a step, which needs every process"):
            losses, norm, requests = jax.device_get(result)
        self.at.step += 1
        self.at.elapsed_s = time.monotonic() - self._began
        alone = jax.process_count() == 1
        self._agreed = self._requests() if alone else Requests(*requests.astype(bool))
        loss = float(losses.mean())
        if math.isfinite(loss) and math.isfinite(norm):
            self._skipped_in_a_row = 0
        else:
            self._skipped_in_a_row += 1
            self.at.skipped_steps += 1
            log.warning(f"step {self.at.step}: the loss or gradient is not finite; update skipped.")
        self.saver.check()
        if self.reporter:
            facts = {"loss": loss, "grad_norm": float(norm), "elapsed_s": self.at.elapsed_s}
            self.reporter.step(self.at.step, facts | {"skipped_steps": self.at.skipped_steps})

    def _pauses_at(self, step: int) -> bool:
        intervals = self.config.checkpoint.every_steps, self._evaluates_every()
        scheduled = step >= self.total_steps or any(n and step % n == 0 for n in intervals)
        return scheduled or any(self._agreed) or self._diverged()

    def _pause(self) -> None:
        """Nothing is in flight, and the state is that of `self.at.step`."""
        if self.reporter and (self._finished() or self._diverged()):
            self.reporter.log_latest()
        # Weights that give no finite loss must not push good checkpoints out.
        if not self._skipped_in_a_row:
            self._save()
            self._evaluate_if_due()

    def _save(self) -> None:
        if self.reporter:
            self.reporter.metrics.flush()
        self.saver.save(self.state, self.at.step, vars(self.at), self.perplexities)
        self._saved_step, self._saved_at = self.at.step, time.monotonic()
        self._agreed = self._agreed._replace(save=False)

    def _evaluate_if_due(self) -> None:
        step, every = self.at.step, self._evaluates_every()
        due = step and every and (step % every == 0 or self._finished())
        if not due or step in self.perplexities or self._stop_requested():
            return
        with contextlib.suppress(_Stopped), self.watchdog.expect("evaluating") as watch:

            def progress(targets: int) -> None:
                watch.reset()
                if jax.process_count() == 1:
                    self._agreed = self._agreed._replace(**vars(self.signals))
                    if self._stop_requested():
                        raise _Stopped

            limit, table = self.config.eval.max_targets, self.layout.table
            figures = heldout_perplexities(
                self.state, self.corpus, table, self.compute, limit, progress
            )
            self.perplexities[step] = figures[0] if math.isfinite(figures[0]) else math.inf
            if max(figures) > 2 * table.words:
                log.warning(_LOST_FROM_ZERO)
            if self.reporter:
                self.reporter.evaluation(step, *figures)
                self.reporter.restart_clock(step)

    def _evaluates_every(self) -> int:
        return self.config.eval.every_steps if len(self.corpus.heldout) else 0

    def _requests(self) -> Requests:
        limit, interval = self.config.train.max_minutes, self.config.checkpoint.every_minutes
        return Requests(
            **vars(self.signals),
            out_of_time=limit is not None and self.at.elapsed_s >= 60 * limit,
            save=interval is not None and time.monotonic() - self._saved_at >= 60 * interval,
        )

    def _stop_requested(self) -> bool:
        return self._agreed.preempted or self._agreed.interrupted

    def _finished(self) -> str | None:
        step, target = self.at.step, self.config.train.target_perplexity
        if step >= self.total_steps:
            return f"at step {step}"
        if target and self.perplexities.get(step, math.inf) <= target:
            return f"at step {step}, having reached the target perplexity of {target:g}"
        if self._agreed.out_of_time:
            return f"at step {step}, having reached its time limit"
        return None

    def _diverged(self) -> bool:
        at_the_end = self._skipped_in_a_row > 0 and self._finished() is not None
        return at_the_end or self._skipped_in_a_row >= self.config.train.max_skipped_steps

    def _outcome(self) -> Outcome | None:
        saved = f"step {self._saved_step} is saved" if self._saved_step else "nothing is saved"
        if self._diverged():
            return Outcome(
                Exit.DIVERGED,
                f"The run diverged: the last {self._skipped_in_a_row} steps were not finite; "
                f"{saved}. Try a new run with a lower optimizer.learning_rate.",
            )
        if self._stop_requested():
            code = Exit.INTERRUPTED if self._agreed.interrupted else Exit.PREEMPTED
            return Outcome(code, f"Stopped by a signal; {saved}. The same command resumes.")
        if finished := self._finished():
            return Outcome(Exit.DONE, f"Finished {finished}.")
        return None


def _place(mesh: Mesh, requests: Requests) -> jax.Array:
    return from_local(mesh, np.array([requests] * len(mesh.local_devices), np.int32))
