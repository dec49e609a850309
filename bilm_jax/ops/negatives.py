"""The logsumexp over a draw's negatives, for accelerators, whose time goes to moving the logits.

The plain form is `plain_losses` in `model/softmax.py`. It reads float32 logits three times.
Here they are stored in the matmul's precision, and each of the two passes reads them once.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from bilm_jax.ops.compute import Compute

Ids = tuple[Int[Array, "*draws words"], Int[Array, "*draws negatives"]]
_ShiftedSum = tuple[Array, Array]
"""`(shift, total)` stands for `total * exp(shift)`."""
_Saved = tuple[Array, Array, Array, Array, Ids, Array]

_LOWEST = np.finfo(np.float32).min  # finite, so that the difference of two masked logits is 0


def losses_from_rounded_logits(
    compute: Compute,
    true: Float[Array, "*draws words"],
    hidden: Float[Array, "*draws words dim"],
    table: Float[Array, "*draws negatives dim"],
    offsets: Float[Array, "*draws negatives"],
    ids: Ids,
) -> Float[Array, "*draws words"]:
    return jax.nn.softplus(logsumexp_of_negatives(compute, hidden, table, offsets, ids) - true)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def logsumexp_of_negatives(
    compute: Compute,
    hidden: Float[Array, "*draws words dim"],
    table: Float[Array, "*draws negatives dim"],
    offsets: Float[Array, "*draws negatives"],
    ids: Ids,
) -> Float[Array, "*draws words"]:
    """The logits are `hidden @ table.T + offsets`. `ids` are those of the targets and of the
    negatives, and a negative that is the word's target is left out."""
    return _forward(compute, hidden, table, offsets, ids)[0]


def _logits(products: Array, offsets: Array, ids: Ids) -> Array:
    targets, negatives = ids
    is_target = targets[..., None] == negatives[..., None, :]
    return jnp.where(is_target, _LOWEST, products + offsets[..., None, :])


def _add(one: _ShiftedSum, other: _ShiftedSum) -> _ShiftedSum:
    """The online softmax of Milakov and Gimelshein (2018), which needs no pass for the maximum."""
    ratio = jnp.exp(-jnp.abs(one[0] - other[0]))
    total = jnp.where(one[0] > other[0], one[1] + ratio * other[1], ratio * one[1] + other[1])
    return jnp.maximum(one[0], other[0]), total


def _forward(
    compute: Compute, hidden: Array, table: Array, offsets: Array, ids: Ids
) -> tuple[Array, _Saved]:
    hidden = compute.cast(hidden)
    table = compute.cast(table)
    products = compute.rounded_matmul(hidden, table.mT)
    logits = _logits(products, offsets, ids)
    nothing = _LOWEST, np.float32(0)
    shift, total = lax.reduce((logits, jnp.ones_like(logits)), nothing, _add, [logits.ndim - 1])
    result = shift + jnp.log(total)
    return result, (hidden, table, products, offsets, ids, result)


def _backward(compute: Compute, saved: _Saved, d_result: Array) -> tuple[Array, Array, Array, None]:
    # The barrier stops XLA from keeping the forward pass's float32 logits for this one.
    hidden, table, products, offsets, ids, result = lax.optimization_barrier(saved)
    d_logits = jnp.exp(_logits(products, offsets, ids) - result[..., None]) * d_result[..., None]
    d_products = compute.cast(d_logits)
    d_table = compute.transposed_matmul(d_products, hidden)
    return compute.matmul(d_products, table), d_table, d_logits.sum(axis=-2), None


logsumexp_of_negatives.defvjp(_forward, _backward)
