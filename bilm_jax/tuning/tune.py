"""`tune`: trials of the two learning rates, and the config that comes of them."""

import contextlib
import logging
import math
import textwrap
from dataclasses import dataclass

import yaml

from bilm_jax.config.keys import changes, nested
from bilm_jax.config.loading import ConfigSource, Overrides, load_config, stated_keys
from bilm_jax.config.schema import Config
from bilm_jax.io.paths import PathLike, exists, replace_file
from bilm_jax.runs.lease import Lease
from bilm_jax.runs.run import Run
from bilm_jax.runtime.signals import catch_signals
from bilm_jax.training.hooks.interface import LiveRun
from bilm_jax.training.policy import RunState
from bilm_jax.training.start.decide import decide_start
from bilm_jax.training.train import set_process_up, train
from bilm_jax.tuning.search import Rates, best_rates
from bilm_jax.tuning.trials import Trials, rate_settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TuneResult:
    """How a call of `tune` ended."""

    state: RunState
    """`finished`, or else how the trial ended that was cut short. The same call then resumes."""
    config: Config | None
    """Once it has finished, what `tuned.yaml` says."""


class _CutShort(Exception):
    def __init__(self, state: RunState) -> None:
        self.state = state


def tune(
    config: ConfigSource,
    data: PathLike,
    out: PathLike,
    *,
    steps: int | None = None,
    overrides: Overrides = (),
    take_over_process: bool = False,
) -> TuneResult:
    """Finds the two learning rates for training `config` on the corpus `data`, by short trials.

    Each trial takes `steps` steps. The folder `out` gets the trials, `tuned.yaml` and `trials.png`.
    The other arguments are as for `train`.

    >>> tuned = bilm_jax.tune("mini-fast", "corpus", "tuning").config
    >>> result = bilm_jax.train(tuned, "corpus", "runs/mini")
    """
    trials = Trials.of(load_config(config, overrides), data, out, steps)
    first = decide_start(trials.first_arguments())
    perplexities: dict[Rates, float] = {}

    catching = catch_signals() if take_over_process else contextlib.nullcontext()
    with catching, set_process_up(first.record.config, take_over_process):
        from bilm_jax.training.job import join_job, leased

        with (
            join_job(first, may_exit=False) as watchdog,
            leased(Run(out), watchdog.timeout_s) as lease,
        ):

            def perplexity(rates: Rates) -> float:
                perplexities[rates] = _try(trials, rates, lease, take_over_process)
                return perplexities[rates]

            try:
                best = best_rates(perplexity, trials.first_rates)
            except _CutShort as cut:
                result = TuneResult(cut.state, None)
            else:
                corrected = trials.for_the_run(best)
                result = TuneResult(
                    "finished", load_config(trials.config, rate_settings(corrected))
                )
                if lease:
                    _write_result(trials, stated_keys(config)[0], perplexities, best, corrected)
            if lease:
                lease.update(state=result.state)
    return result


def _try(trials: Trials, rates: Rates, lease: Lease | None, take_over_process: bool) -> float:
    """Returns a trial's perplexity, and first runs what is left of the trial."""
    from bilm_jax.runtime.processes import gather

    def stop_if_asked(live: LiveRun) -> None:
        if lease and lease.stop_requested:
            live.stop()

    run = trials.run(rates)
    name = f"Trial of dense rate {rates.dense:g} and softmax rate {rates.softmax:g}"
    perplexity = gather(trials.result(rates) if lease else None)[0]
    if perplexity is None:
        log.info(name)
        result = train(
            trials.settings(rates),
            trials.data,
            run.path,
            hooks=[stop_if_asked],
            take_over_process=take_over_process,
        )
        if result.state not in ("finished", "diverged"):
            raise _CutShort(result.state)
        perplexity = result.heldout_perplexity if result.state == "finished" else math.inf
        assert perplexity is not None
    if lease and exists(run.checkpoints):
        run.checkpoints.rmtree()
    log.info(f"{name}: " + ("diverged" if perplexity == math.inf else f"{perplexity:,.1f}"))
    if gather(bool(lease and lease.stop_requested))[0]:
        raise _CutShort("stopped")
    return perplexity


def _write_result(
    trials: Trials, preset: str | None, perplexities: dict[Rates, float], best: Rates, tuned: Rates
) -> None:
    from bilm_jax.tuning.picture import draw_trials

    folder = trials.folder.parent
    base = {"base": preset} if preset else {}
    settings = changes(load_config(base), trials.config) | rate_settings(tuned)
    summary = (
        f"In {len(perplexities)} trials of {trials.steps:,} steps, the best dense rate was "
        f"{best.dense:g} and the best softmax rate {best.softmax:g}. For {trials.run_steps:,} "
        f"steps, they become {tuned.dense:g} and {tuned.softmax:g}."
    )
    comment = textwrap.fill(summary, 100, initial_indent="# ", subsequent_indent="# ")
    content = f"{comment}\n{yaml.safe_dump(base | nested(settings), sort_keys=False)}"
    replace_file(folder / "trials.png", draw_trials(perplexities, best, trials.steps))
    replace_file(folder / "tuned.yaml", content.encode())
    log.info(f"{summary} Wrote {folder / 'tuned.yaml'} and trials.png.")
