"""How gradients change the dense weights, and the rows of the softmax that a step used.

An optimiser's state is a dict of trees shaped like the weights, under the names that checkpoints
give them. It holds no counter: whatever depends on time is a function of the step.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from bilm_jax.config.schema import OptimizerConfig

Slots = dict[str, Any]


def rate_factor(config: OptimizerConfig, step: Array) -> Any:
    """Both learning rates are multiplied by this: a linear rise, times a linear fall."""
    factor: Any = 1.0
    if warmup := config.warmup_steps:
        factor *= optax.linear_schedule(0.0, 1.0, warmup)(step + 1)
    if config.decay_to < 1:
        assert config.decay_steps, "a run fixes the decay's length when it is made"
        factor *= optax.linear_schedule(1.0, config.decay_to, config.decay_steps)(step)
    return factor


def dense_slots(config: OptimizerConfig, weights: Any) -> Slots:
    if config.name == "adagrad":
        return {"accumulators": optax.tree.full_like(weights, config.initial_accumulator)}
    return {kind: optax.tree.zeros_like(weights) for kind in ("means", "variances")}


def table_slots(config: OptimizerConfig, rows: Any) -> Slots:
    if config.name == "adagrad":
        return dense_slots(config, rows)
    start = jax.tree.map(lambda x: jnp.full(len(x), config.initial_accumulator), rows)
    return {"accumulators": start}


def update_dense(
    config: OptimizerConfig, factor: Any, count: Array, gradients: Any, weights: Any, slots: Slots
) -> tuple[Any, Slots]:
    """`count` is the number of earlier updates."""
    if config.name == "adagrad":
        directions, slots = _adagrad(gradients, slots)
    else:
        before = optax.ScaleByAdamState(count, slots["means"], slots["variances"])
        directions, after = optax.scale_by_adam(*config.betas).update(gradients, before)
        slots = {"means": after.mu, "variances": after.nu}
    return _descend(weights, directions, config.learning_rate * factor), slots


def update_rows(
    config: OptimizerConfig, factor: Any, gradients: Any, rows: Any, slots: Slots
) -> tuple[Any, Slots]:
    """Rows that a step does not use stay as they are, so there is no momentum. Beside Adam, a row
    has one accumulator, of its mean squared gradient, which forgets a little at each use."""
    if config.name == "adagrad":
        directions, slots = _adagrad(gradients, slots)
    else:
        totals = jax.tree.map(
            lambda total, g: config.table_memory * total + (g**2).reshape(len(g), -1).mean(axis=1),
            slots["accumulators"],
            gradients,
        )
        directions = jax.tree.map(
            lambda g, total: (g.T * jax.lax.rsqrt(total + 1e-30)).T, gradients, totals
        )
        slots = {"accumulators": totals}
    rate = config.table_learning_rate or config.learning_rate
    return _descend(rows, directions, rate * factor), slots


def _adagrad(gradients: Any, slots: Slots) -> tuple[Any, Slots]:
    before = optax.ScaleByRssState(slots["accumulators"])
    directions, after = optax.scale_by_rss(eps=0.0).update(gradients, before)
    return directions, {"accumulators": after.sum_of_squares}


def _descend(weights: Any, directions: Any, rate: Any) -> Any:
    return optax.apply_updates(weights, optax.tree.scale(-rate, directions))
