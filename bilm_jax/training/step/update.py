"""From reduced gradients to new weights: freeze, clip, and apply the optimiser or skip the step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from bilm_jax.config.schema import Config
from bilm_jax.model.bilm import BiLM
from bilm_jax.model.softmax import Softmax
from bilm_jax.model.weights import named_arrays
from bilm_jax.optim import build_optimizer
from bilm_jax.optim.optimizer import descend
from bilm_jax.optim.schedule import rate_factor
from bilm_jax.parallel.dense import DenseLayout
from bilm_jax.parallel.exchange import ServedGradients
from bilm_jax.parallel.mesh import AXIS
from bilm_jax.training.step.objective import Losses
from bilm_jax.training.step.state import TrainState

_Shard = tuple[Softmax, optax.OptState]


class Clip(NamedTuple):
    """What all devices have agreed to do with a step's gradients."""

    step: Int[Array, ""]
    norm: Float[Array, ""]
    dense_scale: Float[Array, ""]
    softmax_scale: Float[Array, ""]
    finite: Bool[Array, ""]


def clip(
    config: Config,
    dense: DenseLayout,
    step: Int[Array, ""],
    d_model: BiLM,
    d_softmax: ServedGradients,
    losses: Losses,
) -> Clip:
    """Takes the global norm of the gradients of all the weights that learn in this step."""
    learns = step >= (config.train.softmax_only_steps or 0)
    squares = d_softmax.fold(
        lambda total, words, gradients: total + optax.tree.norm(gradients, squared=True),
        dense.own_squares(d_model) * learns,
    )
    norm = jnp.sqrt(lax.psum(squares, AXIS))
    scale = jnp.minimum(1.0, (config.optimizer.clip_norm or jnp.inf) / norm)
    return Clip(step, norm, scale * learns, scale, jnp.isfinite(norm) & jnp.isfinite(losses).all())


def dense_rate(config: Config, step: Int[Array, ""]) -> Float[Array, ""]:
    return jnp.asarray(config.optimizer.learning_rate * rate_factor(config.optimizer, step))


def update_dense(config: Config, state: TrainState, d_model: BiLM, clip: Clip) -> TrainState:
    settings, old = config.optimizer, (named_arrays(state.model), state.model_optimizer)
    rate = dense_rate(config, clip.step)
    count = jnp.maximum(clip.step - (config.train.softmax_only_steps or 0), 0)
    gradients = optax.tree.scale(clip.dense_scale, named_arrays(d_model))
    new = descend(build_optimizer(settings).dense, gradients, *old, rate, count)
    weights, optimizer = optax.tree.where(clip.finite, new, old)
    model = jax.tree.unflatten(jax.tree.structure(state.model), [weights[name] for name in old[0]])
    return state._replace(model=model, model_optimizer=optimizer)


def update_softmax(
    config: Config, state: TrainState, d_softmax: ServedGradients, clip: Clip
) -> TrainState:
    """Inside `shard_map`, updates in place those words of this device's shard that were used."""
    settings, table = config.optimizer, build_optimizer(config.optimizer).table
    peak = settings.table_learning_rate or settings.learning_rate
    rate = peak * rate_factor(settings, clip.step)

    def update(shard: _Shard, words: Int[Array, " words"], gradients: Softmax) -> _Shard:
        before = jax.tree.map(lambda x: x.at[words].get(mode="clip"), shard)
        gradients = optax.tree.scale(clip.softmax_scale, gradients)
        after = descend(table, gradients, before[0], before[1], rate, clip.step)
        # The barrier makes XLA finish reading the shard first, so that it can write in place.
        after = lax.optimization_barrier(optax.tree.where(clip.finite, after, before))
        return jax.tree.map(lambda x, new: x.at[words].set(new, mode="drop"), shard, after)

    softmax, optimizer = d_softmax.fold(update, (state.softmax, state.softmax_optimizer))
    return state._replace(softmax=softmax, softmax_optimizer=optimizer)
