"""Looking rows up in a small table, for accelerators.

The plain form is `table[ids]`. Its gradient is a scatter, which would serialise on the padding
character. Here the gradient is a matmul.
"""

from functools import partial

import jax
from jaxtyping import Array, Float, Int

from bilm_jax.ops.compute import Compute


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def look_up(
    compute: Compute, table: Float[Array, "entries dim"], ids: Int[Array, "*ids"]
) -> Float[Array, "*ids dim"]:
    return table[ids]


def _forward(compute: Compute, table: Array, ids: Array) -> tuple[Array, tuple[Array, Array]]:
    return table[ids], (table, ids)


def _backward(compute: Compute, saved: tuple[Array, Array], dy: Array) -> tuple[Array, None]:
    table, ids = saved
    one_hot = jax.nn.one_hot(ids.ravel(), len(table))
    return compute.transposed_matmul(one_hot, dy.reshape(ids.size, -1)), None


look_up.defvjp(_forward, _backward)
