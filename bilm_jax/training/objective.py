"""The training loss, and its gradient summed over a device's microbatches."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

from bilm_jax.config.schema import TrainConfig
from bilm_jax.model.bilm import BiLM, State, row_dropout
from bilm_jax.model.distinct import encode_packed
from bilm_jax.model.softmax import Softmax
from bilm_jax.ops.compute import Compute
from bilm_jax.training.batches import Batch, by_draw
from bilm_jax.training.state import run_key

Weights = tuple[BiLM, Softmax]
Losses = Float[Array, " direction"]


def objective(
    train: TrainConfig, seed: int, compute: Compute, weights: Weights, lstm: State, batch: Batch
) -> tuple[Float[Array, ""], tuple[Losses, State]]:
    """One microbatch's part of bilm-tf's objective, which is `unroll` times the mean loss."""
    model, softmax = weights

    def row_keys(purpose: str) -> Array:
        key = jax.random.fold_in(run_key(seed, purpose), batch.step)
        global_rows = batch.first_row + jnp.arange(batch.words.word_at.shape[2])
        return jax.vmap(partial(jax.random.fold_in, key))(global_rows)

    if train.state_resets:
        reset = jax.vmap(partial(jax.random.bernoulli, p=train.state_resets))(row_keys("resets"))
        lstm = jax.tree.map(lambda x: jnp.where(reset[:, None], 0, x), lstm)
    dropout = row_dropout(train.dropout, row_keys("dropout"))
    words = encode_packed(model.encoder, batch.words, compute)
    outputs, lstm = model(words, lstm, compute, dropout)
    hidden = by_draw(outputs[-1], draws=batch.negatives.ids.shape[1])
    losses = softmax(hidden, batch.targets, batch.negatives, compute)
    losses = losses.sum(axis=(1, 2)) / train.tokens_per_step
    return train.unroll * losses.mean(), (losses, lstm)


def gradients(
    train: TrainConfig, seed: int, compute: Compute, weights: Weights, lstm: State, batches: Batch
) -> tuple[Weights, Losses, State]:
    """The first axis of `batches` runs over microbatches, of which one is in memory at a time."""
    gradient = partial(jax.grad(partial(objective, train, seed, compute), has_aux=True), weights)
    if (count := batches.first_row.size) == 1:
        d_weights, (losses, lstm) = gradient(lstm, jax.tree.map(lambda x: x[0], batches))
        return d_weights, losses, lstm

    def add(
        totals: tuple[Weights, Losses], inputs: tuple[State, Batch]
    ) -> tuple[tuple[Weights, Losses], State]:
        d_weights, (losses, state) = gradient(*inputs)
        return optax.tree.add(totals, (d_weights, losses)), state

    states = jax.tree.map(lambda x: x.reshape(2, count, -1, x.shape[-1]).swapaxes(0, 1), lstm)
    zeros = optax.tree.zeros_like(weights), jnp.zeros(2)
    (d_weights, losses), states = lax.scan(add, zeros, (states, batches))
    lstm = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(2, -1, x.shape[-1]), states)
    return d_weights, losses, lstm
