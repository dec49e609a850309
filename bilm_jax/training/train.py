"""`train`, and `doctor`'s rehearsal of it. Both report a mistake before they import JAX."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bilm_jax.config.loading import ConfigSource, Overrides
from bilm_jax.corpus.mixture import check_mixable
from bilm_jax.corpus.store import Corpus, open_corpus
from bilm_jax.errors import BilmError
from bilm_jax.formats.stored_model import count_parameters
from bilm_jax.io.paths import PathLike
from bilm_jax.runs.run import Record, Run, RunRecord
from bilm_jax.runtime import devices
from bilm_jax.runtime.signals import Signals, catch_signals
from bilm_jax.training.callbacks.trackers import require_trackers
from bilm_jax.training.policy import TrainResult
from bilm_jax.training.settings import TrainArguments, wanted_record

if TYPE_CHECKING:
    from bilm_jax.training.doctor import Checkup
    from bilm_jax.training.job import Job

_SMALL_MODEL = 20_000_000  # parameters


def train(
    config: ConfigSource | None,
    data: PathLike,
    out: PathLike,
    *,
    overrides: Overrides = (),
    init_from: PathLike | None = None,
    branch_from: PathLike | None = None,
    step: int | str | None = None,
    mix: Mapping[Any, float] | None = None,
    callbacks: Sequence[Callable[[Record], object]] = (),
    take_over_process: bool = False,
) -> TrainResult:
    """Trains a biLM on the corpus `data` in the folder `out`, or resumes the run that is there.

    `config` and `overrides` are as for `load_config`. `init_from` names a model whose weights to
    start from. `branch_from` names a run whose whole state and settings to start from, at the
    checkpoint `step`; `config` may then be `None`. `mix` maps other corpora to their fraction of
    the tokens. On process 0, each of `callbacks` is called with each object that goes to
    `metrics.jsonl`.

    By default the process is left as it was, so Ctrl-C raises `KeyboardInterrupt`, and the next
    call resumes from the last checkpoint. `take_over_process=True` acts as `bilm train` does:
    SIGTERM and Ctrl-C save before they stop, a stalled save ends the process, compiled programs are
    cached on disk, and the allocator is tuned for small models on CPU.

    >>> result = bilm_jax.train("mini-fast", "corpus", "runs/mini", callbacks=[print])
    """
    arguments = TrainArguments(
        config, data, out, overrides, init_from, branch_from, step, mix or {}
    )
    with (
        catch_signals() if take_over_process else contextlib.nullcontext(Signals()) as signals,
        _job(arguments, take_over_process) as job,
    ):
        from bilm_jax.training.trainer import run_job

        return run_job(job, signals, callbacks)


def doctor(arguments: TrainArguments) -> "Checkup":
    """Checks that this cluster could train that run, and times an all-reduce and a save."""
    with _job(arguments, take_over_process=True) as job:
        from bilm_jax.training.doctor import examine

        return examine(job)


@contextlib.contextmanager
def _job(arguments: TrainArguments, take_over_process: bool) -> Iterator["Job"]:
    record = wanted_record(arguments)
    config, corpora = record.config, open_corpora(arguments.data, record)
    require_trackers(config.log)
    with devices.xla_flags(config.train.precision, config.cluster.deterministic):
        if take_over_process:
            if count_parameters(config.model) < _SMALL_MODEL:
                devices.keep_freed_memory()
            devices.use_compilation_cache()
        from bilm_jax.training.job import join_job

        with join_job(Run(arguments.out), record, corpora, may_exit=take_over_process) as job:
            yield job


def open_corpora(data: PathLike, record: RunRecord) -> list[Corpus]:
    corpora = [open_corpus(data)]
    for mixed in record.mix:
        corpora.append(other := open_corpus(mixed.location))
        if other.fingerprint != mixed.corpus["fingerprint"]:
            raise BilmError(
                f"{mixed.location} is no longer the corpus that this run mixes in. If that one has "
                f"moved, pass --mix NEW={mixed.weight:g}."
            )
        check_mixable(corpora[0], other)
    return corpora
