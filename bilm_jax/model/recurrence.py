"""One LSTM layer over time, both directions in one scan, with only the recurrence inside it.

The input product is one product before the scan, and each weight gradient is one product after
it. Autodiff would instead add to every weight's gradient at every position.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from bilm_jax.config.schema import LSTMConfig
from bilm_jax.model.cell import LSTMState, clip, update_cell
from bilm_jax.model.compute import Compute

TIME_LOOP = "time_loop"
"""The name by which these loops are found in compiled programs and profiles."""

Sequence = Float[Array, "direction time rows dim"]


class Kernels(NamedTuple):
    input: Float[Array, "direction dim gates"]
    recurrent: Float[Array, "direction dim gates"]
    bias: Float[Array, "direction gates"]
    projection: Float[Array, "direction cells dim"] | None


class Restarts(NamedTuple):
    """For rows that hold several unrelated sentences. It cannot be differentiated."""

    at: Bool[Array | np.ndarray, "time rows"]
    state: Any
    """The state that a row takes before it reads a position marked in `at`."""
    length: Any
    """Positions from here on are padding in every row, and are not computed."""


class _Tape(NamedTuple):
    state: LSTMState
    outputs: Sequence
    gates: Array | None
    cells: Array | None


def run_layer(
    config: LSTMConfig,
    compute: Compute,
    kernels: Kernels,
    x: Sequence,
    state: LSTMState,
    restarts: Restarts | None = None,
) -> tuple[Sequence, LSTMState]:
    if restarts is None:
        return _differentiable(config, compute, kernels, x, state)
    tape = _scan(config, compute, _cast(compute, kernels), x, state, restarts, record=False)
    return tape.outputs, tape.state


def _cast(compute: Compute, kernels: Kernels) -> Kernels:
    return jax.tree.map(compute.cast, kernels)._replace(bias=kernels.bias)


def _flat(x: Array) -> Array:
    return x.reshape(len(x), -1, x.shape[-1])


def _at(buffer: Any, t: Array) -> Array:
    return lax.dynamic_index_in_dim(buffer, t, 1, keepdims=False)


def _put(buffer: Any, t: Array, value: Array) -> Any:
    if buffer is None:
        return None
    return lax.dynamic_update_index_in_dim(buffer, value.astype(buffer.dtype), t, 1)


def _over_time(length: Any, step: Callable[[Array, Any], Any], start: Any) -> Any:
    with jax.named_scope(TIME_LOOP):
        return lax.fori_loop(0, length, step, start)  # a scan, when the length is known


def _scan(
    config: LSTMConfig,
    compute: Compute,
    kernels: Kernels,
    x: Sequence,
    state: LSTMState,
    restarts: Restarts | None,
    record: bool,
) -> _Tape:
    from_input = compute.cast(compute.product(_flat(x), kernels.input)).reshape(*x.shape[:3], -1)

    def step(t: Array, tape: _Tape) -> _Tape:
        state = tape.state
        if restarts is not None:
            again = restarts.at[t][:, None]
            state = jax.tree.map(partial(jnp.where, again), restarts.state, state)
        # When recording, each position's gates take the place of its input product.
        gates = _at(from_input if tape.gates is None else tape.gates, t)
        gates += compute.product(state.hidden, kernels.recurrent) + kernels.bias[:, None]
        recorded, cells = _put(tape.gates, t, gates), _put(tape.cells, t, state.cell)
        if record:  # Reading them back spares XLA a copy of the whole buffer.
            gates = _at(recorded, t)
        cell, hidden = update_cell(gates, state.cell, config.cell_clip)
        if kernels.projection is not None:
            hidden = clip(compute.product(hidden, kernels.projection), config.projection_clip)
        return _Tape(LSTMState(cell, hidden), _put(tape.outputs, t, hidden), recorded, cells)

    tape = _Tape(state, jnp.zeros_like(x), None, None)
    if record:
        tape = tape._replace(gates=from_input, cells=jnp.zeros((*x.shape[:3], config.cells)))
    return _over_time(x.shape[1] if restarts is None else restarts.length, step, tape)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(
    config: LSTMConfig, compute: Compute, kernels: Kernels, x: Sequence, state: LSTMState
) -> tuple[Sequence, LSTMState]:
    tape = _scan(config, compute, _cast(compute, kernels), x, state, None, record=False)
    return tape.outputs, tape.state


def _forward(
    config: LSTMConfig, compute: Compute, kernels: Kernels, x: Sequence, state: LSTMState
) -> tuple[tuple[Sequence, LSTMState], Any]:
    kernels = _cast(compute, kernels)
    tape = _scan(config, compute, kernels, x, state, None, record=True)
    return (tape.outputs, tape.state), (kernels, x, state.hidden, tape)


def _backward(
    config: LSTMConfig, compute: Compute, saved: Any, cotangents: tuple[Sequence, LSTMState]
) -> tuple[Kernels, Sequence, LSTMState]:
    kernels, x, first_hidden, tape = saved
    d_outputs, d_state = cotangents
    time = x.shape[1]

    def step(i: Array, carry: Any) -> Any:
        # The gates and the outputs' gradients are overwritten with what weight gradients need.
        d_state, gates, d_outputs, unprojected = carry
        t = time - 1 - i
        d_hidden = d_state.hidden + _at(d_outputs, t)
        if kernels.projection is not None:
            if config.projection_clip is not None:
                d_hidden *= jnp.abs(_at(tape.outputs, t)) < config.projection_clip
            d_outputs = _put(d_outputs, t, d_hidden)
            d_hidden = compute.product(_at(d_outputs, t), kernels.projection.mT)
        (_, output), pull_back = jax.vjp(
            partial(update_cell, limit=config.cell_clip), _at(gates, t), _at(tape.cells, t)
        )
        d_gates, d_cell = pull_back((d_state.cell, d_hidden))
        d_state = LSTMState(d_cell, compute.product(d_gates, kernels.recurrent.mT))
        return d_state, _put(gates, t, d_gates), d_outputs, _put(unprojected, t, output)

    blank = jnp.zeros(tape.cells.shape, compute.dtype)
    carry = _over_time(time, step, (d_state, tape.gates, d_outputs, blank))
    d_state, d_gates, d_projected, unprojected = carry[0], *map(_flat, carry[1:])
    previous = jnp.concatenate([first_hidden[:, None], tape.outputs[:, :-1]], axis=1)
    d_kernels = Kernels(
        input=compute.outer_sum(_flat(x), d_gates),
        recurrent=compute.outer_sum(_flat(previous), d_gates),
        bias=d_gates.sum(axis=1, dtype=jnp.float32),
        projection=compute.outer_sum(unprojected, d_projected) if config.projects else None,
    )
    return d_kernels, compute.product(d_gates, kernels.input.mT).reshape(x.shape), d_state


_differentiable.defvjp(_forward, _backward)
