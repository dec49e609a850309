"""What an optimiser provides, and how its updates are applied."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import optax
from jaxtyping import Array

Weights = TypeVar("Weights")
Shapes = Mapping[str, tuple[int, ...]]


class Optimizer(NamedTuple):
    """Two Optax transformations that turn gradients into directions, before the learning rate.

    A state may be any pytree of arrays. Checkpoints name each array by its path in that tree.
    """

    dense: optax.GradientTransformation
    """For all weights but the softmax. It sees a dict of whole arrays by their stored names,
    however they are sharded. `update` may take `count`, the number of earlier steps."""
    table: optax.GradientTransformation
    """For the softmax. `update` sees only the words that a step used, so the state must consist of
    trees shaped like the softmax, whose arrays have the word as their first axis."""
    flops: Callable[[Shapes, int], int] = lambda shapes, devices: 0
    """The matmul FLOPs of the busiest device, for dense weights of these shapes."""
    traffic: Callable[[Shapes, int], list[int]] = lambda shapes, devices: []
    """The bytes of a device's operand in each all-to-all that `dense` needs."""


def descend(
    transformation: optax.GradientTransformation,
    gradients: Weights,
    weights: Weights,
    state: optax.OptState,
    rate: Array | float,
    count: Array,
) -> tuple[Weights, optax.OptState]:
    update = optax.with_extra_args_support(transformation).update
    directions, state = update(gradients, state, weights, count=count)
    return optax.apply_updates(weights, optax.tree.scale(-rate, directions)), state
