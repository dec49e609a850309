"""`metrics.jsonl` and TensorBoard events."""

import json
import math
import tempfile
import time
from functools import partial
from pathlib import Path

from bilm_jax.io.paths import copy_file, is_remote
from bilm_jax.runs.run import Record, Run

_UPLOAD_EVERY_S = 60


class MetricsFiles:
    """Goes on from `step`, and drops what an earlier job logged after its last checkpoint.

    gs:// cannot append, so there the files are kept locally and uploaded whole.
    """

    def __init__(self, run: Run, step: int, tensorboard: bool) -> None:
        self._run, self._uploaded_at = run, time.monotonic()
        self.records = [record for record in run.read_metrics() if step and record["step"] <= step]
        run.write_metrics(self.records)
        self._scratch = tempfile.TemporaryDirectory() if is_remote(run.path) else None
        self._open_events, self._events = None, None
        if tensorboard:
            from tensorboardX import SummaryWriter  # it takes seconds where PyTorch is installed

            folder = self._scratch.name if self._scratch else str(run.path / "tensorboard")
            # `purge_step` tells TensorBoard to drop the earlier job's later steps too.
            self._open_events = partial(SummaryWriter, folder, purge_step=step + 1, flush_secs=10)

    def write(self, record: Record) -> None:
        self.records.append(record)
        if self._open_events:
            self._events = events = self._events or self._open_events()
            for key in record.keys() - {"step"}:
                value = math.nan if record[key] is None else record[key]
                events.add_scalar(key, value, record["step"])
        if self._scratch is None:
            with open(self._run.metrics, "a") as file:
                file.write(json.dumps(record) + "\n")
        elif time.monotonic() - self._uploaded_at > _UPLOAD_EVERY_S:
            self.flush()

    def flush(self) -> None:
        if self._scratch is not None:
            self._run.write_metrics(self.records)
            for file in Path(self._scratch.name).iterdir():
                copy_file(file, self._run.path / "tensorboard" / file.name)
            self._uploaded_at = time.monotonic()

    def close(self) -> None:
        if self._events:
            self._events.close()
        self.flush()
