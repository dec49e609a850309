"""The LSTM with only the recurrence inside its loop over time.

The input's matmul comes before the loop, and each weight gradient is one matmul after it.
Autodiff would instead add to every weight's gradient at every position.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from bilm_jax.config.schema import LSTMConfig
from bilm_jax.ops.compute import Compute
from bilm_jax.ops.lstm.cell import TIME_LOOP, Activations, Kernels, LSTMState, clip, update_cell

T = TypeVar("T")


class Restarts(NamedTuple):
    """Where sentences begin, in rows that hold several unrelated ones."""

    at: Bool[Array, "time rows"]
    state: LSTMState
    """The state that a row takes before it reads a position marked in `at`."""
    length: Int[Array, ""]
    """Positions from here on are padding in every row, and are not computed."""


class _Tape(NamedTuple):
    state: LSTMState
    outputs: Activations
    gates: Array
    """The input's part of each position's gates, until recording replaces it with the whole."""
    cells: Array | None


_Saved = tuple[Kernels, Activations, Array, _Tape]
_BackwardCarry = tuple[LSTMState, Array, Array, Array]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def run(
    config: LSTMConfig, compute: Compute, kernels: Kernels, x: Activations, state: LSTMState
) -> tuple[Activations, LSTMState]:
    return run_with_restarts(config, compute, kernels, x, state, None)


def run_with_restarts(
    config: LSTMConfig,
    compute: Compute,
    kernels: Kernels,
    x: Activations,
    state: LSTMState,
    restarts: Restarts | None,
) -> tuple[Activations, LSTMState]:
    """For scoring and embedding. It cannot be differentiated."""
    tape = _scan(config, compute, _cast(compute, kernels), x, state, restarts, record=False)
    return tape.outputs, tape.state


def _cast(compute: Compute, kernels: Kernels) -> Kernels:
    return jax.tree.map(compute.cast, kernels)._replace(bias=kernels.bias)


def _flat(x: Array) -> Array:
    return x.reshape(len(x), -1, x.shape[-1])


def _at(buffer: Array, t: Array) -> Array:
    return lax.dynamic_index_in_dim(buffer, t, 1, keepdims=False)


def _put(buffer: Array, t: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(buffer, value.astype(buffer.dtype), t, 1)


def _over_time(length: int | Array, step: Callable[[Array, T], T], start: T) -> T:
    with jax.named_scope(TIME_LOOP):
        return lax.fori_loop(0, length, step, start)  # a scan, when the length is known


def _scan(
    config: LSTMConfig,
    compute: Compute,
    kernels: Kernels,
    x: Activations,
    state: LSTMState,
    restarts: Restarts | None,
    record: bool,
) -> _Tape:
    from_input = compute.cast(compute.matmul(_flat(x), kernels.input)).reshape(*x.shape[:3], -1)

    def step(t: Array, tape: _Tape) -> _Tape:
        state = tape.state
        if restarts is not None:
            again = restarts.at[t][:, None]
            state = jax.tree.map(partial(jnp.where, again), restarts.state, state)
        gates = _at(tape.gates, t)
        gates += compute.matmul(state.hidden, kernels.recurrent) + kernels.bias[:, None]
        if tape.cells is not None:
            tape = tape._replace(
                gates=_put(tape.gates, t, gates), cells=_put(tape.cells, t, state.cell)
            )
            gates = _at(tape.gates, t)  # reading them back spares XLA a copy of the whole buffer
        cell, hidden = update_cell(gates, state.cell, config.cell_clip)
        if kernels.projection is not None:
            hidden = clip(compute.matmul(hidden, kernels.projection), config.projection_clip)
        return tape._replace(state=LSTMState(cell, hidden), outputs=_put(tape.outputs, t, hidden))

    cells = jnp.zeros((*x.shape[:3], config.cells)) if record else None
    tape = _Tape(state, jnp.zeros_like(x), from_input, cells)
    return _over_time(x.shape[1] if restarts is None else restarts.length, step, tape)


def _forward(
    config: LSTMConfig, compute: Compute, kernels: Kernels, x: Activations, state: LSTMState
) -> tuple[tuple[Activations, LSTMState], _Saved]:
    kernels = _cast(compute, kernels)
    tape = _scan(config, compute, kernels, x, state, None, record=True)
    return (tape.outputs, tape.state), (kernels, x, state.hidden, tape)


def _backward(
    config: LSTMConfig, compute: Compute, saved: _Saved, cotangents: tuple[Activations, LSTMState]
) -> tuple[Kernels, Activations, LSTMState]:
    kernels, x, first_hidden, tape = saved
    d_outputs, d_state = cotangents
    time, cells = x.shape[1], tape.cells
    assert cells is not None

    def step(i: Array, carry: _BackwardCarry) -> _BackwardCarry:
        # The gates and the outputs' gradients are overwritten with what weight gradients need.
        d_state, gates, d_outputs, unprojected = carry
        t = time - 1 - i
        d_hidden = d_state.hidden + _at(d_outputs, t)
        if kernels.projection is not None:
            if config.projection_clip is not None:
                d_hidden *= jnp.abs(_at(tape.outputs, t)) < config.projection_clip
            d_outputs = _put(d_outputs, t, d_hidden)
            d_hidden = compute.matmul_by_transpose(_at(d_outputs, t), kernels.projection)
        (_, output), pull_back = jax.vjp(
            partial(update_cell, limit=config.cell_clip), _at(gates, t), _at(cells, t)
        )
        d_gates, d_cell = pull_back((d_state.cell, d_hidden))
        d_state = LSTMState(d_cell, compute.matmul_by_transpose(d_gates, kernels.recurrent))
        return d_state, _put(gates, t, d_gates), d_outputs, _put(unprojected, t, output)

    blank = jnp.zeros(cells.shape, compute.dtype)
    carry = _over_time(time, step, (d_state, tape.gates, d_outputs, blank))
    d_state, d_gates, d_projected, unprojected = carry[0], *map(_flat, carry[1:])
    previous = jnp.concatenate([first_hidden[:, None], tape.outputs[:, :-1]], axis=1)
    d_kernels = Kernels(
        input=compute.transposed_matmul(_flat(x), d_gates),
        recurrent=compute.transposed_matmul(_flat(previous), d_gates),
        bias=d_gates.sum(axis=1, dtype=jnp.float32),
        projection=compute.transposed_matmul(unprojected, d_projected) if config.projects else None,
    )
    d_x = compute.matmul_by_transpose(d_gates, kernels.input)
    return d_kernels, d_x.reshape(x.shape), d_state


run.defvjp(_forward, _backward)
