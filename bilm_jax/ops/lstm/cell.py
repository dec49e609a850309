"""What the LSTM implementations share: their types, and the arithmetic between their matmuls."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

TIME_LOOP = "time_loop"
"""The name by which loops over time are found in compiled programs and profiles."""

Activations = Float[Array, "direction time rows dim"]


class Kernels(NamedTuple):
    input: Float[Array, "direction dim gates"]
    recurrent: Float[Array, "direction dim gates"]
    bias: Float[Array, "direction gates"]
    projection: Float[Array, "direction cells dim"] | None


class LSTMState(NamedTuple):
    cell: Float[Array, "direction rows cells"]
    hidden: Float[Array, "direction rows dim"]


def clip(x: Array, limit: float | None) -> Array:
    """A clipped value passes no gradient."""
    return x if limit is None else lax.clamp(-limit, x, limit)


def update_cell(
    gates: Float[Array, "*rows gates"], cell: Float[Array, "*rows cells"], limit: float | None
) -> tuple[Float[Array, "*rows cells"], Float[Array, "*rows cells"]]:
    """The new cell, and the output before its projection."""
    return update_from_parts(jnp.split(gates.astype(jnp.float32), 4, axis=-1), cell, limit)


def update_from_parts(gates: list[Array], cell: Array, limit: float | None) -> tuple[Array, Array]:
    entry, candidate, forget, output = gates
    # As in TensorFlow, the forget gate's bias of 1 is added here and is not stored.
    cell = jax.nn.sigmoid(forget + 1) * cell + jax.nn.sigmoid(entry) * jnp.tanh(candidate)
    cell = clip(cell, limit)
    return cell, jax.nn.sigmoid(output) * jnp.tanh(cell)
