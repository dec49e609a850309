"""The character CNN as one matmul for all filters, which skips the padding.

The plain form is `plain_convolutions` in `model/encoder.py`. Its gradient stores and rereads every
response, and here only each channel's winning position is kept.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Integer

from bilm_jax.config.schema import EncoderConfig
from bilm_jax.ops.compute import Compute, unmerged
from bilm_jax.ops.lookup import look_up
from bilm_jax.text.characters import PADDING

_Saved = tuple[Array, Array, Array, Array]


def pool_all_filters_at_once(
    config: EncoderConfig,
    compute: Compute,
    characters: Float[Array, "characters dim"],
    kernels: Sequence[Float[Array, "_width dim _channels"]],
    buckets: Sequence[Integer[Array, "_words _chars"]],
) -> Float[Array, "words channels"]:
    """All windows of pure padding are alike, so a word is read only through its first."""
    # The narrower filters are extended with zeros.
    padded = [jnp.pad(k, ((0, config.widest - len(k)), (0, 0), (0, 0))) for k in kernels]
    kernel = jnp.concatenate(padded, axis=-1).reshape(-1, config.channels)
    widths, channels = np.array(config.filters).T
    valid = np.repeat(config.max_characters - widths + 1, channels)

    def pooled(ids: Array) -> Array:
        columns = ids.shape[1]
        ids = ids.T.astype(jnp.int32)
        needed = jnp.minimum((ids != PADDING).sum(axis=0).max() + 1, columns)
        ids = jnp.pad(ids, ((0, config.widest - 1), (0, 0)), constant_values=PADDING)
        embedded = look_up(compute, characters, ids) if compute.accelerator else characters[ids]
        windows = jnp.concatenate([embedded[i : i + columns] for i in range(config.widest)], -1)
        return max_over_windows(compute, windows, kernel, jnp.asarray(valid), needed)

    return jnp.concatenate([pooled(ids) for ids in buckets])


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def max_over_windows(
    compute: Compute,
    windows: Float[Array, "chars words window"],
    kernel: Float[Array, "window channels"],
    valid: Int[Array, " channels"],
    needed: Int[Array, ""],
) -> Float[Array, "words channels"]:
    """Each channel's largest response in its first `valid` positions. Positions from `needed`
    on only repeat earlier ones, and may be skipped."""
    return _forward(compute, windows, kernel, valid, needed)[0]


def _forward(
    compute: Compute, windows: Array, kernel: Array, valid: Array, needed: Array
) -> tuple[Array, _Saved]:
    windows = compute.cast(windows)
    kernel = compute.cast(kernel)
    columns, words, _ = windows.shape
    if compute.accelerator:
        responses = _responses(compute, windows.reshape(columns * words, -1), kernel)
        allowed = jnp.arange(columns)[:, None, None] < valid
        responses = jnp.where(allowed, responses.reshape(columns, words, -1), -jnp.inf)
        winner = lax.argmax(responses, 0, jnp.int16)
        return responses.max(0).astype(jnp.float32), (windows, kernel, winner, needed)

    def visit(position: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        best, winner = so_far
        response = jnp.where(position < valid, compute.matmul(windows[position], kernel), -jnp.inf)
        best = jnp.maximum(best, response)
        return best, jnp.where(response == best, position.astype(jnp.int16), winner)

    shape = (words, kernel.shape[1])
    start = jnp.full(shape, -jnp.inf, jnp.float32), jnp.zeros(shape, jnp.int16)
    best, winner = lax.fori_loop(0, needed, visit, start)
    return best, (windows, kernel, winner, needed)


def _responses(compute: Compute, windows: Array, kernel: Array) -> Array:
    """An accelerator's time goes to writing and reading these. Rounded to bfloat16, they would
    pick other winners. float16 rounds an eighth as much, which is less than the operands were."""
    if compute.has_float16 and compute.dtype == "bfloat16":
        return jnp.matmul(*unmerged(windows.astype(jnp.float16), kernel.astype(jnp.float16)))
    return compute.matmul(windows, kernel)


def _backward(compute: Compute, saved: _Saved, d_best: Array) -> tuple[Array, Array, None, None]:
    windows, kernel, winner, needed = saved
    columns, words, _ = windows.shape
    if compute.accelerator:
        won = winner == jnp.arange(columns)[:, None, None]
        d_responses = jnp.where(won, compute.cast(d_best), 0).reshape(columns * words, -1)
        d_responses, kernel = unmerged(d_responses, kernel)
        d_windows = compute.matmul(d_responses, kernel.T).reshape(windows.shape)
        d_kernel = compute.transposed_matmul(windows.reshape(columns * words, -1), d_responses)
        return d_windows, d_kernel, None, None

    def visit(position: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        d_windows, d_kernel = so_far
        d_response = jnp.where(winner == position, d_best, 0)
        return (
            d_windows.at[position].set(compute.matmul_by_transpose(d_response, kernel)),
            d_kernel + compute.transposed_matmul(windows[position], d_response),
        )

    start = jnp.zeros(windows.shape, jnp.float32), jnp.zeros(kernel.shape, jnp.float32)
    d_windows, d_kernel = lax.fori_loop(0, needed, visit, start)
    return d_windows, d_kernel, None, None


max_over_windows.defvjp(_forward, _backward)
