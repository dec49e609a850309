"""One LSTM layer over time, in both directions at once.

Each implementation is a file here with a function `run`, and is named in the config's
`LSTMImplementation`. All give the values and gradients of `plain`, which is the one to read.
"""

from importlib import import_module

from bilm_jax.config.schema import LSTMConfig, LSTMImplementation
from bilm_jax.ops.compute import Compute
from bilm_jax.ops.lstm.cell import Activations, Kernels, LSTMState


def lstm(
    config: LSTMConfig,
    compute: Compute,
    kernels: Kernels,
    x: Activations,
    state: LSTMState,
    *,
    implementation: LSTMImplementation,
) -> tuple[Activations, LSTMState]:
    """Returns the output at each position, and the state after the last."""
    return import_module(f"{__name__}.{implementation}").run(config, compute, kernels, x, state)
