"""`train`, and `doctor`'s rehearsal of it. Both report a mistake before they import JAX."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from bilm_jax.config.loading import ConfigSource, Overrides
from bilm_jax.corpus.rows import RowReader
from bilm_jax.corpus.store import open_corpus
from bilm_jax.formats.stored_model import count_parameters
from bilm_jax.io.paths import PathLike
from bilm_jax.runs.run import Record, Run
from bilm_jax.runtime import devices
from bilm_jax.runtime.signals import Signals, catch_signals
from bilm_jax.training.policy import TrainResult
from bilm_jax.training.settings import wanted_record

if TYPE_CHECKING:
    from bilm_jax.training.doctor import Checkup
    from bilm_jax.training.job import Job

_SMALL_MODEL = 20_000_000  # parameters


def train(
    config: ConfigSource,
    data: PathLike,
    out: PathLike,
    *,
    overrides: Overrides = (),
    init_from: PathLike | None = None,
    callbacks: Sequence[Callable[[Record], object]] = (),
    take_over_process: bool = False,
) -> TrainResult:
    """Trains a biLM on the corpus `data` in the folder `out`, or resumes the run that is there.

    `config` and `overrides` are as for `load_config`. `init_from` names a model to start from.
    On process 0, each of `callbacks` is called with each object that goes to `metrics.jsonl`.

    By default the process is left as it was, so Ctrl-C raises `KeyboardInterrupt`, and the next
    call resumes from the last checkpoint. `take_over_process=True` acts as `bilm train` does:
    SIGTERM and Ctrl-C save before they stop, a stalled save ends the process, compiled programs are
    cached on disk, and the allocator is tuned for small models on CPU.

    >>> result = bilm_jax.train("mini-fast", "corpus", "runs/mini", callbacks=[print])
    """
    with (
        catch_signals() if take_over_process else contextlib.nullcontext(Signals()) as signals,
        _job(config, overrides, data, out, init_from, take_over_process) as job,
    ):
        from bilm_jax.training.trainer import run_job

        return run_job(job, signals, callbacks)


def doctor(
    config: ConfigSource,
    data: PathLike,
    out: PathLike,
    overrides: Overrides = (),
    init_from: PathLike | None = None,
) -> "Checkup":
    """Checks that this cluster could train that run, and times an all-reduce and a save."""
    with _job(config, overrides, data, out, init_from, take_over_process=True) as job:
        from bilm_jax.training.doctor import examine

        return examine(job)


@contextlib.contextmanager
def _job(
    source: ConfigSource,
    overrides: Overrides,
    data: PathLike,
    out: PathLike,
    init_from: PathLike | None,
    take_over_process: bool,
) -> Iterator["Job"]:
    start = os.fspath(init_from) if init_from else None
    record = wanted_record(source, overrides, data, run := Run(out), start)
    config, corpus = record.config, open_corpus(data)
    with (
        contextlib.closing(RowReader(corpus.train, config.train, config.seed)) as rows,
        devices.xla_flags(config.train.precision, config.cluster.deterministic),
    ):
        if take_over_process:
            if count_parameters(config.model) < _SMALL_MODEL:
                devices.keep_freed_memory()
            devices.use_compilation_cache()
        from bilm_jax.training.job import join_job

        with join_job(run, record, corpus, rows, may_exit=take_over_process) as job:
            yield job
