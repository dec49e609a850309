"""One mesh axis over all devices. Batch rows, LSTM state and the softmax table are sharded along
it, and all other weights are replicated."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

AXIS = "devices"
REPLICATED = PartitionSpec()
SHARDED = PartitionSpec(AXIS)
SHARDED_BY_ROW = PartitionSpec(None, AXIS)


def make_mesh(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(sorted(devices, key=lambda d: (d.process_index, d.id))), (AXIS,))


def local_indices(mesh: Mesh) -> list[int]:
    """Where this process's devices lie on the axis."""
    return [i for i, device in enumerate(mesh.devices) if device in mesh.local_devices]


def from_local(mesh: Mesh, arrays: PyTree) -> PyTree:
    """Makes global arrays, sharded on their first axis, from this process's part of each."""
    sharding = NamedSharding(mesh, SHARDED)
    return jax.make_array_from_process_local_data(sharding, arrays)


def to_local(array: jax.Array) -> np.ndarray:
    """The inverse of `from_local`."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([np.asarray(shard.data) for shard in shards])


def replicate(mesh: Mesh, array: np.ndarray) -> jax.Array:
    return jax.make_array_from_callback(
        array.shape, NamedSharding(mesh, REPLICATED), array.__getitem__
    )
