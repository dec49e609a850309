"""A run's Orbax checkpoints: named arrays, with a format version and checksums.

Orbax by itself reads flipped bits without complaint, so every restore is checked. Only what
was read and found wrong counts as damage: a failure to read proves nothing.
"""

import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp
from orbax.checkpoint._src.futures.synchronization import OperationIdGenerator
from pydantic import TypeAdapter, ValidationError

from bilm_jax.errors import BilmError, DamagedError, UnavailableError
from bilm_jax.io.manifests import check_stamp, digest, stamp
from bilm_jax.io.paths import copy_file, file_sizes, is_remote, list_folder, read_file
from bilm_jax.io.retries import causes, first_line, retried, tensorstore_status, transient_cause
from bilm_jax.runs.checksums import checksums
from bilm_jax.runs.run import COMMIT_FILE, Run
from bilm_jax.runtime.processes import gather

_CHUNK_BYTES = 32 << 20
_IN_FLIGHT_BYTES = 1 << 30
_DAMAGE_STATUSES = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE")  # corrupt, missing, truncated
_OBJECT = TypeAdapter(dict[str, Any])


class Checkpoints:
    def __init__(self, run: Run) -> None:
        self._run, self.folder = run, run.checkpoints

    def path(self, step: int) -> epath.Path:
        return self.folder / str(step)

    def start_save(
        self, step: int, arrays: Mapping[str, jax.Array], metadata: Mapping[str, Any], copy: bool
    ) -> Callable[[], None]:
        """Returns a function that waits for the save. With `copy`, the arrays are copied on their
        devices, and go to the host in the background. All processes call this together."""
        content = {"step": step, **metadata, "checksums": checksums(arrays)}
        stamped = stamp("checkpoint", {"content": content, "sha256": digest(content)})
        context = ocp.Context()
        context.array.saving.use_compression = False  # weights hardly compress
        context.array.saving.ocdbt_target_data_file_size = 2 * _CHUNK_BYTES
        context.array.saving.scoped_storage_options_creator = _chunking
        context.asynchronous.timeout_secs = 24 * 3600  # the watchdog tells slow from stalled
        context.memory.copy_device_arrays_for_async_transfer = copy
        context.memory.write_concurrent_bytes = max(
            _IN_FLIGHT_BYTES, *(x.nbytes + 1 for x in arrays.values())
        )
        _align_operation_ids()
        with context:
            return ocp.save_checkpointables_async(
                self.path(step), {"arrays": dict(arrays)}, custom_metadata=stamped
            ).result

    def metadata(self, step: int) -> dict[str, Any]:
        stored = self._read_json(step, "_CHECKPOINT_METADATA").get("custom_metadata")
        stamped = check_stamp("checkpoint", stored, self.path(step))
        content = stamped.get("content")
        if digest(content) != stamped.get("sha256"):
            raise DamagedError(f"{self.path(step)}: its metadata does not match its checksum.")
        assert isinstance(content, dict)
        return content

    def read(self, step: int, shapes: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        """Returns the arrays in `shapes`, unverified. A shape with no sharding gives NumPy."""
        wanted = {
            name: shape if shape.sharding else np.broadcast_to(np.float32(0), shape.shape)
            for name, shape in shapes.items()
        }
        index = self._read_json(step, "arrays/_METADATA").get("tree_metadata", {})
        if missing := [name for name in wanted if str((name,)) not in index]:
            raise DamagedError(f"{self.path(step)} has no array {missing[0]}.")
        return self._load(step, wanted)

    def verify(
        self, step: int, arrays: Mapping[str, jax.Array], expected: Mapping[str, int]
    ) -> None:
        for name, value in checksums(arrays).items():
            if value != expected[name]:
                raise DamagedError(f"{self.path(step)}: {name} does not match its checksum.")

    def set_aside(self, step: int) -> epath.Path:
        target = self.folder / f"{step}.damaged-{uuid.uuid4().hex[:6]}"
        if is_remote(target):
            for name in file_sizes(self.path(step)):
                copy_file(self.path(step) / name, target / name)
            self.delete(step)
        else:
            self.path(step).rename(target)
        return target

    def delete(self, step: int) -> None:
        """Unmarks the checkpoint before deleting it, so that no half-deleted one is restored."""
        path = self.path(step)
        if is_remote(path):
            retried((path / COMMIT_FILE).unlink)(missing_ok=True)
        else:
            path = path.rename(self.folder / f"{step}.deleting")
        retried(path.rmtree)()

    def clear_unfinished(self) -> None:
        """Removes what a killed save or deletion left. Only the run's owner may call this."""
        whole = set(map(str, self._run.steps()))
        for path in list_folder(self.folder):
            unfinished = re.fullmatch(r"\d+(\.deleting|\.orbax-checkpoint-tmp.*)?", path.name)
            if unfinished and path.name not in whole:
                retried(path.rmtree)()

    def bytes_written(self, step: int) -> int:
        folders = (x for x in list_folder(self.folder) if x.name.split(".")[0] == str(step))
        return sum(sum(file_sizes(folder).values()) for folder in folders)

    def _read_json(self, step: int, name: str) -> dict[str, Any]:
        """Orbax does not tell a damaged metadata file from one that it cannot reach."""
        try:
            stored = read_file(self.path(step) / name)
        except FileNotFoundError:
            raise DamagedError(f"{self.path(step)} has lost its file {name}.") from None
        try:
            return _OBJECT.validate_json(stored)
        except ValidationError:
            raise DamagedError(f"{self.path(step)}: {name} is not a JSON object.") from None

    @retried
    def _load(self, step: int, wanted: Mapping[str, object]) -> dict[str, jax.Array]:
        context = ocp.Context()
        context.pytree.loading.partial_load = True
        # Each process reads alone: a failure on one must not leave the others at a barrier.
        # Orbax numbers processes as the coordinator does, which on TPUs is not as JAX does.
        context.multiprocessing.active_processes = {ocp.multihost.process_index()}
        context.multiprocessing.primary_host = ocp.multihost.process_index()
        try:
            with context:
                return ocp.load_checkpointables(self.path(step), {"arrays": wanted})["arrays"]
        except (KeyError, ValueError) as error:  # Orbax wraps every failure in one of these
            for cause in causes(error):
                # TensorStore gives no status for bytes that it has read and cannot decode.
                if tensorstore_status(cause) in _DAMAGE_STATUSES or "Error decoding" in str(cause):
                    problem = f"{self.path(step)} cannot be read ({first_line(cause)})."
                    raise DamagedError(problem) from None
                no_arrays = isinstance(error, KeyError) and error.__cause__ is None
                if no_arrays or isinstance(cause, FileNotFoundError | NotADirectoryError):
                    # The metadata was there a moment ago, so Orbax has hidden another error.
                    raise OSError(first_line(cause)) from None
            raise


def explain_failed_save(path: epath.Path, error: BaseException) -> BaseException:
    for cause in causes(error):
        if full := re.search(
            "ENOSPC|EDQUOT|EFBIG|No space left|quota exceeded|File too large", str(cause)
        ):
            return BilmError(
                f"The disk is full ({full[0]}): {path} could not be written. Earlier checkpoints "
                "are whole. Free some space or lower checkpoint.keep, then run the same command."
            )
    if transient := transient_cause(error):
        return UnavailableError(
            f"{path} could not be written ({first_line(transient)}). Earlier checkpoints are whole."
        )
    return error


def _align_operation_ids() -> None:
    """Orbax names a save's barriers by a count of the process's saves and loads, which is higher
    on a process that had to retry a load."""
    own = int(OperationIdGenerator.get_current_operation_id())
    for _ in range(max(gather(own)) - own):
        OperationIdGenerator.next_operation_id()


def _chunking(key: jax.tree_util.KeyPath, value: jax.Array) -> object:
    # Chunks must divide an axis evenly, and a vocabulary's size may be prime.
    options = ocp.options.ArrayOptions.Saving.StorageOptions
    return options(chunk_byte_size=_CHUNK_BYTES, shard_axes=(1,)) if value.ndim > 1 else None
