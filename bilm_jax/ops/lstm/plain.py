"""The LSTM with a projection (Sak et al., 2014) as ELMo uses it, with no optimisation."""

import jax
import jax.numpy as jnp
from jax.nn import sigmoid
from jaxtyping import Array, Float

from bilm_jax.config.schema import LSTMConfig
from bilm_jax.ops.compute import Compute
from bilm_jax.ops.lstm.cell import TIME_LOOP, Activations, Kernels, LSTMState, clip


def run(
    config: LSTMConfig, compute: Compute, kernels: Kernels, x: Activations, state: LSTMState
) -> tuple[Activations, LSTMState]:
    def step(state: LSTMState, x: Float[Array, "direction rows dim"]) -> tuple[LSTMState, Array]:
        gates = compute.matmul(x, kernels.input) + compute.matmul(state.hidden, kernels.recurrent)
        i, candidate, f, o = jnp.split(gates + kernels.bias[:, None], 4, axis=-1)
        # As in TensorFlow, the forget gate's bias of 1 is added here and is not stored.
        cell = sigmoid(f + 1) * state.cell + sigmoid(i) * jnp.tanh(candidate)
        cell = clip(cell, config.cell_clip)
        hidden = sigmoid(o) * jnp.tanh(cell)
        if kernels.projection is not None:
            hidden = clip(compute.matmul(hidden, kernels.projection), config.projection_clip)
        return LSTMState(cell, hidden), hidden

    with jax.named_scope(TIME_LOOP):
        state, outputs = jax.lax.scan(step, state, x.swapaxes(0, 1))
    return outputs.swapaxes(0, 1), state
