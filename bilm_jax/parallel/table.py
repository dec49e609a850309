"""How the softmax table is sharded, and how it gets to and from vocabulary order.

With D devices, word i is entry i // D of shard i % D. Interleaving spreads the frequent words,
which have the low ids, over all devices.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from bilm_jax.parallel.mesh import AXIS, REPLICATED, SHARDED


@dataclass(frozen=True)
class TableLayout:
    mesh: Mesh
    words: int

    @property
    def devices(self) -> int:
        return self.mesh.size

    @property
    def shard_size(self) -> int:
        """The number of words on each device, padding included."""
        return -(-self.words // self.devices)

    def own_ids(self) -> Array:
        """Inside `shard_map`, returns this shard's word ids. Padding has ids from `words` on."""
        return jnp.arange(self.shard_size) * self.devices + lax.axis_index(AXIS)

    def place(self, array: np.ndarray) -> jax.Array:
        """Shards a host array that is in vocabulary order."""

        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            own = array[((index and index[0].start) or 0) // self.shard_size :: self.devices]
            return own if len(own) == self.shard_size else np.concatenate([own, array[:1]])

        shape = (self.shard_size * self.devices, *array.shape[1:])
        return jax.make_array_from_callback(shape, NamedSharding(self.mesh, SHARDED), shard)

    def stored_sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """The stored table is unpadded, so the device count may not divide its words. This shards
        the embedding axis instead."""
        parts = math.gcd(self.devices, shape[1]) if len(shape) > 1 else 1
        if parts == 1:
            return NamedSharding(self.mesh, REPLICATED)
        mesh = Mesh(self.mesh.devices.reshape(-1, parts), ("replicas", "columns"))
        return NamedSharding(mesh, PartitionSpec(None, "columns"))

    def to_stored(self, array: jax.Array) -> jax.Array:
        if self.devices == 1:
            return array
        convert = jax.jit(
            _ordered, static_argnums=0, out_shardings=self.stored_sharding(array.shape)
        )
        return convert(self, array)

    def from_stored(self, array: jax.Array) -> jax.Array:
        sharding = NamedSharding(self.mesh, SHARDED)
        if self.devices == 1:
            return jax.device_put(array, sharding)
        return jax.jit(_interleaved, static_argnums=0, out_shardings=sharding)(self, array)


def _ordered(layout: TableLayout, array: Array) -> Array:
    shards = array.reshape(layout.devices, layout.shard_size, *array.shape[1:])
    return shards.swapaxes(0, 1).reshape(array.shape)[: layout.words]


def _interleaved(layout: TableLayout, array: Array) -> Array:
    padding = [(0, layout.shard_size * layout.devices - layout.words)] + [(0, 0)] * (array.ndim - 1)
    padded = jnp.pad(array, padding)
    shards = padded.reshape(layout.shard_size, layout.devices, *array.shape[1:]).swapaxes(0, 1)
    return shards.reshape(padded.shape)
