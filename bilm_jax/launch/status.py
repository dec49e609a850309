"""How a run is doing, from its folder alone."""

import time
from typing import Any

from bilm_jax.errors import BilmError
from bilm_jax.locations import PathLike
from bilm_jax.storage.ownership import read_status
from bilm_jax.storage.run import Run, perplexities


def run_status(path: PathLike) -> dict[str, Any]:
    """The object that `bilm status --json` prints."""
    run = Run(path)
    status = read_status(run)
    if not run.exists() and not status:
        raise BilmError(f"{path} is not a run, or its job has not started yet.")
    records, steps = run.read_metrics(), run.steps()
    last: dict[str, Any] = next((record for record in reversed(records) if "loss" in record), {})
    silent_s = max(0.0, time.time() - status["time"]) if status else None
    state = status.get("state", "unknown")
    if state == "running" and silent_s and silent_s > status["lease_s"]:
        state = "silent"
    measured = perplexities(records)
    return {
        "state": state,
        "step": status.get("step", last.get("step", 0)),
        "steps": status.get("steps"),
        "loss": last.get("loss"),
        "tokens_per_s": last.get("tokens_per_s", status.get("tokens_per_s")),
        "heldout_perplexity": measured[max(measured)] if measured else None,
        "last_checkpoint": steps[-1] if steps else None,
        "seconds_since_sign_of_life": silent_s,
        "host": status.get("host"),
    }
