"""The checks of `launch/node.sh`, and the minutes of its stages."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Iterator

from typing_extensions import TypedDict

from bilm_jax.config.schema import Config
from bilm_jax.errors import BilmError, UnavailableError
from bilm_jax.io.manifests import read_manifest, write_manifest
from bilm_jax.io.paths import PathLike, exists, is_remote, locate, remove_files, replace_file
from bilm_jax.runs.mirror.ownership import check_owner
from bilm_jax.runtime.devices import require_accelerator
from bilm_jax.runtime.environment import changed_environment
from bilm_jax.training.hooks.trackers import require_trackers
from bilm_jax.training.start.settings import check_devices

_FILE = "stages.json"
_NOTE_EVERY_S = 15

log = logging.getLogger(__name__)


class _Stages(TypedDict):
    seconds: dict[str, float]


def check_node(out: PathLike, run: PathLike, config: Config, gpus: int) -> None:
    """Refuses storage or GPUs that would fail only after the benchmark has been downloaded."""
    folder = locate(out)
    probe = f".probe-{uuid.uuid4().hex[:8]}"
    replace_file(folder / probe, b"")
    remove_files(folder, [probe])
    if is_remote(out):
        check_owner(locate(run), folder / "run")
    require_trackers(config.log)
    if gpus:
        import jax

        with changed_environment({"BILM_ACCELERATOR": "gpu"}):
            require_accelerator()
        if jax.device_count() < gpus:
            raise BilmError(
                f"JAX sees {jax.device_count()} GPUs, and not {gpus}. Check CUDA_VISIBLE_DEVICES."
            )
        check_devices(config, jax.device_count())


def stage_seconds(out: PathLike) -> dict[str, float]:
    """By stage, over all the times that the script has run, on any machine."""
    path = locate(out) / _FILE
    return read_manifest(path, "stages", _Stages)["seconds"] if exists(path) else {}


def add_seconds(out: PathLike, stage: str, seconds: float) -> None:
    stages = stage_seconds(out)
    stages[stage] = stages.get(stage, 0) + seconds
    write_manifest(locate(out) / _FILE, "stages", {"seconds": stages})


@contextlib.contextmanager
def timed(out: PathLike, stage: str) -> Iterator[None]:
    """Notes the time as it passes, so that the minutes before a lost disk count too."""
    ended = threading.Event()

    def note() -> None:
        noted_at = time.monotonic()
        has_ended = False
        while not has_ended:
            has_ended = ended.wait(_NOTE_EVERY_S)
            now = time.monotonic()
            try:
                add_seconds(out, stage, now - noted_at)
                noted_at = now
            except (UnavailableError, BilmError) as error:
                log.warning(f"The minutes of the stage {stage} could not be noted. {error}")

    thread = threading.Thread(target=note, name="stage", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
