"""The train step: one pure function, compiled once, that every device runs on its own rows."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

from bilm_jax.cluster.exchange import Exchange
from bilm_jax.cluster.mesh import AXIS, COPIED, DIVIDED
from bilm_jax.cluster.table import TableLayout
from bilm_jax.config.schema import Config
from bilm_jax.model.bilm import BiLM, State, row_dropout
from bilm_jax.model.compute import Compute
from bilm_jax.model.distinct import encode_packed
from bilm_jax.model.softmax import Softmax
from bilm_jax.training.accumulation import accumulate
from bilm_jax.training.batches import Batch, BatchShape, by_draw
from bilm_jax.training.optimizers import rate_factor, update_dense, update_rows
from bilm_jax.training.state import SPECS, TrainState, run_key


class StepResult(NamedTuple):
    losses: Float[Array, " direction"]
    grad_norm: Float[Array, ""]
    """Before clipping. Where it or a loss is not finite, the update was skipped."""
    requests: Any
    """The largest of each request over all devices, so that all hosts act on it at once."""


def make_step(shape: BatchShape, table: TableLayout, compute: Compute) -> Any:
    """`step(state, batch, requests) -> (state, StepResult)`. The old state is given up."""
    sharded = jax.shard_map(
        partial(_step, shape, table, compute),
        mesh=table.mesh,
        in_specs=(SPECS, DIVIDED, DIVIDED),
        out_specs=(SPECS, COPIED),
        check_vma=False,  # or JAX adds its own all-reduces, inside the time loop
    )
    return jax.jit(sharded, donate_argnums=0)


def _step(
    shape: BatchShape,
    table: TableLayout,
    compute: Compute,
    state: TrainState,
    batch: Batch,
    requests: Array,
) -> tuple[TrainState, StepResult]:
    config, step = shape.config, batch.step[0]
    exchange, batch = _plan_exchange(table, batch, shape.exchange_capacity)
    rows, served = lax.optimization_barrier(exchange.fetch(state.softmax))

    gradient = jax.grad(partial(_objective, config, compute), has_aux=True)
    (d_model, d_rows), losses, lstm = accumulate(gradient, (state.model, rows), state.lstm, batch)
    d_model, losses = lax.psum((d_model, losses), AXIS)
    if frozen_steps := config.train.softmax_only_steps or 0:
        d_model = jax.tree.map(lambda g: g * (step >= frozen_steps), d_model)
    d_served = exchange.send_back(d_rows, served)

    norm = jnp.sqrt(_squares(d_model) + lax.psum(_squares(d_served), AXIS))
    finite = jnp.isfinite(norm) & jnp.isfinite(losses).all()
    scale = jnp.minimum(1.0, (config.optimizer.clip_norm or jnp.inf) / norm)
    d_model, d_served = optax.tree.scale(scale, (d_model, d_served))
    lstm = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), lstm)

    factor, count = rate_factor(config.optimizer, step), jnp.maximum(step - frozen_steps, 0)
    whole, dense = (state.softmax, state.softmax_optimizer), (state.model, state.model_optimizer)
    old = jax.tree.map(lambda x: x.at[served].get(mode="clip"), whole)
    rows = optax.tree.where(finite, update_rows(config.optimizer, factor, d_served, *old), old)
    rows = lax.optimization_barrier(rows)  # read first, so that the write is in place
    softmax = jax.tree.map(lambda x, new: x.at[served].set(new, mode="drop"), whole, rows)
    model = update_dense(config.optimizer, factor, count, d_model, *dense)
    result = StepResult(losses, norm, lax.pmax(requests[0], AXIS))
    return TrainState._make([*optax.tree.where(finite, model, dense), *softmax, lstm]), result


def _objective(
    config: Config, compute: Compute, weights: tuple[BiLM, Softmax], lstm: State, batch: Batch
) -> tuple[Array, tuple[Array, State]]:
    """One microbatch's share of bilm-tf's objective: the unroll length times the mean loss."""
    train, (model, rows) = config.train, weights

    def row_keys(purpose: str) -> Array:
        key = jax.random.fold_in(run_key(config.seed, purpose), batch.step)
        global_rows = batch.first_row + jnp.arange(batch.words.index.shape[2])
        return jax.vmap(partial(jax.random.fold_in, key))(global_rows)

    if train.state_resets:
        reset = jax.vmap(partial(jax.random.bernoulli, p=train.state_resets))(row_keys("resets"))
        lstm = jax.tree.map(lambda x: jnp.where(reset[:, None], 0, x), lstm)
    dropout = row_dropout(train.dropout, row_keys("dropout"))
    outputs, lstm = model(
        encode_packed(model.encoder, batch.words, compute), lstm, compute, dropout
    )
    hidden = by_draw(outputs[-1], draws=batch.negatives.rows.shape[1])
    losses = rows.sampled_losses(hidden, batch.targets, batch.negatives, compute)
    losses = losses.sum(axis=(1, 2)) / train.tokens_per_step
    return train.unroll * losses.mean(), (losses, lstm)


def _plan_exchange(table: TableLayout, batch: Batch, capacity: int) -> tuple[Exchange, Batch]:
    """Also turns the batch's vocabulary ids into places among the fetched rows."""
    ids = jnp.concatenate([batch.targets.rows, batch.negatives.rows], axis=-1)
    exchange, places = Exchange.plan(table, ids.ravel(), capacity)
    targets, negatives = jnp.split(places.reshape(ids.shape), [batch.targets.rows.shape[-1]], -1)
    return exchange, batch._replace(
        targets=batch.targets._replace(rows=targets),
        negatives=batch.negatives._replace(rows=negatives),
    )


def _squares(tree: Any) -> Array:
    return optax.tree.norm(tree, squared=True)
