"""Fetching the softmax words that a device needs, and returning their gradients to the owners.

This runs inside `shard_map`. Each device asks once for each distinct word, so traffic follows the
words in use and not the vocabulary. A round carries a fixed number of words between each pair of
devices; all devices agree on the number of rounds, which is one unless the ids are very uneven.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from bilm_jax.parallel.mesh import AXIS
from bilm_jax.parallel.table import TableLayout


class Exchange(NamedTuple):
    layout: TableLayout
    capacity: int
    wanted: Int[Array, " words"]
    """Distinct indices into the whole table, sorted, and so grouped by owner; then padding."""
    bounds: Int[Array, " devices+1"]
    rounds: Array

    @classmethod
    def plan(
        cls, layout: TableLayout, ids: Int[Array, " words"], capacity: int
    ) -> tuple["Exchange", Int[Array, " words"]]:
        """Also returns where each id will be among the fetched words."""
        devices, shard_size = layout.devices, layout.shard_size
        wanted, places = jnp.unique(
            ids % devices * shard_size + ids // devices,
            size=min(len(ids), layout.words),
            fill_value=devices * shard_size,
            return_inverse=True,
        )
        bounds = jnp.searchsorted(
            wanted, jnp.arange(devices + 1) * shard_size, method="compare_all"
        )
        rounds = lax.pmax(-(-jnp.diff(bounds).max() // capacity), AXIS)
        return cls(layout, capacity, wanted, bounds, rounds), places

    def fetch(self, shard: PyTree) -> tuple[PyTree, Array]:
        """Returns the wanted words from each array of `shard`. Also returns the indices that this
        device served from its own shard, sorted, and padded with indices past its end."""
        size, shard_size = len(self.wanted), self.layout.shard_size
        if self.layout.devices == 1:
            return jax.tree.map(lambda x: _take(x, self.wanted), shard), self.wanted

        def one_round(i: Array, so_far: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
            places, asked = self._requests(i)
            fetched = jax.tree.map(
                lambda into, x: into.at[places].set(_swap(_take(x, asked)), mode="drop"),
                so_far[0],
                shard,
            )
            return fetched, so_far[1].at[asked].set(True, mode="drop")

        start = _zeros(shard, size), jnp.zeros(shard_size, bool)
        fetched, served = lax.fori_loop(0, self.rounds, one_round, start)
        most = min(shard_size, size * self.layout.devices)
        return fetched, jnp.flatnonzero(served, size=most, fill_value=shard_size)

    def send_back(self, gradients: PyTree, served: Array) -> PyTree:
        """The gradient of each served word, summed over the devices that used it."""
        if self.layout.devices == 1:
            return gradients
        count = len(served)
        entries = jnp.full(self.layout.shard_size + 1, count).at[served].set(jnp.arange(count))

        def one_round(i: Array, totals: PyTree) -> PyTree:
            places, asked = self._requests(i)  # unused requests carry zeros
            return jax.tree.map(
                lambda total, g: total.at[entries[asked]].add(_swap(_take(g, places)), mode="drop"),
                totals,
                gradients,
            )

        return lax.fori_loop(0, self.rounds, one_round, _zeros(gradients, count))

    def _requests(self, i: Array) -> tuple[Array, Array]:
        """This device's requests, as places in `wanted`, and the words that others ask of it."""
        places = self.bounds[:-1, None] + i * self.capacity + jnp.arange(self.capacity)
        used = places < self.bounds[1:, None]
        asking = jnp.where(
            used, _take(self.wanted, places) % self.layout.shard_size, self.layout.shard_size
        )
        return jnp.where(used, places, len(self.wanted)), _swap(asking)


def _swap(x: Array) -> Array:
    return lax.all_to_all(x, AXIS, 0, 0, tiled=True)


def _take(x: Array, indices: Array) -> Array:
    return x.at[indices].get(mode="fill", fill_value=0)


def _zeros(like: PyTree, words: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((words, *x.shape[1:]), x.dtype), like)
