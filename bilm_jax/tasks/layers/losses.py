"""The loss of a choice among labels."""

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from bilm_jax.tasks.batches import NO_LABEL


def cross_entropy(
    logits: Float[Array, "*axes labels"], targets: Int[Array, "*axes"]
) -> Float[Array, ""]:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(targets, 0))
    return losses.mean(where=targets != NO_LABEL)
