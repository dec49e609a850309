"""How a run is doing, from its folder alone."""

import time
from typing import NamedTuple

from bilm_jax.errors import BilmError
from bilm_jax.formats.stored_model import describe_lineage
from bilm_jax.io.paths import PathLike
from bilm_jax.runs.lease import is_alive, read_status
from bilm_jax.runs.reach_folder import ReachFolder
from bilm_jax.runs.run import Record, Run, best_step


class Status(NamedTuple):
    state: str
    step: int
    steps: int | None
    loss: float | None
    tokens_per_s: float | None
    heldout_perplexity: float | None
    last_checkpoint: int | None
    seconds_since_sign_of_life: float | None
    host: str | None
    lineage: str | None
    best_step: int | None
    best_perplexity: float | None
    current: str | None


def run_status(path: PathLike) -> Status:
    """In the folder of `tune` or `reach`, the figures are those of the run that trained last."""
    run = Run(path)
    status = read_status(run)
    if not run.exists() and not status:
        raise BilmError(f"{path} is not a run, or its job has not started yet.")
    silent_s = max(0.0, time.time() - status["time"]) if status else None
    state = status.get("state", "unknown")
    if state == "running" and not is_alive(status):
        state = "silent"

    figures = status
    if current := status.get("current"):
        run = Run(run.path / current)
        figures = read_status(run)
    steps = run.steps()
    last: Record = next((x for x in reversed(run.read_metrics()) if "loss" in x), {})
    measured = run.perplexities()
    best = best_step(measured, steps)
    best_perplexity = None if best is None else measured[best]
    if ReachFolder(path).exists():
        cooled = ReachFolder(path).best()
        best = cooled.last_step if cooled else None
        best_perplexity = cooled.perplexity if cooled else None
    return Status(
        state=state,
        step=(last | figures).get("step", 0),
        steps=figures.get("steps"),
        loss=last.get("loss"),
        tokens_per_s=last.get("tokens_per_s", figures.get("tokens_per_s")),
        heldout_perplexity=measured[max(measured)] if measured else None,
        last_checkpoint=steps[-1] if steps else None,
        seconds_since_sign_of_life=silent_s,
        host=status.get("host"),
        lineage=describe_lineage(run.read().lineage if run.exists() else ()) or None,
        best_step=best,
        best_perplexity=best_perplexity,
        current=current,
    )
