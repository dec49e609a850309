"""The tests' plain model, trained with autodiff and a dense Optax update."""

import sys
from functools import partial
from typing import Any

import jax
import optax

from benchmarks.workers.batches import plain_batches
from bilm_jax.config.loading import load_config
from bilm_jax.corpus.store import open_corpus
from bilm_jax.model.bilm import BiLM, zero_state
from bilm_jax.model.softmax import Softmax
from bilm_jax.model.weights import fresh, named_arrays
from tests import oracle

config, corpus = load_config(sys.argv[1]), open_corpus(sys.argv[2])
lstm, train = config.model.lstm, config.train
optimizer = optax.chain(optax.clip_by_global_norm(10), optax.adagrad(0.2, 1.0, eps=0))


def objective(weights: Any, states: Any, key: jax.Array, batch: Any) -> Any:
    shape = (2, lstm.layers + 1, train.unroll, train.global_batch, lstm.dim)
    masks = jax.random.bernoulli(key, 1 - train.dropout, shape) / (1 - train.dropout)
    total, finals = 0, []
    for d in (0, 1):
        ids, targets, negatives, *expected = (x[d] for x in batch)
        hidden, final = oracle.read(weights, config.model, d, ids, states[d], masks[d])
        total += oracle.sampled_losses(weights, hidden, targets, negatives, expected).mean()
        finals.append(final)
    return train.unroll * total / 2, finals


@partial(jax.jit, donate_argnums=(0, 1))
def step(weights: Any, accumulators: Any, states: Any, key: jax.Array, batch: Any) -> Any:
    gradients, states = jax.grad(objective, has_aux=True)(weights, states, key, batch)
    updates, accumulators = optimizer.update(gradients, accumulators)
    return optax.apply_updates(weights, updates), accumulators, states


source = fresh(jax.random.key(0, impl="rbg"))
weights = named_arrays(BiLM(source, config.model))
weights |= named_arrays(Softmax(source, len(corpus.vocabulary), lstm.dim))
states = [[(c[d], h[d]) for c, h in zero_state(lstm, train.global_batch)] for d in (0, 1)]
carried = weights, optimizer.init(weights), states
del weights
for number, batch in enumerate(plain_batches(corpus, config)):
    carried = jax.block_until_ready(step(*carried, jax.random.key(number), batch))
    print("step", flush=True)
