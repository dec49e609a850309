"""A device's gradient as the sum over its microbatches, of which one is in memory at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from bilm_jax.model.bilm import State
from bilm_jax.training.batches import Batch

Gradient = Callable[[Any, State, Batch], tuple[Any, tuple[Array, State]]]
"""From the weights, a microbatch's state and the microbatch, to gradients, losses and state."""


def accumulate(
    gradient: Gradient, weights: Any, lstm: State, batches: Batch
) -> tuple[Any, Array, State]:
    """The first axis of `batches` runs over microbatches, which take the rows in order."""
    if (count := len(batches.step)) == 1:
        gradients, (losses, lstm) = gradient(weights, lstm, jax.tree.map(lambda x: x[0], batches))
        return gradients, losses, lstm

    def add(totals: Any, inputs: tuple[State, Batch]) -> tuple[Any, State]:
        gradients, (losses, state) = gradient(weights, *inputs)
        return optax.tree.add(totals, (gradients, losses)), state

    states = jax.tree.map(lambda x: x.reshape(2, count, -1, x.shape[-1]).swapaxes(0, 1), lstm)
    zeros = optax.tree.zeros_like(weights), jnp.zeros(2)
    (gradients, losses), states = lax.scan(add, zeros, (states, batches))
    lstm = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(2, -1, x.shape[-1]), states)
    return gradients, losses, lstm
