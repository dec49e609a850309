"""`reach`: a run at the peak learning rate, and cool-downs of it, until one meets a target."""

import logging
from dataclasses import dataclass

from bilm_jax.config.keys import Settings
from bilm_jax.config.loading import ConfigSource, Overrides, load_config
from bilm_jax.config.schema import Config
from bilm_jax.errors import BilmError, require_positive
from bilm_jax.io.paths import PathLike
from bilm_jax.runs.reach_folder import ReachFolder
from bilm_jax.runs.record import RunRecord
from bilm_jax.runs.run import Run
from bilm_jax.training.policy import RunState
from bilm_jax.training.start.arguments import TrainArguments
from bilm_jax.training.start.corpora import corpus_record
from bilm_jax.tuning import lengths
from bilm_jax.tuning.lengths import Move
from bilm_jax.tuning.series import CutShort, Series, checked_first_run, open_series

_ONLY_AT_THE_END = 2**31 - 1
_DECAY_TO = 0.01  # for a config that has no decay of its own

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReachResult:
    """How a call of `reach` ended."""

    state: RunState
    """`finished` or `diverged`, or else how the job was cut short. The same call then resumes."""
    reached: bool
    """Whether a cooled model has met the target."""
    perplexity: float | None
    """The held-out perplexity of the best cooled model, if there is one."""
    step: int | None
    """The number of steps that this model has taken."""
    total_steps: int
    """The steps of the stable run and of all cool-downs together."""
    message: str
    """Why it ended, in a sentence or two."""


def reach(
    config: ConfigSource,
    data: PathLike,
    out: PathLike,
    *,
    perplexity: float,
    overrides: Overrides = (),
    take_over_process: bool = False,
) -> ReachResult:
    """Trains `config` on the corpus `data` until held-out perplexity is at most `perplexity`.

    The config's length is only a first guess. The call also ends at `train.max_minutes`, or when
    more training no longer helps. The folder `out` then opens as its best cooled model. The other
    arguments are as for `train`.

    >>> result = bilm_jax.reach("mini-fast", "corpus", "runs/reach", perplexity=200)
    >>> model = bilm_jax.load("runs/reach")
    """
    runs = Runs.of(load_config(config, overrides), data, out, perplexity)
    mirror = runs.config.checkpoint.mirror
    with open_series(out, runs.first_run(), mirror, take_over_process) as series:
        series.by_leader(lambda: runs.folder.write(perplexity))
        try:
            state, reason = _search(runs, series)
        except CutShort as cut:
            state, reason = cut.state, "The job was stopped. The same command resumes."
        result = ReachResult(**series.by_leader(lambda: vars(runs.result(state, reason))))
        log.log(logging.ERROR if state == "diverged" else logging.INFO, result.message)
        series.end(state)
    return result


def _search(runs: "Runs", series: Series) -> tuple[RunState, str]:
    out_of_time = False
    while True:
        move = Move(*series.by_leader(lambda: runs.next_move(out_of_time)))  # noqa: B023
        if move.action == "end":
            return "finished", move.reason
        log.info(move.reason)
        if move.action == "train":
            result = series.train(runs.stable(move.step, series.by_leader(runs.stable_minutes)))
            out_of_time = result.step < move.step
        else:
            result = series.train(runs.cool_down(move.step))
        if result.state == "diverged":
            return "diverged", "Training diverged. Lower the learning rates, with a new --out."


@dataclass(frozen=True)
class Runs:
    """The runs that `reach` makes, and what they have shown so far."""

    config: Config
    data: PathLike
    folder: ReachFolder
    target: float
    guess: int
    """The config's own length."""

    @classmethod
    def of(cls, config: Config, data: PathLike, out: PathLike, perplexity: float) -> "Runs":
        require_positive(perplexity=perplexity)
        if perplexity <= 1:
            raise BilmError(f"The target is {perplexity:g}, but no perplexity is 1 or less.")
        guess = RunRecord(config, "", corpus_record(data)).total_steps
        return cls(config, data, ReachFolder(out), perplexity, guess)

    def first_run(self) -> TrainArguments:
        """Whatever `train` would refuse in one of the runs, it would refuse in this one."""

        def stable_in(place: PathLike) -> TrainArguments:
            there = Runs(self.config, self.data, ReachFolder(place), self.target, self.guess)
            there._refuse_other_content()
            return there.stable(self.guess, None)

        return checked_first_run(self.config, self.data, self.folder.path, stable_in)

    def stable(self, steps: int, minutes: float | None) -> TrainArguments:
        """The stable run is evaluated only where `lengths.py` asks for a figure."""
        no_decay = {"decay_to": 1, "decay_start": 0, "decay_steps": None, "decay_hold": 0}
        # They are overrides, so that they hold whatever an earlier job gave the stable run.
        length: Settings = {"train.steps": steps, "train.max_minutes": minutes}
        settings = length | {
            "optimizer": no_decay,
            "train": {"target_perplexity": None, "patience": None},
            "eval.every_steps": _ONLY_AT_THE_END,
            "checkpoint.mirror": None,
        }
        return TrainArguments(
            load_config(self.config, settings), self.data, self.folder.stable.path, length
        )

    def cool_down(self, step: int) -> TrainArguments:
        run = self.folder.cooled_from(step)
        settings: Settings = {
            "train.max_minutes": None,
            "checkpoint": {"keep": 1, "keep_every": None},
            "cluster": self.config.cluster.model_dump(),  # the machine may be another by now
        }
        if run.exists() and run.steps():
            return TrainArguments(None, self.data, run.path, settings)
        decay_to = self.config.optimizer.decay_to
        settings["train.steps"] = lengths.cooled_length(step)
        settings["optimizer.decay_to"] = decay_to if decay_to < 1 else _DECAY_TO
        stable = self.folder.stable.path
        return TrainArguments(None, self.data, run.path, settings, branch_from=stable, step=step)

    def stable_minutes(self) -> float | None:
        """How long the stable run may train in all, so that one more cool-down still fits."""
        if (limit := self.config.train.max_minutes) is None:
            return None
        _, cooling = self.folder.minutes()
        return max(limit - cooling, 1e-9) / (1 + lengths.COOLING)

    def next_move(self, out_of_time: bool) -> Move:
        saved = self.folder.stable.steps()
        # A mirror may have had an evaluation, but not yet the checkpoint that went with it.
        measured = self.folder.stable.perplexities().items()
        stable = {step: x for step, x in measured if step <= max(saved, default=0)}
        cool_downs = self.folder.cool_downs()
        cooled = {x.first_step: x.perplexity for x in cool_downs if x.perplexity is not None}
        if any(perplexity <= self.target for perplexity in cooled.values()):
            return Move("end", 0, "")
        for unfinished in (x for x in cool_downs if x.perplexity is None):
            return Move("cool", unfinished.first_step, f"Going on with {unfinished.run.path}")

        allowed = self.stable_minutes()
        if saved and allowed and (out_of_time or self.folder.minutes()[0] >= allowed):
            if saved[-1] not in cooled:
                return Move("cool", saved[-1], "Cooling down, since time is running out.")
            limit = self.config.train.max_minutes
            return Move(
                "end", 0, f"Its {limit:g} minutes are up. Raise train.max_minutes to go on."
            )
        known = lengths.Known(stable, {x: cooled[x] for x in cooled if x in stable}, saved)
        return lengths.next_move(known, self.target, self.guess, self.config.optimizer.warmup_steps)

    def result(self, state: RunState, reason: str) -> ReachResult:
        best = self.folder.best()
        total = self.folder.total_steps()
        if best is None or best.perplexity is None:
            return ReachResult(state, False, None, None, total, f"No model is cooled yet. {reason}")
        reached = best.perplexity <= self.target
        message = (
            f"{'Reached' if reached else 'Did not reach'} the target of {self.target:g}: the best "
            f"model has a held-out perplexity of {best.perplexity:,.2f} after {best.last_step:,} "
            f"steps, of {total:,} trained in all. {self.folder.path} opens as that model. {reason}"
        )
        return ReachResult(state, reached, best.perplexity, best.last_step, total, message.strip())

    def _refuse_other_content(self) -> None:
        path = self.folder.path
        if Run(path).exists():
            raise BilmError(f"{path} is a run. Choose another --out.")
        if not self.folder.exists():
            Run(path).refuse_other_content()
        if self.folder.stable.exists() and self.folder.stable.perplexities():
            stored = self.folder.stable.read().config.eval.max_targets
            if stored != self.config.eval.max_targets:
                raise BilmError(
                    f"eval.max_targets is {self.config.eval.max_targets}, but the runs in {path} "
                    f"were scored with {stored}, and so on other text. Keep that, or choose "
                    "another --out."
                )
