"""Encoding each distinct word of a batch once, and only as far as it is spelled.

The host sorts a device's distinct words into a few buckets of fixed shape, by length. Words that
find no room spill into a loop that normally runs zero times, so that one compiled program is
right for every batch, on every host.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Integer

from bilm_jax.model.encoder import Encoder
from bilm_jax.ops.compute import Compute
from bilm_jax.text.characters import PADDING, Spellings, columns_needed

_WIDTHS = (7, 10, 14)
_SPILL_CHUNK = 32


class WordBucket(NamedTuple):
    words: int
    columns: int


class PackedWords(NamedTuple):
    buckets: tuple[Integer[Array | np.ndarray, "_words _chars"], ...]
    """Character ids, in the shapes that `plan_buckets` chose."""
    word_at: Int[Array | np.ndarray, "direction time rows"]
    """Each position's word in the concatenated buckets, or past their end if it spilled."""
    spilled: Integer[Array | np.ndarray, "positions chars"]
    spilled_at: Int[Array | np.ndarray, " positions"]
    """The character ids of spilled positions, and those positions; both are padded."""


def plan_buckets(needs: Sequence[np.ndarray], max_characters: int) -> tuple[WordBucket, ...]:
    """Sizes each word-length bucket for the sample batches' mean plus two standard deviations,
    widest first. `needs` has the width of each distinct word, for each sample batch."""
    widths = [max_characters, *(w for w in reversed(_WIDTHS) if w < max_characters)]
    buckets, room = [], 0
    for width, narrower in zip(widths, [*widths[1:], 0], strict=True):
        counts = [np.count_nonzero(need > narrower) for need in needs]
        words = 8 * int(np.ceil((np.mean(counts) + 2 * np.std(counts) - room) / 8))
        if words > 0:
            buckets.append(WordBucket(words, width))
            room += words
    return tuple(buckets)


def pack_words(
    types: np.ndarray, spellings: Spellings, max_characters: int, plan: Sequence[WordBucket]
) -> PackedWords:
    distinct, inverse = np.unique(types.ravel(), return_inverse=True)
    ids = spellings.character_ids(distinct, max_characters)
    need = columns_needed(ids)
    waiting = np.argsort(-need, kind="stable")
    room = sum(bucket.words for bucket in plan)
    rows, buckets, first = np.full(len(distinct), room, np.int32), [], 0
    for words, columns in plan:
        waiting = waiting[need[waiting] <= columns]
        taken, waiting = waiting[:words], waiting[words:]
        rows[taken] = first + np.arange(len(taken))
        buckets.append(_padded(ids[taken, :columns], words, PADDING))
        first += words
    at = np.flatnonzero(rows[inverse] == room).astype(np.int32)
    size = -(-types.size // _SPILL_CHUNK) * _SPILL_CHUNK
    return PackedWords(
        buckets=tuple(buckets),
        word_at=rows[inverse].reshape(types.shape),
        spilled=_padded(ids[inverse[at]], size, PADDING),
        spilled_at=_padded(at, size, types.size),
    )


def encode_packed(
    encoder: Encoder, words: PackedWords, compute: Compute
) -> Float[Array, "*positions dim"]:
    distinct = encoder(*map(jnp.asarray, words.buckets), compute=compute)
    vectors = distinct.at[words.word_at.ravel()].get(mode="fill", fill_value=0)
    vectors = _add_spilled(
        compute, encoder, vectors, jnp.asarray(words.spilled), jnp.asarray(words.spilled_at)
    )
    return vectors.reshape(*words.word_at.shape, -1)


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
    ids: Integer[Array, "words chars"],
    at: Int[Array, " words"],
) -> Float[Array, "positions dim"]:
    ids, at, used = _in_chunks(ids, at, len(vectors))

    def add(i: Array, vectors: Array) -> Array:
        return vectors.at[at[i]].add(encoder(ids[i], compute=compute), mode="drop")

    return lax.fori_loop(0, used, add, vectors)


def _spilled_forward(
    compute: Compute, encoder: Encoder, vectors: Array, ids: Array, at: Array
) -> tuple[Array, tuple[Encoder, Array, Array]]:
    return _add_spilled(compute, encoder, vectors, ids, at), (encoder, ids, at)


def _spilled_backward(
    compute: Compute, saved: tuple[Encoder, Array, Array], dy: Array
) -> tuple[Encoder, Array, None, None]:
    encoder, ids, at = saved
    ids, at, used = _in_chunks(ids, at, len(dy))

    def add(i: Array, total: Encoder) -> Encoder:
        _, pull_back = jax.vjp(lambda e: e(ids[i], compute=compute), encoder)
        (gradient,) = pull_back(dy.at[at[i]].get(mode="fill", fill_value=0))
        return jax.tree.map(jnp.add, total, gradient)

    return lax.fori_loop(0, used, add, jax.tree.map(jnp.zeros_like, encoder)), dy, None, None


_add_spilled.defvjp(_spilled_forward, _spilled_backward)
