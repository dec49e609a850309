"""Training from start to finish, as `bilm train` does it, and `bilm doctor`'s rehearsal of it."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bilm_jax.cluster import runtime
from bilm_jax.config.schema import Config
from bilm_jax.locations import PathLike
from bilm_jax.storage.stored_model import dense_shapes
from bilm_jax.training.request import resolve
from bilm_jax.training.signals import catch_signals

if TYPE_CHECKING:
    from bilm_jax.training.doctor import Checkup
    from bilm_jax.training.loop import Outcome

_SMALL_MODEL = 20_000_000  # parameters


def train(
    config: str,
    data: PathLike,
    out: PathLike,
    assignments: Sequence[str] = (),
    init_from: str | None = None,
) -> "Outcome":
    """Starts the run in `out`, or resumes it."""
    with catch_signals() as signals:
        request = resolve(config, data, out, assignments, init_from)
        _prepare_process(request.record.config)
        from bilm_jax.training.job import run_job  # a mistake is reported without waiting for JAX

        return run_job(request, signals)


def doctor(
    config: str,
    data: PathLike,
    out: PathLike,
    assignments: Sequence[str] = (),
    init_from: str | None = None,
) -> "Checkup":
    """Checks that this cluster could train that run, and times an all-reduce and a save."""
    request = resolve(config, data, out, assignments, init_from)
    _prepare_process(request.record.config)
    from bilm_jax.training.doctor import examine

    return examine(request)


def _prepare_process(config: Config) -> None:
    if sum(map(math.prod, dense_shapes(config.model).values())) < _SMALL_MODEL:
        runtime.keep_freed_memory()
    runtime.tune_gpus(config.train.precision)
    runtime.use_compilation_cache()
