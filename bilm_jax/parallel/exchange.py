"""Fetching the softmax words that a device needs, and returning their gradients to the owners.

This runs inside `shard_map`. Each device asks once for each distinct word, so both the traffic and
the owner's update follow the words in use, not the vocabulary.

A round has room for a fixed number of words, which is nearly always enough. If it is not, an owner
ends the round before the first word that finds no room, and further rounds go on from there. So
each word belongs to exactly one round, in which its owner receives its whole gradient. The first
round stands outside any loop, where XLA can overlap it with other work.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Int

from bilm_jax.model.softmax import Softmax
from bilm_jax.parallel.mesh import AXIS
from bilm_jax.parallel.table import TableLayout

T = TypeVar("T")
WordIds = tuple[Int[Array, "..."], ...]
Words = tuple[Softmax, ...]
"""For each array of `WordIds`, a `Softmax` that has those words' weights in their places."""


class Capacity(NamedTuple):
    """The words for which a round has room."""

    message: int
    """Those that one device asks of one owner."""
    served: int
    """The distinct ones that all devices ask of one owner."""


class _Round(NamedTuple):
    """Words are indices into their owner's shard. An index past the end of its array is unused."""

    slots: WordIds
    """Where each of this device's ids stands in the messages, which lie end to end."""
    asked: Int[Array, "devices message"]
    served: Int[Array, " served"]
    """The distinct words in `asked`, sorted."""
    entries: Int[Array, "devices message"]
    """Where each word of `asked` stands in `served`."""
    ends: Int[Array, " devices"]
    """For each owner, the word with which the next round starts."""


class Exchange:
    def __init__(self, layout: TableLayout, capacity: Capacity, ids: WordIds, dtype: str) -> None:
        """The table's rows and their gradients travel in `dtype`, and biases in float32."""
        self._layout = layout
        self._capacity = capacity
        self._dtype = dtype
        self._ids = ids
        devices = layout.devices
        size = layout.shard_size
        flat, self._unravel = ravel_pytree(ids)
        self._words, self._owners = jnp.divmod(flat, devices)
        self._wanted, self._ranks = jnp.unique(
            self._owners * size + self._words,
            size=min(len(flat), layout.words),
            fill_value=devices * size,
            return_inverse=True,
        )
        most = min(len(flat), size)
        self._may_overflow = capacity.message < most or capacity.served < min(size, devices * most)
        self._first = self._plan(jnp.zeros(devices, jnp.int32))

    def wait_with(self, value: T) -> T:
        """Returns `value` once the requests have arrived, and makes the rest of the exchange wait
        for `value`. This is how a caller places the exchange among its own collectives."""
        if self._layout.devices > 1:
            value, self._first = lax.optimization_barrier((value, self._first))
        return value

    def fetch(self, shard: Softmax) -> Words:
        """Returns the words in the dtypes in which they travel, on a lone device too."""
        if self._layout.devices == 1:
            return tuple(self._narrowed(_take(shard, ids)) for ids in self._ids)

        def received(round: _Round) -> Words:
            messages = self._send(_take(shard, round.asked.ravel()))
            return tuple(_take(messages, slots) for slots in round.slots)

        return self._further_rounds(
            lambda words, round: optax.tree.add(words, received(round)), received(self._first)
        )

    def send_back(self, gradients: Words) -> "ServedGradients":
        def summed(round: _Round) -> Softmax:
            messages = _zeros(gradients[0], round.asked.size)
            for slots, part in zip(round.slots, gradients, strict=True):
                messages = _add(messages, slots, part)
            if self._layout.devices == 1:
                return messages
            totals = _zeros(messages, self._capacity.served)
            received = optax.tree.cast(self._send(messages), jnp.float32)
            return _add(totals, round.entries.ravel(), received)

        first = summed(self._first)

        def fold(visit: Callable[[T, Array, Softmax], T], value: T) -> T:
            return self._further_rounds(
                lambda value, round: visit(value, round.served, summed(round)),
                visit(value, self._first.served, first),
            )

        return ServedGradients(fold)

    def _plan(self, starts: Int[Array, " devices"]) -> _Round:
        room, served_room = self._capacity
        size = self._layout.shard_size
        bases = jnp.arange(self._layout.devices) * size
        firsts = jnp.searchsorted(self._wanted, bases + starts, method="compare_all")
        # A request ends with one word too many, which tells the owner where the room ran out.
        places = firsts[:, None] + jnp.arange(room + 1)
        wanted = self._wanted.at[places].get(mode="fill", fill_value=size * len(bases))
        requests = _swap(jnp.minimum(wanted - bases[:, None], size))
        asked = requests[:, :room]
        if len(bases) == 1:  # one device's words are distinct already
            served = asked[0]
            entries = jnp.arange(room)
            end = requests[0, room]
        else:
            served, entries = _distinct(asked.ravel(), size, served_room + 1)
            end = jnp.minimum(served[-1], requests[:, room].min())
            served = served[:-1]
        ends = lax.all_gather(end, AXIS)
        owners = self._owners
        words = self._words
        included = (starts[owners] <= words) & (words < ends[owners])
        slots = jnp.where(included, owners * room + self._ranks - firsts[owners], asked.size)
        served = jnp.where(served < end, served, size)
        return _Round(self._unravel(slots), asked, served, entries.reshape(asked.shape), ends)

    def _further_rounds(self, visit: Callable[[T, _Round], T], value: T) -> T:
        """Every device knows every owner's end, so all run the same number of rounds."""

        def unfinished(carry: tuple[Array, T]) -> Array:
            return carry[0].min() < self._layout.shard_size

        def another(carry: tuple[Array, T]) -> tuple[Array, T]:
            round = self._plan(carry[0])
            return round.ends, visit(carry[1], round)

        if not self._may_overflow:
            return value
        return lax.while_loop(unfinished, another, (self._first.ends, value))[1]

    def _send(self, messages: Softmax) -> Softmax:
        return jax.tree.map(_swap, self._narrowed(messages))

    def _narrowed(self, words: Softmax) -> Softmax:
        return jax.tree.map(
            lambda x: x.astype(self._dtype) if x.ndim > words.bias.ndim else x, words
        )


class ServedGradients(NamedTuple):
    """The gradient of this device's shard, summed over all devices."""

    fold: Callable
    """`fold(visit, value)` replaces `value` by `visit(value, words, gradients)` for each round.
    `words` are indices into the shard, of which those past its end are padding."""


def _distinct(words: Array, largest: int, room: int) -> tuple[Array, Array]:
    """Returns the first `room` distinct words in order, padded with `largest`, and each word's
    rank. `jnp.unique` would sort them, which a GPU is slow to compile."""
    is_present = jnp.zeros(largest + 1, jnp.int32).at[words].set(1)
    ranks = is_present.cumsum()[words] - 1
    return jnp.full(room, largest).at[ranks].set(words, mode="drop"), ranks


def _swap(x: Array) -> Array:
    return lax.all_to_all(x, AXIS, 0, 0, tiled=True)


def _take(words: Softmax, indices: Array) -> Softmax:
    return jax.tree.map(lambda x: x.at[indices].get(mode="fill", fill_value=0), words)


def _add(totals: Softmax, indices: Array, words: Softmax) -> Softmax:
    return jax.tree.map(lambda total, x: total.at[indices].add(x, mode="drop"), totals, words)


def _zeros(like: Softmax, words: int) -> Softmax:
    axes = like.bias.ndim
    return jax.tree.map(lambda x: jnp.zeros((words, *x.shape[axes:]), x.dtype), like)
