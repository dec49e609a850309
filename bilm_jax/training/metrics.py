"""`metrics.jsonl` and TensorBoard events."""

import importlib
import json
import math
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from bilm_jax.locations import copy_file, is_remote
from bilm_jax.storage.run import Run

_UPLOAD_EVERY_S = 60


class Metrics:
    """Takes up the log at `step`, dropping what a lost job wrote after its last checkpoint.

    gs:// cannot append, so there the files are kept locally and uploaded whole.
    """

    def __init__(self, run: Run, step: int, tensorboard: bool) -> None:
        self._run, self._step = run, step
        # The import can take seconds, for which other processes must not wait in mid-step.
        self._tensorboard = _import_tensorboard() if tensorboard else None
        self.records = [record for record in run.read_metrics() if record["step"] <= step]
        run.write_metrics(self.records)
        self._scratch = tempfile.TemporaryDirectory() if is_remote(run.path) else None
        self._uploaded_at = time.monotonic()

    def write(self, record: dict[str, Any]) -> None:
        self.records.append({key: x if math.isfinite(x) else None for key, x in record.items()})
        if self._tensorboard:
            for key in record.keys() - {"step"}:
                self._events.add_scalar(key, record[key], record["step"])
        if self._scratch is None:
            with open(self._run.metrics, "a") as file:
                file.write(json.dumps(self.records[-1]) + "\n")
        elif time.monotonic() - self._uploaded_at > _UPLOAD_EVERY_S:
            self.flush()

    def flush(self) -> None:
        if self._scratch is not None:
            self._run.write_metrics(self.records)
            for file in Path(self._scratch.name).iterdir():
                copy_file(file, self._run.path / "tensorboard" / file.name)
            self._uploaded_at = time.monotonic()

    def close(self) -> None:
        if "_events" in vars(self):
            self._events.close()
        self.flush()

    @cached_property
    def _events(self) -> Any:
        assert self._tensorboard
        folder = self._scratch.name if self._scratch else str(self._run.path / "tensorboard")
        purge_step = self._step + 1  # tells TensorBoard to drop the lost job's later steps too
        return self._tensorboard.SummaryWriter(folder, purge_step=purge_step, flush_secs=10)


def _import_tensorboard() -> Any:
    """Without the libraries that it loads if it finds them, which would double a restart's time."""
    hidden = [
        name for name in ("torch", "google.cloud.storage", "boto3") if name not in sys.modules
    ]
    modules: dict[str, Any] = sys.modules
    modules.update(dict.fromkeys(hidden))
    try:
        return importlib.import_module("tensorboardX")
    finally:
        for name in hidden:
            del modules[name]
