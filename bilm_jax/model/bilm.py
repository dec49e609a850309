"""The biLM without its softmax: one encoder, and a stack of LSTMs in each direction.

Both directions lie along the first axis of every array. Each sees its words in its own reading
order, so the backward model is the forward one with other weights and reversed text.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Key, PRNGKeyArray

from bilm_jax.config.schema import LSTMConfig, ModelConfig
from bilm_jax.model.encoder import Encoder
from bilm_jax.model.lstm import LSTMLayer
from bilm_jax.model.weights import WeightSource
from bilm_jax.ops.compute import Compute
from bilm_jax.ops.lstm.cell import Activations, LSTMState

State = tuple[LSTMState, ...]
Dropout = Callable[[Activations, int], Activations]
Layer = Callable[[Activations, LSTMState], tuple[Activations, LSTMState]]


def _no_dropout(x: Activations, site: int) -> Activations:
    return x


class BiLM(nnx.Module):
    def __init__(self, source: WeightSource, config: ModelConfig) -> None:
        self.config = config
        self.encoder = Encoder(source, config.encoder, config.lstm.dim)
        self.layers = nnx.List(
            LSTMLayer(source, f"lstm{i}", config.lstm) for i in range(config.lstm.layers)
        )

    def __call__(
        self, x: Activations, state: State, compute: Compute, dropout: Dropout = _no_dropout
    ) -> tuple[list[Activations], State]:
        """Reads encoded words. Returns each layer's output, and the state after the last word."""
        layers = [partial(layer, compute=compute) for layer in self.layers]
        return run_layers(self.config.lstm, layers, x, state, dropout)


def run_layers(
    config: LSTMConfig,
    layers: Sequence[Layer],
    x: Activations,
    state: State,
    dropout: Dropout = _no_dropout,
) -> tuple[list[Activations], State]:
    outputs = []
    states = []
    for i, layer in enumerate(layers):
        x = dropout(x, i)
        y, final = layer(x, state[i])
        x = y + x if config.residual and i > 0 else y
        outputs.append(x)
        states.append(final)
    outputs[-1] = dropout(x, len(layers))
    return outputs, tuple(states)


def zero_state(config: LSTMConfig, rows: int) -> State:
    return tuple(
        LSTMState(jnp.zeros((2, rows, config.cells)), jnp.zeros((2, rows, config.dim)))
        for _ in range(config.layers)
    )


def row_dropout(rate: float, row_keys: Key[Array, " rows"]) -> Dropout:
    """Each row's masks come from its own key, so they do not depend on the sharding."""

    def dropout(x: Activations, site: int) -> Activations:
        def mask(key: PRNGKeyArray) -> Array:
            shape = (*x.shape[:2], x.shape[3])
            return jax.random.bernoulli(jax.random.fold_in(key, site), 1 - rate, shape)

        return jnp.where(jax.vmap(mask, out_axes=2)(row_keys), x / (1 - rate), 0) if rate else x

    return dropout
