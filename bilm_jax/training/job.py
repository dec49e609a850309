"""A job is the processes that train a run together. Here one of them joins it, and runs it."""

import contextlib
import logging
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax

from bilm_jax.corpus.mixture import Mixture
from bilm_jax.corpus.store import Corpus
from bilm_jax.errors import BilmError, UnavailableError
from bilm_jax.io.manifests import digest
from bilm_jax.runs.lease import Lease, read_status
from bilm_jax.runs.run import Record, Run
from bilm_jax.runtime import devices, processes
from bilm_jax.runtime.signals import Signals
from bilm_jax.runtime.watchdog import Watchdog
from bilm_jax.training.hooks.builtin import add_builtin_hooks
from bilm_jax.training.hooks.interface import Hook, Hooks
from bilm_jax.training.loop import run_loop
from bilm_jax.training.policy import Policy, TrainResult
from bilm_jax.training.start import corpora
from bilm_jax.training.start.arguments import TrainArguments
from bilm_jax.training.start.branch import recovery_command
from bilm_jax.training.start.decide import Start, decide_start
from bilm_jax.training.start.settings import check_devices
from bilm_jax.training.trainer import Trainer
from bilm_jax.version import __version__

log = logging.getLogger(__name__)


@contextlib.contextmanager
def join_job(start: Start, may_exit: bool) -> Iterator[Watchdog]:
    """Unless `may_exit`, the watchdog ends a process only if it holds up others."""
    config = start.record.config
    processes.join(config.cluster.timeout_s)
    devices.require_accelerator()
    has_peers = jax.process_count() > 1
    watchdog = Watchdog(config.cluster.timeout_s, has_peers)
    with contextlib.ExitStack() as stack:
        if may_exit or has_peers:
            stack.enter_context(watchdog.running())
        with watchdog.expect("meeting the other processes"):
            stack.enter_context(_only_the_leader_logs())
            _check_processes_agree(start)
        check_devices(config, jax.device_count())
        yield watchdog


def run_job(
    arguments: TrainArguments,
    open_corpus: Callable[[str], Corpus],
    watchdog: Watchdog,
    signals: Signals,
    user_hooks: Sequence[Hook],
    callbacks: Sequence[Callable[[Record], object]],
) -> TrainResult:
    run = Run(arguments.out)
    with contextlib.ExitStack() as stack:
        with watchdog.expect("starting up"):
            # Until it has the lease, a job may only read the run, and another job may change it.
            lease = stack.enter_context(leased(run, watchdog.timeout_s))
            start = processes.together(partial(decide_start, arguments))
            _check_processes_agree(start)
            _check_same_kind(run, start)
            stack.enter_context(_blaming_storage())

            record = start.record
            opened = corpora.open_all(arguments.data, record, open_corpus)
            data = Mixture(opened, record.data_order, record.config)
            stack.callback(data.close)
            if lease:
                start.notices.log()
                run.write(record, data.main.tokenizer, data.main.vocabulary)

            trainer = Trainer(run, start, data, arguments.optimizer, watchdog)
            stack.callback(trainer.close)
            policy = Policy(
                config=record.config,
                total_steps=record.total_steps,
                vocabulary=len(data.main.vocabulary),
                has_heldout=len(data.main.heldout) > 0,
                baseline_step=start.baseline_step,
                recovery_command=partial(recovery_command, run, record, data.main.location),
                signals=signals,
                position=trainer.first_position,
                perplexities=_perplexities_until(trainer.first_position.step, run),
                pauses_to_log=any(processes.gather(bool(user_hooks))),
            )
            hooks = Hooks(policy, lambda: trainer.model(policy.position.step, policy.perplexities))
            if lease:
                add_builtin_hooks(hooks, stack, run, record, lease, callbacks)
            hooks.on_log += user_hooks
            meter = trainer.meter()

        result = run_loop(trainer, policy, meter, hooks)
        if lease:
            lease.update(state=result.state, good_step=policy.position.health.good_step)
    return result


def _perplexities_until(step: int, run: Run) -> dict[int, float]:
    """An earlier job may have evaluated steps that no checkpoint holds."""
    stored = run.perplexities() if step and processes.is_leader() else {}
    leaders = processes.gather(list(stored.items()))[0]
    return {evaluated: perplexity for evaluated, perplexity in leaders if evaluated <= step}


@contextlib.contextmanager
def _only_the_leader_logs() -> Iterator[None]:
    leader = processes.gather(socket.gethostname())[0]
    logger = logging.getLogger("bilm_jax")
    level = logger.level
    if not processes.is_leader():
        if leader != socket.gethostname():
            log.info(f"This is process {jax.process_index()}. The log is on {leader}.")
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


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


def _check_processes_agree(start: Start) -> None:
    record = start.record
    own = {
        "config": digest([record.config.model_dump(mode="json"), record.custom_optimizer]),
        "corpus": [[x.fingerprint, x.weight] for x in record.data_order.components],
        "parent's step": [ancestor["step"] for ancestor in record.lineage],
        "versions of bilm-jax and JAX": [__version__, jax.__version__],
        "number of devices": jax.local_device_count(),
    }
    first, *others = processes.gather(own)
    for index, other in enumerate(others, 1):
        differing = [what for what in own if other[what] != first[what]]
        if differing:
            raise BilmError(
                f"Process {index} and process 0 disagree on the {' and the '.join(differing)}. "
                "Give every host the same command, files and installation."
            )


def _check_same_kind(run: Run, start: Start) -> None:
    if len(set(processes.gather(start.kind))) > 1:
        raise UnavailableError(f"Not every host sees the checkpoints in {run.checkpoints} yet.")


@contextlib.contextmanager
def _blaming_storage() -> Iterator[None]:
    """Once the paths have worked, a file that goes missing is no mistake in the command, and a
    restart may get past it."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UnavailableError(f"A file went missing under the running job: {error}") from error
