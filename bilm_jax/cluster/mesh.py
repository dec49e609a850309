"""One mesh axis over all devices. Batch rows, LSTM state and the softmax table divide along it;
all other weights are copied to every device."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bilm_jax.model.compute import Compute

AXIS = "devices"
COPIED = PartitionSpec()
DIVIDED = PartitionSpec(AXIS)
STATE = PartitionSpec(None, AXIS)


def make_mesh(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(sorted(devices, key=lambda d: (d.process_index, d.id))), (AXIS,))


def local_places(mesh: Mesh) -> list[int]:
    """Where this process's devices lie on the axis."""
    return [i for i, device in enumerate(mesh.devices) if device in mesh.local_devices]


def from_local(mesh: Mesh, arrays: Any) -> Any:
    """Arrays divided along their first axis, from this process's part of each."""
    sharding = NamedSharding(mesh, DIVIDED)
    return jax.make_array_from_process_local_data(sharding, arrays)


def to_local(array: jax.Array) -> np.ndarray:
    """The inverse of `from_local`."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([np.asarray(shard.data) for shard in shards])


def copied(mesh: Mesh, array: np.ndarray) -> jax.Array:
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, COPIED), array.__getitem__)


def compute_for(device: Any, precision: str) -> Compute:
    """`auto` is bfloat16 where the hardware multiplies it: TPUs, and GPUs from Ampere on."""
    if precision == "auto":
        capability = str(getattr(device, "compute_capability", "8"))
        old_gpu = capability[0].isdigit() and float(capability) < 8
        precision = "float32" if device.platform == "cpu" or old_gpu else "bfloat16"
    unroll = device.platform == "gpu" and precision == "bfloat16"
    return Compute(precision, accelerator=device.platform != "cpu", unroll=unroll)
