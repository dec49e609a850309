"""The biLM without its softmax: one encoder, and a stack of LSTMs in each direction.

Both directions lie along the first axis of every array. Each sees its words in its own reading
order, so the backward model is the forward one with other weights and reversed text.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from bilm_jax.config.schema import LSTMConfig, ModelConfig
from bilm_jax.model.cell import LSTMState
from bilm_jax.model.compute import Compute
from bilm_jax.model.encoder import Encoder
from bilm_jax.model.recurrence import Kernels, Restarts, Sequence, run_layer
from bilm_jax.model.unrolled import MOST_POSITIONS, run_unrolled
from bilm_jax.model.weights import WeightSource, constant, glorot, parameter

State = tuple[LSTMState, ...]
Dropout = Callable[[Sequence, int], Sequence]


class LSTMLayer(nnx.Module):
    def __init__(self, source: WeightSource, name: str, config: LSTMConfig) -> None:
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

    def kernels(self) -> Kernels:
        projection = None if self.projection is None else self.projection[...]
        return Kernels(self.input[...], self.recurrent[...], self.bias[...], projection)


class BiLM(nnx.Module):
    def __init__(self, source: WeightSource, config: ModelConfig) -> None:
        self.config = config
        self.encoder = Encoder(source, config.encoder, config.lstm.dim)
        self.layers = nnx.List(
            LSTMLayer(source, f"lstm{i}", config.lstm) for i in range(config.lstm.layers)
        )

    def __call__(
        self,
        x: Sequence,
        state: State,
        compute: Compute,
        dropout: Dropout = lambda x, site: x,
        restarts: Restarts | None = None,
    ) -> tuple[list[Sequence], State]:
        """From encoded words to each layer's output, and the state after the last position."""
        config, outputs, states = self.config.lstm, [], []
        for i, layer in enumerate(self.layers):
            x = dropout(x, i)
            own = restarts and restarts._replace(state=restarts.state[i])
            if compute.unroll and own is None and x.shape[1] <= MOST_POSITIONS:
                y, final = run_unrolled(config, compute, layer.kernels(), x, state[i])
            else:
                y, final = run_layer(config, compute, layer.kernels(), x, state[i], own)
            x = y + x if config.residual and i > 0 else y
            outputs.append(x)
            states.append(final)
        outputs[-1] = dropout(x, len(self.layers))
        return outputs, tuple(states)


def zero_state(config: LSTMConfig, rows: int) -> State:
    return tuple(
        LSTMState(jnp.zeros((2, rows, config.cells)), jnp.zeros((2, rows, config.dim)))
        for _ in range(config.layers)
    )


def row_dropout(rate: float, row_keys: PRNGKeyArray) -> Dropout:
    """Each row's masks come from its own key, whichever rows share its device."""

    def dropout(x: Sequence, site: int) -> Sequence:
        def mask(key: PRNGKeyArray) -> Array:
            shape = (*x.shape[:2], x.shape[3])
            return jax.random.bernoulli(jax.random.fold_in(key, site), 1 - rate, shape)

        return jnp.where(jax.vmap(mask, out_axes=2)(row_keys), x / (1 - rate), 0) if rate else x

    return dropout
