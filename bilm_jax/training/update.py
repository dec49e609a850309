"""From reduced gradients to new weights: freeze, clip, and apply the optimiser or skip the step."""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from bilm_jax.config.schema import Config
from bilm_jax.optim import build_optimizer
from bilm_jax.optim.optimizer import descend
from bilm_jax.optim.schedule import rate_factor
from bilm_jax.parallel.mesh import AXIS
from bilm_jax.training.objective import Losses, Weights
from bilm_jax.training.state import TrainState


def update(
    config: Config,
    state: TrainState,
    step: Int[Array, ""],
    gradients: Weights,
    served: Int[Array, " words"],
    losses: Losses,
) -> tuple[TrainState, Float[Array, ""]]:
    """Returns the new state, and the gradient norm before clipping. The softmax's gradient has
    only the words in `served`, which are indices into this device's shard."""
    settings, (d_model, d_served) = config.optimizer, gradients
    if frozen_steps := config.train.softmax_only_steps or 0:
        d_model = jax.tree.map(lambda g: g * (step >= frozen_steps), d_model)
    squares = [optax.tree.norm(part, squared=True) for part in (d_model, d_served)]
    norm = jnp.sqrt(squares[0] + lax.psum(squares[1], AXIS))
    finite = jnp.isfinite(norm) & jnp.isfinite(losses).all()
    scale = jnp.minimum(1.0, (settings.clip_norm or jnp.inf) / norm)
    d_model, d_served = optax.tree.scale(scale, (d_model, d_served))

    optimizer, factor = build_optimizer(settings), rate_factor(settings, step)
    old = state.model, state.model_optimizer
    count = jnp.maximum(step - frozen_steps, 0)
    new = descend(optimizer.dense, d_model, *old, settings.learning_rate * factor, count)
    model, model_optimizer = optax.tree.where(finite, new, old)

    shard = state.softmax, state.softmax_optimizer
    before = jax.tree.map(lambda x: x.at[served].get(mode="clip"), shard)
    rate = (settings.table_learning_rate or settings.learning_rate) * factor
    after = descend(optimizer.table, d_served, before[0], before[1], rate, step)
    # The barrier makes XLA finish reading the shard first, so that it can write in place.
    after = lax.optimization_barrier(optax.tree.where(finite, after, before))
    softmax, softmax_optimizer = jax.tree.map(
        lambda x, words: x.at[served].set(words, mode="drop"), shard, after
    )
    return TrainState(model, model_optimizer, softmax, softmax_optimizer, state.lstm), norm
