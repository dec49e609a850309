"""How a run is doing, from its folder alone."""

import time
from typing import NamedTuple

from bilm_jax.errors import BilmError
from bilm_jax.formats.stored_model import describe_lineage
from bilm_jax.io.paths import PathLike
from bilm_jax.runs.lease import is_alive, read_status
from bilm_jax.runs.run import Record, Run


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


def run_status(path: PathLike) -> Status:
    run = Run(path)
    status = read_status(run)
    if not run.exists() and not status:
        raise BilmError(f"{path} is not a run, or its job has not started yet.")
    records, steps = run.read_metrics(), run.steps()
    last: Record = next((record for record in reversed(records) if "loss" in record), {})
    silent_s = max(0.0, time.time() - status["time"]) if status else None
    state = status.get("state", "unknown")
    if state == "running" and not is_alive(status):
        state = "silent"
    measured = run.perplexities()
    return Status(
        state=state,
        step=(last | status).get("step", 0),
        steps=status.get("steps"),
        loss=last.get("loss"),
        tokens_per_s=last.get("tokens_per_s", status.get("tokens_per_s")),
        heldout_perplexity=measured[max(measured)] if measured else None,
        last_checkpoint=steps[-1] if steps else None,
        seconds_since_sign_of_life=silent_s,
        host=status.get("host"),
        lineage=describe_lineage(run.read().lineage if run.exists() else ()) or None,
    )
