"""The LSTM written out position by position, for short windows on GPUs.

A GPU spends the loop of `scan.py` moving gates between buffers. Here one matmul of `[x, h]` writes
a position's gates in their final place and precision, and the backward pass reads them there.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from bilm_jax.config.schema import LSTMConfig
from bilm_jax.ops.compute import Compute
from bilm_jax.ops.lstm import scan
from bilm_jax.ops.lstm.cell import Activations, Kernels, LSTMState, clip, update_from_parts
from bilm_jax.ops.lstm.packing import deinterleave, interleave, join_rows

MOST_POSITIONS = 32


class _Weights(NamedTuple):
    joint: Array
    """The kernel of `[x, h]`, with its gates interleaved."""
    bias: Array
    projection: Array | None


class _Position(NamedTuple):
    """What the backward pass needs of one position."""

    inputs: Array
    gates: Array
    previous_cell: Array
    unprojected: Array
    hidden: Array


_Saved = tuple[_Weights, list[_Position]]


def run(
    config: LSTMConfig, compute: Compute, kernels: Kernels, x: Activations, state: LSTMState
) -> tuple[Activations, LSTMState]:
    """Compile time grows with the window, so a long one falls back on `scan`."""
    layer = _unrolled if x.shape[1] <= MOST_POSITIONS else scan.run
    return layer(config, compute, kernels, x, state)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _unrolled(
    config: LSTMConfig, compute: Compute, kernels: Kernels, x: Activations, state: LSTMState
) -> tuple[Activations, LSTMState]:
    return _forward(config, compute, kernels, x, state)[0]


def _forward(
    config: LSTMConfig, compute: Compute, kernels: Kernels, x: Activations, state: LSTMState
) -> tuple[tuple[Activations, LSTMState], _Saved]:
    weights = _prepare(compute, kernels)
    cell, hidden = state
    positions = []
    for t in range(x.shape[1]):
        inputs = compute.cast(jnp.concatenate([x[:, t], hidden], axis=-1))
        gates = compute.rounded_matmul(inputs, weights.joint)
        parts = _gate_parts(compute, gates, weights)
        new_cell, hidden = update_from_parts(parts, cell, config.cell_clip)
        # The barriers stop XLA from recomputing earlier positions inside later kernels.
        new_cell, unprojected = lax.optimization_barrier((new_cell, compute.cast(hidden)))
        if weights.projection is not None:
            hidden = clip(compute.matmul(unprojected, weights.projection), config.projection_clip)
        positions.append(_Position(inputs, gates, cell, unprojected, hidden))
        cell = new_cell
    outputs = jnp.stack([position.hidden for position in positions], axis=1)
    return (outputs, LSTMState(cell, hidden)), (weights, positions)


def _backward(
    config: LSTMConfig, compute: Compute, saved: _Saved, cotangents: tuple[Activations, LSTMState]
) -> tuple[Kernels, Activations, LSTMState]:
    weights, positions = saved
    d_outputs, (d_cell, d_hidden) = cotangents
    all_d_x: list[Array] = []
    all_d_gates: list[Array] = []
    all_d_projected: list[Array] = []
    for t, position in reversed(list(enumerate(positions))):
        d_hidden += d_outputs[:, t]
        if weights.projection is not None:
            if config.projection_clip is not None:
                d_hidden *= jnp.abs(position.hidden) < config.projection_clip
            all_d_projected.insert(0, compute.cast(d_hidden))
            d_hidden = compute.rounded_matmul(all_d_projected[0], weights.projection.mT)
        d_gates, d_cell = _gate_gradients(config, compute, weights, position, d_cell, d_hidden)
        d_x, d_hidden = jnp.split(compute.matmul(d_gates, weights.joint.mT), 2, axis=-1)
        all_d_gates.insert(0, d_gates)
        all_d_x.insert(0, d_x)

    d_x = jnp.stack(all_d_x, axis=1)
    d_kernels, d_x = _weight_gradients(compute, positions, all_d_gates, all_d_projected, d_x)
    return d_kernels, d_x, LSTMState(d_cell.astype(jnp.float32), d_hidden)


def _prepare(compute: Compute, kernels: Kernels) -> _Weights:
    joint = compute.cast(jnp.concatenate([kernels.input, kernels.recurrent], axis=1))
    projection = jax.tree.map(compute.cast, kernels.projection)
    return _Weights(
        interleave(compute, jnp.split(joint, 4, axis=-1)), kernels.bias[:, None], projection
    )


def _gate_parts(compute: Compute, gates: Array, weights: _Weights) -> list[Array]:
    biases = jnp.split(weights.bias, 4, axis=-1)
    return [part + bias for part, bias in zip(deinterleave(compute, gates), biases, strict=True)]


def _gate_gradients(
    config: LSTMConfig,
    compute: Compute,
    weights: _Weights,
    position: _Position,
    d_cell: Array,
    d_unprojected: Array,
) -> tuple[Array, Array]:
    """Returns the gradients of a position's gates and of the cell before it, from one kernel."""
    gates, cell, d_unprojected = lax.optimization_barrier(
        (position.gates, position.previous_cell, d_unprojected)
    )
    update = partial(update_from_parts, limit=config.cell_clip)
    _, pull_back = jax.vjp(update, _gate_parts(compute, gates, weights), cell)
    d_parts, d_cell = pull_back((d_cell.astype(jnp.float32), d_unprojected.astype(jnp.float32)))
    d_gates = interleave(compute, [compute.cast(part) for part in d_parts])
    return lax.optimization_barrier((d_gates, compute.cast(d_cell)))


def _weight_gradients(
    compute: Compute,
    positions: list[_Position],
    d_gates: list[Array],
    d_projected: list[Array],
    d_x: Array,
) -> tuple[Kernels, Array]:
    """Each is one matmul over all positions. `d_x` is passed through, and waits for them."""
    joined = jnp.concatenate(d_gates, axis=1)  # XLA joins these in the kernel that sums them
    d_bias = joined.sum(axis=1, dtype=jnp.float32)
    inputs = join_rows(compute, [position.inputs for position in positions])
    d_joint = compute.rounded_matmul(inputs.mT, joined)
    d_projection = None
    if d_projected:
        unprojected = join_rows(compute, [position.unprojected for position in positions])
        d_projection = compute.rounded_matmul(unprojected.mT, join_rows(compute, d_projected))
    # XLA would leave the weights' gradients until last, when no work remains to hide their traffic.
    d_joint, d_bias, d_projection, d_x = lax.optimization_barrier(
        (d_joint, d_bias, d_projection, d_x)
    )
    d_joint = jnp.concatenate(deinterleave(compute, d_joint), axis=-1)
    d_input, d_recurrent = jnp.split(d_joint, 2, axis=1)
    d_bias = jnp.concatenate(deinterleave(compute, d_bias), axis=-1)
    d_kernels = Kernels(d_input, d_recurrent, d_bias, d_projection)
    return optax.tree.cast(d_kernels, jnp.float32), d_x


_unrolled.defvjp(_forward, _backward)
