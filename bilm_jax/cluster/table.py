"""How the softmax table lies on the mesh, and how it gets to and from vocabulary order.

Word i is row i // D of device i % D: interleaved, because the low ids are the busy ones.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from bilm_jax.cluster.mesh import AXIS, COPIED, DIVIDED


@dataclass(frozen=True)
class TableLayout:
    mesh: Mesh
    words: int

    @property
    def devices(self) -> int:
        return self.mesh.size

    @property
    def rows(self) -> int:
        """On each device, padding included."""
        return -(-self.words // self.devices)

    def own_ids(self) -> Array:
        """Inside `shard_map`: the word of each row. Padding has ids from `words` on."""
        return jnp.arange(self.rows) * self.devices + lax.axis_index(AXIS)

    def place(self, array: np.ndarray) -> jax.Array:
        """From the host, in vocabulary order."""

        def share(index: tuple[slice, ...] | None) -> np.ndarray:
            own = array[((index and index[0].start) or 0) // self.rows :: self.devices]
            return own if len(own) == self.rows else np.concatenate([own, array[:1]])

        shape = (self.rows * self.devices, *array.shape[1:])
        return jax.make_array_from_callback(shape, NamedSharding(self.mesh, DIVIDED), share)

    def stored_sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """Vocabulary order has no padding, so its columns are what divides evenly."""
        parts = math.gcd(self.devices, shape[1]) if len(shape) > 1 else 1
        if parts == 1:
            return NamedSharding(self.mesh, COPIED)
        mesh = Mesh(self.mesh.devices.reshape(-1, parts), ("copies", "columns"))
        return NamedSharding(mesh, PartitionSpec(None, "columns"))

    def to_stored(self, array: jax.Array) -> jax.Array:
        if self.devices == 1:
            return array
        convert = jax.jit(
            _ordered, static_argnums=0, out_shardings=self.stored_sharding(array.shape)
        )
        return convert(self, array)

    def from_stored(self, array: jax.Array) -> jax.Array:
        sharding = NamedSharding(self.mesh, DIVIDED)
        if self.devices == 1:
            return jax.device_put(array, sharding)
        return jax.jit(_interleaved, static_argnums=0, out_shardings=sharding)(self, array)


def _ordered(layout: TableLayout, array: Array) -> Array:
    shares = array.reshape(layout.devices, layout.rows, *array.shape[1:])
    return shares.swapaxes(0, 1).reshape(array.shape)[: layout.words]


def _interleaved(layout: TableLayout, array: Array) -> Array:
    padding = [(0, layout.rows * layout.devices - layout.words)] + [(0, 0)] * (array.ndim - 1)
    padded = jnp.pad(array, padding)
    shares = padded.reshape(layout.rows, layout.devices, *array.shape[1:]).swapaxes(0, 1)
    return shares.reshape(padded.shape)
