"""The device side of training: setting up or resuming the state, and advancing it."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, partial

import jax
import numpy as np
from jax.sharding import Mesh

from bilm_jax.errors import UnavailableError
from bilm_jax.formats.stored_model import count_parameters
from bilm_jax.inference.reader import WindowReader
from bilm_jax.inference.scoring import Scorer, perplexities
from bilm_jax.ops.compute import training_compute
from bilm_jax.parallel.full_softmax import FullSoftmax
from bilm_jax.parallel.mesh import from_local, replicate
from bilm_jax.runs import run as runs
from bilm_jax.runtime import devices
from bilm_jax.runtime.processes import gather
from bilm_jax.runtime.signals import Signals
from bilm_jax.training.announcements import announce
from bilm_jax.training.branching import recovery_command
from bilm_jax.training.callbacks.reporter import Reporter
from bilm_jax.training.first_state import branch_state, first_state
from bilm_jax.training.health import Health
from bilm_jax.training.job import Job, leased
from bilm_jax.training.loop import Listener, Perplexities, Step, run_loop
from bilm_jax.training.policy import Facts, Flags, Keep, Policy, Position, TrainResult
from bilm_jax.training.saving import Saver
from bilm_jax.training.step.batches import Batches
from bilm_jax.training.step.state import TrainState
from bilm_jax.training.step.step import StepResult, make_step
from bilm_jax.training.step.update import Hyperparameters

log = logging.getLogger(__name__)


def run_job(
    job: Job, signals: Signals, callbacks: Sequence[Callable[[runs.Record], object]]
) -> TrainResult:
    record, main = job.record, job.data.main
    with contextlib.ExitStack() as stack:
        with job.watchdog.expect("starting up"):
            lease = stack.enter_context(leased(job.run, record.config.cluster.timeout_s))
            stack.enter_context(_blaming_storage())
            if lease:
                announce(job.run, record, main.location)
                job.run.write(record, main.tokenizer, main.vocabulary)
            facts = Facts(
                total_steps=record.course.total_steps,
                vocabulary=len(main.vocabulary),
                has_heldout=len(main.heldout) > 0,
                recovery=partial(recovery_command, job.run, record, main.location),
                baseline_step=record.parent.step if record.parent else _baseline(job),
            )
            trainer = stack.enter_context(contextlib.closing(Trainer(job)))
            listener, measured = Listener(), {}
            if lease:
                flops, step = trainer.batches.shape.flops, trainer.began_at.step
                listener = Reporter(job, lease, step, flops, trainer.compute, callbacks)
                stack.callback(listener.close)
                measured = runs.perplexities(listener.files.records)
            measured = dict(gather(list(measured.items()))[0])
        policy = Policy(record.config, facts, signals, trainer.began_at)
        policy.perplexities = measured
        result = run_loop(trainer, policy, listener)
        if lease:
            lease.update(state=result.state, good_step=policy.at.health.good_step)
    return result


def _baseline(job: Job) -> int | None:
    return 0 if job.start and job.start.read_softmax else None


class Trainer:
    """All processes call its methods together."""

    def __init__(self, job: Job) -> None:
        self._job, self._watchdog, config = job, job.watchdog, job.record.config
        self.compute = training_compute(jax.local_devices()[0], config)
        self._hyper = jax.tree.map(
            partial(replicate, job.layout.table.mesh), Hyperparameters.of(config)
        )
        self.alone = jax.process_count() == 1
        # A lone CPU process is its own device, so it gains nothing from running ahead.
        self.steps_in_flight = int(self.compute.accelerator or not self.alone)
        self._describe()
        self._saver = Saver(job.run, job.layout, job.watchdog)
        self._state, self.began_at = self._begin()
        job.start = None
        self.batches = Batches(job.data, config, job.layout.table.mesh)
        self._upcoming = self.batches.starting_at(self.began_at.step)
        self._placed = cache(partial(_place, job.layout.table.mesh))

    def agree(self, flags: Flags) -> Flags:
        return Flags(*map(any, zip(*gather(flags), strict=True)))

    def compile(self) -> None:
        log.info("Compiling the step")
        layout, batch = self._job.layout, self.batches.at(self.began_at.step)
        inputs = batch, self.batches.spellings, self._hyper, self._placed(Flags())
        options = devices.compile_options(jax.devices(), self._job.record.config.cluster)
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
            inputs = batch, self.batches.spellings, self._hyper, self._placed(flags)
            self._state, result = self._step(self._state, *inputs)
        return partial(self._finish_step, result)

    def save(self, position: Position, keep: Keep) -> None:
        self._saver.save(self._state, position.step, asdict(position), keep)

    def finish_saving(self, keep: Keep | None) -> None:
        self._saver.wait()
        if keep:
            self._saver.prune(keep)

    def evaluate(self, poll: Callable[[], None]) -> tuple[Perplexities, dict[str, Perplexities]]:
        """Returns held-out perplexities as `bilm eval` would: the main corpus's, and by name those
        of the corpora that are mixed in. It calls `poll` between chunks."""
        data, layout, state = self._job.data, self._job.layout, self._state
        limit, shard = (
            self._job.record.config.eval.max_targets,
            (jax.process_index(), jax.process_count()),
        )
        with self._watchdog.expect("evaluating") as watch:
            model = layout.dense.replica(state.model)
            reached = layout.first_row(state) if self._job.record.trained_start else None
            scorer = Scorer(
                WindowReader(model, self.compute, data.main.tokenizer, reached),
                FullSoftmax(state.softmax, layout.table, self.compute),
            )

            def progress(targets: int) -> None:
                watch.reset()
                poll()

            def measure(index: int) -> Perplexities:
                heldout, ids = data.corpora[index].heldout, partial(data.target_ids, index)
                text = heldout.head(limit) if limit else heldout
                totals = scorer.total_losses(text, ids, "carried", shard=shard, progress=progress)
                return Perplexities(*perplexities(totals, text.targets))

            mixed = [i for i, corpus in enumerate(data.corpora) if i and len(corpus.heldout)]
            return measure(0), {data.course.shares[i].name: measure(i) for i in mixed}

    def close(self) -> None:
        self._upcoming.close()
        if self.alone:  # after an error, a save that needs other processes may never end
            self._saver.join()

    def _begin(self) -> tuple[TrainState, Position]:
        job = self._job
        if restored := self._saver.restore():
            log.info(f"Resuming from step {restored[1]['step']}")
            return restored[0], Position.stored_in(restored[1])
        if not (parent := job.record.parent):
            return first_state(job.record.config, job.layout, job.data, job.start), Position()
        log.info(f"Branching from step {parent.step} of {parent.run}")
        state, metadata = branch_state(job.layout, runs.Run(parent.run), parent.step)
        # With a checkpoint of its own, the branch no longer depends on its parent.
        at = replace(Position.stored_in(metadata), health=Health(good_step=parent.step))
        self._saver.save(state, at.step, asdict(at), keep=set)
        return state, at

    def _finish_step(self, result: StepResult) -> Step:
        with self._watchdog.expect("waiting for a step, which needs every process"):
            losses, norm, rate, flags = jax.device_get(result)
        self._saver.check()
        return Step(float(losses.mean()), float(norm), float(rate), Flags(*map(bool, flags)))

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
