"""The biLM without its softmax: one encoder, and a stack of LSTMs in each direction.

Both directions lie along the first axis of every array. Each sees its words in its own reading
order, so the backward model is the forward one with other weights and reversed text.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import constant
from jaxtyping import Array, Key, PRNGKeyArray

from bilm_jax.config.schema import LSTMConfig, ModelConfig
from bilm_jax.model.encoder import Encoder
from bilm_jax.model.weights import WeightSource, glorot, parameter
from bilm_jax.ops.compute import Compute
from bilm_jax.ops.lstm import lstm
from bilm_jax.ops.lstm.cell import Activations, Kernels, LSTMState
from bilm_jax.ops.lstm.scan import Restarts, run_with_restarts

State = tuple[LSTMState, ...]
Dropout = Callable[[Activations, int], Activations]


class LSTMLayer(nnx.Module):
    def __init__(self, source: WeightSource, name: str, config: LSTMConfig) -> None:
        self.config = config
        dim, cells, gates = config.dim, config.cells, 4 * config.cells
        halves = glorot(2 * dim, gates)  # bilm-tf draws both kernels as one [x, h] matrix
        self.input = parameter(source, f"{name}.input_kernel", (2, dim, gates), halves)
        self.recurrent = parameter(source, f"{name}.recurrent_kernel", (2, dim, gates), halves)
        self.bias = parameter(source, f"{name}.bias", (2, gates), constant(0))
        self.projection = nnx.data(
            parameter(source, f"{name}.projection", (2, cells, dim), glorot(cells, dim))
            if config.projects
            else None
        )

    def __call__(
        self, x: Activations, state: LSTMState, compute: Compute, restarts: Restarts | None = None
    ) -> tuple[Activations, LSTMState]:
        projection = None if self.projection is None else self.projection[...]
        kernels = Kernels(self.input[...], self.recurrent[...], self.bias[...], projection)
        if restarts is not None:
            return run_with_restarts(self.config, compute, kernels, x, state, restarts)
        return lstm(self.config, compute, kernels, x, state, implementation=compute.lstm)


class BiLM(nnx.Module):
    def __init__(self, source: WeightSource, config: ModelConfig) -> None:
        self.config = config
        self.encoder = Encoder(source, config.encoder, config.lstm.dim)
        self.layers = nnx.List(
            LSTMLayer(source, f"lstm{i}", config.lstm) for i in range(config.lstm.layers)
        )

    def __call__(
        self,
        x: Activations,
        state: State,
        compute: Compute,
        dropout: Dropout = lambda x, site: x,
        restarts: Sequence[Restarts] | None = None,
    ) -> tuple[list[Activations], State]:
        """Reads encoded words. Returns each layer's output, and the state after the last word."""
        outputs, states = [], []
        for i, layer in enumerate(self.layers):
            x = dropout(x, i)
            y, final = layer(x, state[i], compute, restarts[i] if restarts else None)
            x = y + x if self.config.lstm.residual and i > 0 else y
            outputs.append(x)
            states.append(final)
        outputs[-1] = dropout(x, len(self.layers))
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
