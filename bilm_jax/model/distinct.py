"""Encoding each distinct word of a batch once, and only as far as it is spelled.

The host sorts a device's distinct words into a few groups of fixed shape, by length. Words that
find no room spill into a loop that normally runs zero times, so that one compiled program is
right for every batch, on every host.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from bilm_jax.model.compute import Compute
from bilm_jax.model.encoder import Encoder
from bilm_jax.text.characters import PADDING, Spellings, columns_needed

_WIDTHS = (7, 10, 14)
_SPILL_CHUNK = 32


class Group(NamedTuple):
    words: int
    columns: int


class PackedWords(NamedTuple):
    groups: tuple[Any, ...]
    """Character ids, in the shapes that `plan_groups` chose."""
    index: Any
    """For each position, its word's row in the joined groups; past their end if it spilled."""
    spilled: Any
    spilled_at: Any
    """The character ids of spilled positions, and those positions; both are padded."""


def plan_groups(needs: Sequence[np.ndarray], max_characters: int) -> tuple[Group, ...]:
    """Groups, widest first, that hold nearly every batch like some samples. `needs` has, for each
    sample, the columns that its distinct words need."""
    widths = [max_characters, *(w for w in reversed(_WIDTHS) if w < max_characters)]
    groups, room = [], 0
    for width, narrower in zip(widths, [*widths[1:], 0], strict=True):
        counts = [np.count_nonzero(need > narrower) for need in needs]
        words = 8 * int(np.ceil((np.mean(counts) + 2 * np.std(counts) - room) / 8))
        if words > 0:
            groups.append(Group(words, width))
            room += words
    return tuple(groups)


def pack_words(
    types: np.ndarray, spellings: Spellings, max_characters: int, plan: Sequence[Group]
) -> PackedWords:
    distinct, inverse = np.unique(types.ravel(), return_inverse=True)
    ids = spellings.character_ids(distinct, max_characters)
    need = columns_needed(ids)
    waiting = np.argsort(-need, kind="stable")
    room = sum(group.words for group in plan)
    rows, groups, first = np.full(len(distinct), room, np.int32), [], 0
    for words, columns in plan:
        waiting = waiting[need[waiting] <= columns]
        taken, waiting = waiting[:words], waiting[words:]
        rows[taken] = first + np.arange(len(taken))
        groups.append(_padded(ids[taken, :columns], words, PADDING))
        first += words
    at = np.flatnonzero(rows[inverse] == room).astype(np.int32)
    size = -(-types.size // _SPILL_CHUNK) * _SPILL_CHUNK
    return PackedWords(
        groups=tuple(groups),
        index=rows[inverse].reshape(types.shape),
        spilled=_padded(ids[inverse[at]], size, PADDING),
        spilled_at=_padded(at, size, types.size),
    )


def encode_packed(
    encoder: Encoder, words: PackedWords, compute: Compute
) -> Float[Array, "*positions dim"]:
    distinct = encoder(*words.groups, compute=compute)
    vectors = distinct.at[words.index.ravel()].get(mode="fill", fill_value=0)
    vectors = _add_spilled(compute, encoder, vectors, words.spilled, words.spilled_at)
    return vectors.reshape(*words.index.shape, -1)


def _padded(values: np.ndarray, size: int, filler: int) -> np.ndarray:
    padded = np.full((size, *values.shape[1:]), filler, values.dtype)
    padded[: len(values)] = values
    return padded


def _in_chunks(ids: Array, at: Array, positions: int) -> tuple[Array, Array, Array]:
    at = at.reshape(-1, _SPILL_CHUNK)
    return ids.reshape(*at.shape, -1), at, (at[:, 0] < positions).sum()


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _add_spilled(
    compute: Compute,
    encoder: Encoder,
    vectors: Float[Array, "positions dim"],
    ids: Int[Array, "words chars"],
    at: Int[Array, " words"],
) -> Float[Array, "positions dim"]:
    ids, at, used = _in_chunks(ids, at, len(vectors))

    def add(i: Array, vectors: Array) -> Array:
        return vectors.at[at[i]].add(encoder(ids[i], compute=compute), mode="drop")

    return lax.fori_loop(0, used, add, vectors)


def _spilled_forward(
    compute: Compute, encoder: Encoder, vectors: Array, ids: Array, at: Array
) -> tuple[Array, Any]:
    return _add_spilled(compute, encoder, vectors, ids, at), (encoder, ids, at)


def _spilled_backward(compute: Compute, saved: Any, dy: Array) -> tuple[Encoder, Array, None, None]:
    encoder, ids, at = saved
    ids, at, used = _in_chunks(ids, at, len(dy))

    def add(i: Array, total: Encoder) -> Encoder:
        _, pull_back = jax.vjp(lambda e: e(ids[i], compute=compute), encoder)
        (gradient,) = pull_back(dy.at[at[i]].get(mode="fill", fill_value=0))
        return jax.tree.map(jnp.add, total, gradient)

    return lax.fori_loop(0, used, add, jax.tree.map(jnp.zeros_like, encoder)), dy, None, None


_add_spilled.defvjp(_spilled_forward, _spilled_backward)
