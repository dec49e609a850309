"""The device side of training: setting up or resuming the state, and advancing it."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, fields
from functools import cache, partial

import jax
import numpy as np
from jax.sharding import Mesh

from bilm_jax.errors import UnavailableError
from bilm_jax.formats.stored_model import count_parameters
from bilm_jax.inference.reader import WindowReader
from bilm_jax.inference.scoring import Scorer, perplexities
from bilm_jax.ops.compute import compute_for
from bilm_jax.parallel.full_softmax import FullSoftmax
from bilm_jax.parallel.mesh import from_local
from bilm_jax.runs import run as runs
from bilm_jax.runtime import devices
from bilm_jax.runtime.processes import gather
from bilm_jax.runtime.signals import Signals
from bilm_jax.training.batches import Batches
from bilm_jax.training.callbacks.reporter import Reporter
from bilm_jax.training.first_state import first_state
from bilm_jax.training.job import Job, leased
from bilm_jax.training.loop import Listener, Step, run_loop
from bilm_jax.training.policy import Flags, Policy, Position, TrainResult
from bilm_jax.training.saving import Saver
from bilm_jax.training.step import StepResult, make_step

log = logging.getLogger(__name__)


def run_job(
    job: Job, signals: Signals, callbacks: Sequence[Callable[[runs.Record], object]]
) -> TrainResult:
    config, epoch = job.record.config, job.rows.steps_per_epoch
    with contextlib.ExitStack() as stack:
        with job.watchdog.expect("starting up"):
            lease = stack.enter_context(leased(job.run, config.cluster.timeout_s))
            stack.enter_context(_blaming_storage())
            if lease:
                job.run.write(job.record, job.corpus.tokenizer, job.corpus.vocabulary)
            trainer = stack.enter_context(contextlib.closing(Trainer(job)))
            listener, measured = Listener(), {}
            if lease:
                flops, step = trainer.batches.shape.flops, trainer.began_at.step
                listener = Reporter(job, lease, step, flops, trainer.compute, callbacks)
                stack.callback(listener.close)
                measured = runs.perplexities(listener.files.records)
            measured = dict(gather(list(measured.items()))[0])
        policy = Policy(config, epoch, len(job.corpus.heldout) > 0, signals, trainer.began_at)
        policy.perplexities = measured
        result = run_loop(trainer, policy, listener)
        if lease:
            lease.update(state=result.state)
    return result


class Trainer:
    """All processes call its methods together."""

    def __init__(self, job: Job) -> None:
        self._job, self._watchdog, config = job, job.watchdog, job.record.config
        self.compute = compute_for(
            jax.local_devices()[0], config.train.precision, config.cluster.lstm
        )
        self.alone, self.vocabulary = jax.process_count() == 1, len(job.corpus.vocabulary)
        # A lone CPU process is its own device, so it gains nothing from running ahead.
        self.steps_in_flight = int(self.compute.accelerator or not self.alone)
        self._describe()
        self._saver = Saver(job.run, job.layout, job.watchdog, config.checkpoint.keep)
        if restored := self._saver.restore():
            self._state, metadata = restored
            self.began_at = Position(*(metadata[field.name] for field in fields(Position)))
            log.info(f"Resuming from step {self.began_at.step}")
        else:
            self._state, self.began_at = first_state(job.layout, job.corpus, job.start), Position()
        job.start = None
        self.batches = Batches(job.corpus, job.rows, job.layout.config, job.layout.table.mesh)
        self._upcoming = self.batches.starting_at(self.began_at.step)
        self._placed = cache(partial(_place, job.layout.table.mesh))

    def agree(self, flags: Flags) -> Flags:
        return Flags(*map(any, zip(*gather(flags), strict=True)))

    def compile(self) -> None:
        log.info("Compiling the step")
        layout, batch = self._job.layout, self.batches.at(self.began_at.step)
        inputs = batch, self.batches.spellings, self._placed(Flags())
        options = devices.compile_options(
            jax.devices(), self._job.record.config.cluster.deterministic
        )
        with self._watchdog.expect("compiling the step"):
            step = make_step(self.batches.shape, layout, self.compute)
            # Lowering from the layout gives a fresh state and a restored one the same cache key.
            self._step = step.lower(layout.abstract, *inputs).compile(options)
            gather(None)  # hosts compile at different speeds, and start together

    def start_step(self, flags: Flags) -> Callable[[], Step]:
        """Dispatches the next step, and returns a function that waits for its result."""
        with self._watchdog.expect("reading a batch"):
            batch = next(self._upcoming)
        with self._watchdog.expect("starting a step"):
            inputs = batch, self.batches.spellings, self._placed(flags)
            self._state, result = self._step(self._state, *inputs)
        return partial(self._finish_step, result)

    def save(self, position: Position, perplexities: dict[int, float]) -> None:
        self._saver.save(self._state, position.step, asdict(position), perplexities)

    def finish_saving(self, perplexities: dict[int, float]) -> None:
        self._saver.wait()
        self._saver.prune(perplexities)

    def evaluate(self, poll: Callable[[], None]) -> tuple[float, float, float]:
        """Returns held-out perplexities as `bilm eval` would. It calls `poll` between chunks."""
        corpus, limit = self._job.corpus, self._job.record.config.eval.max_targets
        text = corpus.heldout.head(limit) if limit else corpus.heldout
        layout, state = self._job.layout, self._state
        with self._watchdog.expect("evaluating") as watch:
            scorer = Scorer(
                WindowReader(layout.dense.replica(state.model), self.compute, corpus.tokenizer),
                FullSoftmax(state.softmax, layout.table, self.compute),
            )

            def progress(targets: int) -> None:
                watch.reset()
                poll()

            shard = jax.process_index(), jax.process_count()
            totals = scorer.total_losses(
                text, corpus.target_ids, "carried", shard=shard, progress=progress
            )
        return perplexities(totals, text.targets)

    def close(self) -> None:
        self._upcoming.close()
        if self.alone:  # after an error, a save that needs other processes may never end
            self._saver.join()

    def _finish_step(self, result: StepResult) -> Step:
        with self._watchdog.expect("waiting for a step, which needs every process"):
            losses, norm, flags = jax.device_get(result)
        self._saver.check()
        return Step(float(losses.mean()), float(norm), Flags(*map(bool, flags)))

    def _describe(self) -> None:
        config, table, device = (
            self._job.record.config,
            self._job.layout.table,
            jax.local_devices()[0],
        )
        log.info(
            f"Mesh: {table.devices} x {device.device_kind} in {jax.process_count()} process(es), "
            f"{self.compute.dtype}; each device has {config.train.global_batch // table.devices} "
            f"rows and {table.shard_size:,} softmax words"
        )
        dense = count_parameters(config.model)
        log.info(f"Model: {dense:,} parameters, and a softmax over {table.words:,} words")
        if idle := devices.idle_devices(device.platform):
            log.warning(idle)


def _place(mesh: Mesh, flags: Flags) -> jax.Array:
    return from_local(mesh, np.array([flags] * len(mesh.local_devices), np.int32))


@contextlib.contextmanager
def _blaming_storage() -> Iterator[None]:
    """Once the paths have worked, a file that goes missing is no mistake in the command, and a
    restart may get past it."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UnavailableError(f"A file went missing under the running job: {error}") from error
