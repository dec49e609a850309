"""A job is the processes that train a run together. Here one of them joins it."""

import contextlib
import hashlib
import logging
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import jax

from bilm_jax.config.keys import compiled_settings, flatten, override
from bilm_jax.config.schema import Config
from bilm_jax.corpus.course import Origin
from bilm_jax.corpus.mixture import Mixture
from bilm_jax.corpus.store import Corpus
from bilm_jax.errors import BilmError
from bilm_jax.formats.stored_model import Ancestor, StoredModel
from bilm_jax.parallel.mesh import make_mesh
from bilm_jax.parallel.table import TableLayout
from bilm_jax.runs.lease import Lease, read_status
from bilm_jax.runs.opening import open_model
from bilm_jax.runs.run import Run, RunRecord
from bilm_jax.runtime import devices, processes
from bilm_jax.runtime.watchdog import Watchdog
from bilm_jax.training.settings import check_devices, settle
from bilm_jax.training.step.state import StateLayout
from bilm_jax.version import __version__

log = logging.getLogger(__name__)


@dataclass
class Job:
    run: Run
    record: RunRecord
    """Its config is settled."""
    data: Mixture
    layout: StateLayout
    watchdog: Watchdog
    start: StoredModel | None
    """The `--init-from` model, which is needed only until the run has a state of its own."""


@contextlib.contextmanager
def join_job(
    run: Run, record: RunRecord, corpora: Sequence[Corpus], may_exit: bool
) -> Iterator[Job]:
    """Unless `may_exit`, the watchdog ends a process only if it holds up others."""
    cluster, logger = record.config.cluster, logging.getLogger("bilm_jax")
    processes.join(cluster.timeout_s)
    devices.require_accelerator()
    watchdog = Watchdog(cluster.timeout_s, has_peers=jax.process_count() > 1)
    with contextlib.ExitStack() as stack:
        if may_exit or jax.process_count() > 1:
            stack.enter_context(watchdog.running())
        with watchdog.expect("meeting the other processes"):
            leader = processes.gather(socket.gethostname())[0]
            if not processes.is_leader():
                if leader != socket.gethostname():
                    log.info(f"This is process {jax.process_index()}. The log is on {leader}.")
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.ERROR)
            _check_agreement(record)
            check_devices(record.config, jax.device_count())
            job = processes.together(lambda: _make_job(run, record, corpora, watchdog))
        stack.callback(job.data.close)
        yield job


@contextlib.contextmanager
def leased(run: Run, lease_s: float) -> Iterator[Lease | None]:
    """Process 0 takes the run's lease, and the others check that they can see that it has."""
    lease = processes.together(lambda: Lease(run, lease_s) if processes.is_leader() else None)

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
        job = processes.gather(lease.job if lease else "")[0]
        processes.together(lambda: look_for(job))
        yield lease
    finally:
        if lease:
            lease.release()


def _make_job(run: Run, record: RunRecord, corpora: Sequence[Corpus], watchdog: Watchdog) -> Job:
    start = open_model(record.init_from) if record.init_from and not run.steps() else None
    if start and start.tokenizer.pieces != corpora[0].tokenizer.pieces:
        raise BilmError(
            f"{record.init_from} and the corpus do not share their SentencePiece model. Prepare "
            "the corpus with the model's tokenizer (--sentencepiece-model takes its "
            "tokenizer.model)."
        )
    if start:
        record = _after(start, record)
    record = replace(record, config=settle(record.config, record.course.total_steps, start))
    table = TableLayout(make_mesh(jax.devices()), len(corpora[0].vocabulary))
    layout = StateLayout(compiled_settings(record.config), table)
    return Job(run, record, Mixture(corpora, record.course, record.config), layout, watchdog, start)


def _after(model: StoredModel, record: RunRecord) -> RunRecord:
    """Records the `--init-from` model. A corpus that it has read is read on from where it ended."""
    history = model.history
    places = history.get("epochs_read", {})
    if (
        not places and {"corpus", "config", "step"} <= history.keys()
    ):  # a model from a run of format 1
        config = override(Config(), flatten(history["config"]), model.name)
        places = RunRecord(config, "", history["corpus"]).course.places(history["step"])
    for share in record.course.shares:
        if share.weight and share.fingerprint in places:
            log.info(
                f"The model has read {places[share.fingerprint]:.2f} epochs of {share.name}. "
                "This run reads on from there."
            )
    name = PurePosixPath(record.init_from or "").name
    parent = Ancestor(name=name, step=history.get("step"), taken="weights")
    return replace(
        record, lineage=[*history.get("lineage", ()), parent], origin=Origin(places=places)
    )


def _check_agreement(record: RunRecord) -> None:
    own = {
        "config": hashlib.sha256(record.config.model_dump_json().encode()).hexdigest(),
        "corpus": [[share.fingerprint, share.weight] for share in record.course.shares],
        "parent's step": record.parent and record.parent.step,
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
