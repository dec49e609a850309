"""One process's part in a run: join the others, claim the folder, resume, and loop."""

import contextlib
import hashlib
import logging
import socket
import time
from collections.abc import Iterator
from dataclasses import fields

import jax

from bilm_jax import __version__
from bilm_jax.cluster import processes, runtime
from bilm_jax.cluster.mesh import compute_for, make_mesh
from bilm_jax.cluster.table import TableLayout
from bilm_jax.cluster.watchdog import Watchdog
from bilm_jax.errors import BilmError, Exit, UnavailableError
from bilm_jax.model.compute import Compute
from bilm_jax.storage.models import open_model
from bilm_jax.storage.ownership import Ownership, read_status
from bilm_jax.storage.run import Run, perplexities
from bilm_jax.storage.stored_model import StoredModel
from bilm_jax.training.batches import Batches
from bilm_jax.training.first_state import first_state
from bilm_jax.training.loop import Loop, Outcome, Position
from bilm_jax.training.reporter import Reporter
from bilm_jax.training.request import Request, check_devices, with_model
from bilm_jax.training.saving import Saver
from bilm_jax.training.signals import Signals
from bilm_jax.training.state import StateLayout

_STATES = {
    Exit.DONE: "finished",
    Exit.DIVERGED: "diverged",
    Exit.PREEMPTED: "preempted",
    Exit.INTERRUPTED: "interrupted",
}

log = logging.getLogger(__name__)


def run_job(request: Request, signals: Signals) -> Outcome:
    watchdog = join_job(request)
    with contextlib.ExitStack() as stack:
        with watchdog.expect("starting up"):
            request, start = open_start(request)
            ownership = stack.enter_context(_owning(request.run, watchdog.timeout_s))
            stack.enter_context(_blaming_storage())
            loop = _prepare_loop(request, start, ownership, watchdog, signals)
            del start
        if loop.reporter:
            stack.callback(loop.reporter.close)
        outcome = loop.run()
        if ownership:
            ownership.update(state=_STATES[outcome.exit])
    return outcome


def join_job(request: Request) -> Watchdog:
    """Joins the job's other processes, and checks that together they can hold the run."""
    cluster = request.record.config.cluster
    if cluster.deterministic:
        runtime.use_deterministic_kernels()
    processes.join(cluster.timeout_s)
    runtime.require_accelerator()
    watchdog = Watchdog(cluster.timeout_s, has_peers=jax.process_count() > 1)
    with watchdog.expect("meeting the other processes"):
        leader = processes.gather(socket.gethostname())[0]
        if not processes.is_leader():
            if leader != socket.gethostname():
                log.info(f"This is process {jax.process_index()}. The log is on {leader}.")
            logging.getLogger("bilm_jax").setLevel(logging.ERROR)
        _check_agreement(request)
    check_devices(request.record.config, jax.device_count())
    return watchdog


def make_layout(request: Request) -> StateLayout:
    table = TableLayout(make_mesh(jax.devices()), len(request.corpus.vocabulary))
    return StateLayout(request.record.config, table)


def open_start(request: Request) -> tuple[Request, StoredModel | None]:
    """The `--init-from` model, which is needed only until the run has a checkpoint."""
    return processes.together(lambda: _open_start(request))


def _open_start(request: Request) -> tuple[Request, StoredModel | None]:
    if (name := request.record.init_from) is None or request.run.steps():
        return request, None
    model = open_model(name)
    if model.tokenizer.pieces != request.corpus.tokenizer.pieces:
        raise BilmError(
            f"{name} and the corpus do not share their SentencePiece model. Prepare the corpus "
            "with the model's tokenizer (--sentencepiece-model takes its tokenizer.model)."
        )
    return with_model(request, name, model.config, model.read_softmax is not None), model


def _prepare_loop(
    request: Request,
    start: StoredModel | None,
    ownership: Ownership | None,
    watchdog: Watchdog,
    signals: Signals,
) -> Loop:
    run, corpus, config = request.run, request.corpus, request.record.config
    layout = make_layout(request)
    mesh = layout.table.mesh
    compute = compute_for(jax.local_devices()[0], config.train.precision)
    _describe(layout, compute)
    if ownership:
        run.write(request.record, corpus.tokenizer, corpus.vocabulary)

    saver = Saver(run, layout, watchdog)
    if restored := saver.restore():
        state, facts = restored
        at = Position(**{field.name: facts[field.name] for field in fields(Position)})
        log.info(f"Resuming from step {at.step}")
    else:
        state, at = first_state(layout, corpus, start), Position()
    batches, epoch = Batches(corpus, request.rows, config, mesh), request.rows.steps_per_epoch
    flops = batches.shape.flops
    reporter = (
        Reporter(run, ownership, config, at.step, epoch, flops, compute) if ownership else None
    )
    measured = perplexities(reporter.metrics.records) if reporter else {}
    return Loop(
        layout=layout,
        compute=compute,
        corpus=corpus,
        batches=batches,
        saver=saver,
        watchdog=watchdog,
        signals=signals,
        reporter=reporter,
        total_steps=config.train.total_steps(epoch),
        state=state,
        at=at,
        perplexities=dict(processes.gather(list(measured.items()))[0]),
    )


def _check_agreement(request: Request) -> None:
    own = {
        "config": hashlib.sha256(request.record.config.model_dump_json().encode()).hexdigest(),
        "corpus": request.corpus.fingerprint,
        "versions of bilm-jax and JAX": [__version__, jax.__version__],
        "number of devices": jax.local_device_count(),
    }
    first, *others = processes.gather(own)
    for index, other in enumerate(others, 1):
        if differing := [what for what in own if other[what] != first[what]]:
            raise BilmError(
                f"Process {index} and process 0 disagree on the {' and the '.join(differing)}. "
                "Give every host the same command, files and installation."
            )


@contextlib.contextmanager
def _owning(run: Run, lease_s: float) -> Iterator[Ownership | None]:
    """The leader claims the folder, and the others check that they see its claim."""
    owner = processes.together(lambda: Ownership(run, lease_s) if processes.is_leader() else None)

    def look_for(job: str) -> None:
        deadline = time.monotonic() + lease_s  # a network file system may show it late
        while read_status(run).get("job") != job:
            if time.monotonic() > deadline:
                raise BilmError(
                    f"{run.path} is not the folder that process 0 writes to. All hosts must "
                    "share --out: use a network file system or gs://."
                )
            time.sleep(0.5)

    try:
        job = processes.gather(owner and owner.job)[0]
        processes.together(lambda: look_for(job))
        yield owner
    finally:
        if owner:
            owner.release()


@contextlib.contextmanager
def _blaming_storage() -> Iterator[None]:
    """Once the paths have worked, a file that goes missing is no mistake in the command, and a
    restart may get past it."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UnavailableError(f"A file went missing under the running job: {error}") from error


def _describe(layout: StateLayout, compute: Compute) -> None:
    config, table, device = layout.config, layout.table, jax.local_devices()[0]
    rows = config.train.global_batch // table.devices
    dense = sum(x.size for x in jax.tree.leaves(layout.abstract.model))
    log.info(
        f"Mesh: {table.devices} x {device.device_kind} in {jax.process_count()} process(es), "
        f"{compute.dtype}; each device has {rows} rows and {table.rows:,} softmax words"
    )
    log.info(f"Model: {dense:,} parameters, and a softmax over {table.words:,} words")
    if idle := runtime.idle_devices(device.platform):
        log.warning(idle)
