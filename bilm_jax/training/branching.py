"""A branch is a new run that starts from the whole state of another run's checkpoint."""

import shlex
from dataclasses import replace

from bilm_jax.config.keys import LENGTHS, Settings, changes, override
from bilm_jax.config.schema import Config, OptimizerConfig
from bilm_jax.errors import BilmError
from bilm_jax.formats.stored_model import Ancestor
from bilm_jax.io.paths import PathLike, absolute, locate
from bilm_jax.runs.run import Parent, Run, RunRecord
from bilm_jax.text.vocabulary import Vocabulary

_SHAPING_THE_STATE = ("model.", "inherit_model", "optimizer.name")


def read_parent(path: PathLike) -> RunRecord:
    if not (run := Run(path)).exists():
        raise BilmError(
            f"--branch-from {path} is not a run. A branch needs a run's whole state; to start from "
            "a model's weights alone, use --init-from."
        )
    return run.read()


def branch_record(
    run: Run, wanted_step: int | str | None, parent: RunRecord, own: RunRecord, given: Settings
) -> RunRecord:
    """Completes the record of a branch of `run`, whose `parent` record the user has changed into
    `own`. `given` has the settings that the user named."""
    step = run.choose_step(wanted_step)
    changed = changes(parent.config, own.config)
    if fixed := [key for key in changed if key.startswith(_SHAPING_THE_STATE)]:
        raise BilmError(
            f"A branch cannot change {', '.join(fixed)}, since it takes over its parent's weights "
            f"and optimiser state. For another optimiser, use --init-from {run.path}."
        )
    own = replace(
        own,
        parent=Parent(absolute(run.path), step, _rates(parent.config.optimizer, step)),
        lineage=[*parent.lineage, Ancestor(name=run.path.name, step=step, taken="whole state")],
        origin=parent.origin if _cut(own) == _cut(parent) else parent.course.origin_at(step),
    )
    if (length := own.course.total_steps) < step:
        raise BilmError(
            f"The branch would end at step {length:,}, before its start at step {step:,}. "
            "train.steps and train.epochs count from the start of its first ancestor."
        )
    return replace(own, config=_replanned(parent, own, step, given))


def check_vocabulary(parent: Run, corpus: PathLike) -> None:
    if parent.vocabulary().words != Vocabulary.load(locate(corpus)).words:
        raise BilmError(
            f"{corpus} does not have the vocabulary of {parent.path}. Prepare its text with "
            f"--vocab {parent.path}. To add words, use --extend-vocab and then --init-from."
        )


def recovery_command(run: Run, record: RunRecord, data: PathLike, step: int) -> str:
    """The branch that goes on from a good checkpoint, at half the learning rates that led to it."""
    rates = _rates(record.config.optimizer, step)
    if record.parent and step == record.parent.step:  # no step at the branch's own rates was good
        rates = _rates(record.config.optimizer, None)
        rates = list(map(min, rates, record.parent.learning_rates))
    keys = "optimizer.learning_rate", "optimizer.table_learning_rate"
    halves = [f"{key}={rate / 2:.3g}" for key, rate in zip(keys, rates, strict=True)]
    return branch_command(run, data, step, halves, f"from-{step}")


def branch_command(run: Run, data: PathLike, step: int, settings: list[str], suffix: str) -> str:
    places = {"data": data, "out": f"{run.path}-{suffix}", "branch-from": run.path, "step": step}
    options = [*places.items(), *(("set", setting) for setting in settings)]
    return shlex.join(["bilm", "train", *(f"--{name}={value}" for name, value in options)])


def _cut(record: RunRecord) -> object:
    """What decides how the data is cut into rows."""
    weights = [(share.fingerprint, share.weight) for share in record.course.shares if share.weight]
    return weights, record.config.train.global_batch, record.config.train.unroll


def _rates(optimizer: OptimizerConfig, step: int | None) -> list[float]:
    """The peak rates of the dense weights and of the softmax, as far as the warm-up had come."""
    warm = 1 if step is None else min(1, step / (optimizer.warmup_steps or 1))
    dense = optimizer.learning_rate
    return [warm * dense, warm * (optimizer.table_learning_rate or dense)]


def _replanned(parent: RunRecord, own: RunRecord, step: int, given: Settings) -> Config:
    """Unless the user says otherwise, the decay of a branch ends when the branch does. A decay
    that the parent had not begun keeps its length, but does not start before the branch."""
    before, now, length = parent.config.optimizer, own.config.optimizer, own.course.total_steps
    fitted = before.decay_start + (before.decay_steps or 0) == length
    same = length == parent.course.total_steps and now.decay_start == before.decay_start
    if now.decay_to == 1 or (
        same and before.decay_to < 1 and (fitted or not given.keys() & LENGTHS)
    ):
        return own.config
    start, steps = now.decay_start, given.get("optimizer.decay_steps")
    if "optimizer.decay_start" not in given and (before.decay_to == 1 or start >= step):
        planned = steps or (before.decay_steps if before.decay_to < 1 else None)
        start = max(step, length - (planned or length))
    if start >= length and not steps:
        raise BilmError(
            f"The branch ends at step {length:,}, which leaves no steps for a decay from step "
            f"{start:,}. Raise train.steps."
        )
    plan = {"optimizer.decay_start": start, "optimizer.decay_steps": steps or length - start}
    if before.decay_to == 1:  # a decay that the branch adds begins at once
        plan["optimizer.decay_hold"] = given.get("optimizer.decay_hold", 0)
    return override(own.config, plan, "the branch")
