"""A run's Orbax checkpoints: named arrays, with a format version and checksums.

Orbax by itself reads flipped bits without complaint, so every restore is checked.
"""

import contextlib
import hashlib
import json
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from bilm_jax.errors import BilmError, DamagedError
from bilm_jax.formats import check_stamp, stamp
from bilm_jax.locations import copy_file, is_remote
from bilm_jax.storage.checksums import checksums
from bilm_jax.storage.run import COMMIT_FILE, Run

_CHUNK_BYTES = 32 << 20
_IN_FLIGHT_BYTES = 1 << 30
_NOT_DAMAGE = (
    "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|ABORTED"
)


class Checkpoints:
    def __init__(self, run: Run) -> None:
        self._run, self.folder = run, run.checkpoints

    def path(self, step: int) -> epath.Path:
        return self.folder / str(step)

    def start_save(
        self, step: int, arrays: Mapping[str, jax.Array], facts: dict[str, Any], copy: bool
    ) -> Callable[[], None]:
        """Returns a function that waits for the save. Unless `copy`, arrays in host memory must
        stay as they are until then. All processes call this together."""
        content = {"step": step, **facts, "checksums": checksums(arrays)}
        metadata = stamp("checkpoint", {"content": content, "sha256": _digest(content)})
        context = ocp.Context()
        context.array.saving.use_compression = False  # weights hardly compress
        context.array.saving.ocdbt_target_data_file_size = 2 * _CHUNK_BYTES
        context.array.saving.scoped_storage_options_creator = _chunking
        context.asynchronous.timeout_secs = 24 * 3600  # the watchdog tells slow from stalled
        context.memory.deepcopy_host_arrays = copy
        context.memory.write_concurrent_bytes = max(
            _IN_FLIGHT_BYTES, *(x.nbytes + 1 for x in arrays.values())
        )
        with context:
            return ocp.save_checkpointables_async(
                self.path(step), {"arrays": dict(arrays)}, custom_metadata=metadata
            ).result

    def facts(self, step: int) -> dict[str, Any]:
        with self._reading(step):
            metadata = ocp.checkpointables_metadata(self.path(step)).custom_metadata
        metadata = check_stamp("checkpoint", metadata, self.path(step))
        content = metadata.get("content")
        if _digest(content) != metadata.get("sha256"):
            raise DamagedError(f"{self.path(step)}: its metadata does not match its checksum.")
        assert isinstance(content, dict)
        return content

    def read(self, step: int, shapes: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
        """Some or all of the arrays, not yet verified. A shape with no sharding gives NumPy."""
        wanted = {
            name: shape if shape.sharding else np.broadcast_to(np.float32(0), shape.shape)
            for name, shape in shapes.items()
        }
        with self._reading(step):
            return ocp.load_checkpointables(self.path(step), {"arrays": wanted})["arrays"]

    def verify(self, step: int, arrays: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
        for name, value in checksums(arrays).items():
            if value != facts["checksums"][name]:
                raise DamagedError(f"{self.path(step)}: {name} does not match its checksum.")

    def set_aside(self, step: int) -> epath.Path:
        target = self.folder / f"{step}.damaged-{uuid.uuid4().hex[:6]}"
        if is_remote(target):
            for file in list(_files(self.path(step))):
                copy_file(file, target / file.relative_to(self.path(step)))
            self.delete(step)
        else:
            self.path(step).rename(target)
        return target

    def delete(self, step: int) -> None:
        """It stops being a checkpoint first, so that no half-deleted one is ever restored."""
        path = self.path(step)
        if is_remote(path):
            (path / COMMIT_FILE).unlink()
        else:
            path = path.rename(self.folder / f"{step}.deleting")
        path.rmtree()

    def clear_unfinished(self) -> None:
        """Removes what a killed save or deletion left. Only the run's owner may call this."""
        whole = set(map(str, self._run.steps()))
        for path in self.folder.iterdir() if self.folder.exists() else ():
            unfinished = re.fullmatch(r"\d+(\.deleting|\.orbax-checkpoint-tmp.*)?", path.name)
            if unfinished and path.name not in whole:
                path.rmtree()

    def bytes_written(self, step: int) -> int:
        folders = (path for path in self.folder.iterdir() if path.name.split(".")[0] == str(step))
        return sum(file.stat().length for folder in folders for file in _files(folder))

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        context = ocp.Context()
        context.pytree.loading.partial_load = True
        # Each process reads alone: a failure on one must not leave the others at a barrier.
        context.multiprocessing.active_processes = {jax.process_index()}
        context.multiprocessing.primary_host = jax.process_index()
        try:
            with context:
                yield
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds for a damaged file
            cause = re.split(r" \[|\n", str(error.__cause__ or error))[0][:300]
            if re.search(_NOT_DAMAGE, f"{error} {error.__cause__}"):
                raise OSError(f"{self.path(step)} cannot be read now: {cause}") from error
            raise DamagedError(f"{self.path(step)} cannot be read ({cause}).") from error


def explain_failed_save(path: epath.Path, error: BaseException) -> BaseException:
    cause: BaseException | None = error
    while cause is not None:
        if full := re.search(
            "ENOSPC|EDQUOT|EFBIG|No space left|quota exceeded|File too large", str(cause)
        ):
            return BilmError(
                f"The disk is full ({full[0]}): {path} could not be written. Earlier checkpoints "
                "are whole. Free some space or lower checkpoint.keep, then run the same command."
            )
        cause = cause.__cause__ or cause.__context__
    return error


def _chunking(key: Any, value: Any) -> Any:
    # Chunks must divide an axis evenly, and a vocabulary's size may be prime.
    options = ocp.options.ArrayOptions.Saving.StorageOptions
    return options(chunk_byte_size=_CHUNK_BYTES, shard_axes=(1,)) if value.ndim > 1 else None


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _files(folder: epath.Path) -> Iterator[epath.Path]:
    for parent, _, names in folder.walk():
        yield from (parent / name for name in names if name)
