"""Which checkpoint a run stands for when the user names none: the latest, unless it is ruined."""

import math
from collections.abc import Callable

from pydantic import AliasPath, BaseModel, Field, ValidationError

from bilm_jax.errors import BilmError
from bilm_jax.io.paths import read_file
from bilm_jax.runs.lease import read_status
from bilm_jax.runs.run import Run, describe_better

_HEALTH = "custom_metadata", "content", "health"


class _Health(BaseModel):
    spike_steps: int = Field(0, validation_alias=AliasPath(*_HEALTH, "spike_steps"))
    good_step: int | None = Field(None, validation_alias=AliasPath(*_HEALTH, "good_step"))


def choose_checkpoint(run: Run, wanted: int | str | None, warn: Callable[[str], object]) -> int:
    step = run.choose_step(wanted)
    if wanted is not None:
        return step
    problem, good = _ruin(run, step)
    if problem and good is None:
        raise BilmError(
            f"{run.path} {problem}, and none of its checkpoints is known to be good. Start a new "
            "run, or name a checkpoint with --step."
        )
    if problem:
        step = run.choose_step(good)
        warn(f"{run.path} {problem}, so this is its last good checkpoint, step {step}.")
    if better := describe_better(run.perplexities(), step, run.steps()):
        warn(f"This is step {step} of {run.path}. {better}")
    return step


def _ruin(run: Run, latest: int) -> tuple[str | None, int | None]:
    """Says what has gone wrong with the run, if anything, and its last good step."""
    status = read_status(run)
    if status.get("state") == "diverged":
        return "diverged", status.get("good_step")
    # A job may have been killed or stopped before it could tell, or the status was not copied.
    most = run.read().config.train.max_spike_steps
    health = _stored_health(run, latest)
    if most and health.spike_steps >= math.ceil(most / 20):
        return "was last saved while its loss was far above its lowest", health.good_step
    return None, None


def _stored_health(run: Run, step: int) -> _Health:
    """Damage is left for the checkpoint's reader to report."""
    try:
        content = read_file(run.checkpoints / str(step) / "_CHECKPOINT_METADATA")
        return _Health.model_validate_json(content)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValidationError):
        return _Health.model_validate({})
