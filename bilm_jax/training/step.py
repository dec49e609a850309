"""The train step: one pure function, compiled once, that every device runs on its own rows."""

from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bilm_jax.ops.compute import Compute
from bilm_jax.parallel.exchange import Exchange
from bilm_jax.parallel.mesh import AXIS, REPLICATED, SHARDED
from bilm_jax.parallel.table import TableLayout
from bilm_jax.training.batches import Batch, BatchShape
from bilm_jax.training.objective import Losses, gradients
from bilm_jax.training.state import SPECS, TrainState
from bilm_jax.training.update import update


class StepResult(NamedTuple):
    losses: Losses
    grad_norm: Float[Array, ""]
    """Before clipping. Where it or a loss is not finite, the update was skipped."""
    flags: Int[Array, " flags"]
    """All processes must save and stop at the same step, so the step max-reduces their flags."""


def train_step(
    shape: BatchShape,
    table: TableLayout,
    compute: Compute,
    state: TrainState,
    batch: Batch,
    flags: Int[Array, "1 flags"],
) -> tuple[TrainState, StepResult]:
    config, step = shape.config, jnp.asarray(batch.step)[0]

    # Fetch the softmax's words that this device's batch uses, from the devices that own them.
    exchange, batch = _plan_exchange(table, batch, shape.exchange_capacity)
    fetched, served = lax.optimization_barrier(exchange.fetch(state.softmax))

    (d_model, d_fetched), losses, lstm = gradients(
        config.train, config.seed, compute, (state.model, fetched), state.lstm, batch
    )

    # Reduce: dense gradients go to every device, and each word's gradient goes to its owner.
    d_model, losses = lax.psum((d_model, losses), AXIS)
    d_served = exchange.send_back(d_fetched, served)

    state, norm = update(config, state, step, (d_model, d_served), served, losses)
    lstm = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), lstm)
    return state._replace(lstm=lstm), StepResult(losses, norm, lax.pmax(flags[0], AXIS))


@lru_cache(maxsize=8)  # runs in one process share their compiled step where they can
def make_step(shape: BatchShape, table: TableLayout, compute: Compute) -> jax.stages.Wrapped:
    """Returns `train_step(state, batch, flags)` on the whole mesh. It donates the old state."""
    sharded = jax.shard_map(
        partial(train_step, shape, table, compute),
        mesh=table.mesh,
        in_specs=(SPECS, SHARDED, SHARDED),
        out_specs=(SPECS, REPLICATED),
        check_vma=False,  # or JAX adds its own all-reduces, inside the time loop
    )
    return jax.jit(sharded, donate_argnums=0)


def _plan_exchange(table: TableLayout, batch: Batch, capacity: int) -> tuple[Exchange, Batch]:
    """Also turns the batch's vocabulary ids into indices among the fetched words."""
    ids = jnp.concatenate([batch.targets.ids, batch.negatives.ids], axis=-1)
    exchange, places = Exchange.plan(table, ids.ravel(), capacity)
    targets, negatives = jnp.split(places.reshape(ids.shape), [batch.targets.ids.shape[-1]], -1)
    return exchange, batch._replace(
        targets=batch.targets._replace(ids=targets),
        negatives=batch.negatives._replace(ids=negatives),
    )
