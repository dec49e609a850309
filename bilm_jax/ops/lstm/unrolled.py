"""The LSTM written out position by position, for short windows on GPUs.

A GPU spends the loop of `scan.py` moving gates between buffers. Here one matmul of `[x, h]` writes
a position's gates in their final place and precision, and the backward pass reads them there.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from bilm_jax.config.schema import LSTMConfig
from bilm_jax.ops.compute import Compute
from bilm_jax.ops.lstm import scan
from bilm_jax.ops.lstm.cell import (
    Activations,
    Kernels,
    LSTMState,
    clip,
    update_cell,
    update_from_parts,
)

_MOST_POSITIONS = 32

_Saved = tuple[Kernels, Array, list[tuple[Array, Array, Array, Array, Array]]]


def run(
    config: LSTMConfig, compute: Compute, kernels: Kernels, x: Activations, state: LSTMState
) -> tuple[Activations, LSTMState]:
    """Compile time grows with the window, so a long one falls back on `scan`."""
    layer = _unrolled if x.shape[1] <= _MOST_POSITIONS else scan.run
    return layer(config, compute, kernels, x, state)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _unrolled(
    config: LSTMConfig, compute: Compute, kernels: Kernels, x: Activations, state: LSTMState
) -> tuple[Activations, LSTMState]:
    return _forward(config, compute, kernels, x, state)[0]


def _forward(
    config: LSTMConfig, compute: Compute, kernels: Kernels, x: Activations, state: LSTMState
) -> tuple[tuple[Activations, LSTMState], _Saved]:
    bias, kernels = kernels.bias[:, None], jax.tree.map(compute.cast, kernels)
    joint = jnp.concatenate([kernels.input, kernels.recurrent], axis=1)
    (cell, hidden), steps, outputs = state, [], []
    for t in range(x.shape[1]):
        inputs = compute.cast(jnp.concatenate([x[:, t], hidden], axis=-1))
        gates = compute.rounded_matmul(inputs, joint)
        new_cell, hidden = update_cell(gates + bias, cell, config.cell_clip)
        # The barriers stop XLA from recomputing earlier positions inside later kernels.
        new_cell, unprojected = lax.optimization_barrier((new_cell, compute.cast(hidden)))
        if kernels.projection is not None:
            hidden = clip(compute.matmul(unprojected, kernels.projection), config.projection_clip)
        steps.append((inputs, gates, cell, unprojected, hidden))
        outputs.append(hidden)
        cell = new_cell
    return (jnp.stack(outputs, axis=1), LSTMState(cell, hidden)), (kernels, bias, steps)


def _backward(
    config: LSTMConfig, compute: Compute, saved: _Saved, cotangents: tuple[Activations, LSTMState]
) -> tuple[Kernels, Activations, LSTMState]:
    kernels, bias, steps = saved
    d_outputs, (d_cell, d_hidden) = cotangents
    d_steps = []
    for t in reversed(range(len(steps))):
        _, gates, cell, _, hidden = steps[t]
        d_hidden += d_outputs[:, t]
        if kernels.projection is not None and config.projection_clip is not None:
            d_hidden *= jnp.abs(hidden) < config.projection_clip
        d_projected = compute.cast(d_hidden)
        if kernels.projection is not None:
            d_hidden = compute.rounded_matmul(d_projected, kernels.projection.mT)
        gates, cell, d_hidden = lax.optimization_barrier((gates, cell, d_hidden))
        parts = jnp.split(gates + bias, 4, axis=-1)
        _, pull_back = jax.vjp(partial(update_from_parts, limit=config.cell_clip), parts, cell)
        d_parts, d_cell = pull_back((d_cell, d_hidden.astype(jnp.float32)))
        # Rounded before they are joined, or XLA passes float32 from one kernel to the next.
        d_parts, d_cell = lax.optimization_barrier((list(map(compute.cast, d_parts)), d_cell))
        d_gates = lax.optimization_barrier(jnp.concatenate(d_parts, axis=-1))
        d_hidden = compute.matmul(d_gates, kernels.recurrent.mT)
        d_steps.append((steps[t][0], steps[t][3], d_projected, d_gates))

    *narrow, wide = zip(*reversed(d_steps), strict=True)
    (inputs, unprojected, d_projected), d_gates = map(_in_place, narrow), jnp.concatenate(wide, 1)
    d_joint = compute.transposed_matmul(inputs, d_gates)
    d_projection = compute.transposed_matmul(unprojected, d_projected) if config.projects else None
    d_x = compute.matmul(d_gates, kernels.input.mT).reshape(d_outputs.shape)
    # XLA would leave the weights' gradients until last, when no work remains to hide their traffic.
    d_joint, d_projection, d_x = lax.optimization_barrier((d_joint, d_projection, d_x))
    d_input, d_recurrent = jnp.split(d_joint, 2, axis=1)
    d_kernels = Kernels(d_input, d_recurrent, d_gates.sum(axis=1, dtype=jnp.float32), d_projection)
    return d_kernels, d_x, LSTMState(d_cell, d_hidden)


def _in_place(parts: tuple[Array, ...]) -> Array:
    """Concatenates along the rows by in-place updates. XLA's own kernel reaches only a quarter of
    the memory bandwidth. The gates still use that one, since it also sums the bias's gradient."""
    _, rows, width = parts[0].shape
    joined = lax.empty((2, rows * len(parts), width), parts[0].dtype)
    for t, part in enumerate(parts):
        joined = lax.optimization_barrier(joined)
        joined = lax.dynamic_update_slice_in_dim(joined, part, t * rows, axis=1)
    return joined


_unrolled.defvjp(_forward, _backward)
