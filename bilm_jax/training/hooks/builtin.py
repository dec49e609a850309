"""The hooks that every run has, on process 0."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial

from bilm_jax.runs.lease import Lease
from bilm_jax.runs.record import RunRecord
from bilm_jax.runs.run import Record, Run
from bilm_jax.training.hooks.files import MetricsFiles
from bilm_jax.training.hooks.interface import Hooks, LiveRun
from bilm_jax.training.hooks.profiler import Profiler
from bilm_jax.training.hooks.progress import ProgressDisplay
from bilm_jax.training.hooks.trackers import open_trackers


def add_builtin_hooks(
    hooks: Hooks,
    stack: ExitStack,
    run: Run,
    record: RunRecord,
    lease: Lease,
    callbacks: Sequence[Callable[[Record], object]],
) -> None:
    """`stack` closes what they open. The trackers and the user's `callbacks` take only metrics."""
    policy = hooks.policy
    config = record.config.log
    step = policy.position.step

    trackers = [stack.enter_context(closing(x)) for x in open_trackers(run, record)]
    files = stack.enter_context(
        closing(MetricsFiles(run, step, policy.perplexities, config.tensorboard))
    )
    progress = stack.enter_context(closing(ProgressDisplay(step, record)))
    profiler = stack.enter_context(closing(Profiler(run, config.profile_steps)))
    lease.update(step=step, steps=record.total_steps)

    hooks.on_step += [profiler, progress.update_bar, partial(_heartbeat, lease)]
    hooks.on_log += [progress, files]
    hooks.on_log += [partial(_pass_metrics, tracker) for tracker in trackers]
    hooks.on_log += [partial(_pass_metrics, callback) for callback in callbacks]
    hooks.on_save += [lambda _: files.flush()]


def _heartbeat(lease: Lease, run: LiveRun) -> None:
    if run.metrics:
        lease.update(step=run.step, tokens_per_s=run.metrics["tokens_per_s"])
    if lease.stop_requested:
        run.stop()


def _pass_metrics(callback: Callable[[Record], object], run: LiveRun) -> None:
    callback(run.metrics)
