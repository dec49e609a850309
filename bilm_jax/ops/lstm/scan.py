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
from jaxtyping import Array

from bilm_jax.config.schema import LSTMConfig
from bilm_jax.ops.compute import Compute
from bilm_jax.ops.lstm.cell import TIME_LOOP, Activations, Kernels, LSTMState, clip, update_cell

T = TypeVar("T")


class _Tape(NamedTuple):
    state: LSTMState
    outputs: Activations
    gates: Array
    """The input's part of each position's gates, until the loop replaces it with the whole."""
    cells: Array
    """Those before each position."""


_Saved = tuple[Kernels, Activations, Array, _Tape]
_BackwardCarry = tuple[LSTMState, Array, Array, Array]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def run(
    config: LSTMConfig, compute: Compute, kernels: Kernels, x: Activations, state: LSTMState
) -> tuple[Activations, LSTMState]:
    return _forward(config, compute, kernels, x, state)[0]


def _cast(compute: Compute, kernels: Kernels) -> Kernels:
    return jax.tree.map(compute.cast, kernels)._replace(bias=kernels.bias)


def _flat(x: Array) -> Array:
    return x.reshape(len(x), -1, x.shape[-1])


def _at(buffer: Array, t: Array) -> Array:
    return lax.dynamic_index_in_dim(buffer, t, 1, keepdims=False)


def _put(buffer: Array, t: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(buffer, value.astype(buffer.dtype), t, 1)


def _over_time(length: int, step: Callable[[Array, T], T], start: T) -> T:
    with jax.named_scope(TIME_LOOP):
        return lax.fori_loop(0, length, step, start)


def _forward(
    config: LSTMConfig, compute: Compute, kernels: Kernels, x: Activations, state: LSTMState
) -> tuple[tuple[Activations, LSTMState], _Saved]:
    kernels = _cast(compute, kernels)
    from_input = compute.cast(compute.matmul(_flat(x), kernels.input)).reshape(*x.shape[:3], -1)

    def step(t: Array, tape: _Tape) -> _Tape:
        from_hidden = compute.matmul(tape.state.hidden, kernels.recurrent) + kernels.bias[:, None]
        gates = _put(tape.gates, t, _at(tape.gates, t) + from_hidden)
        # Reading the gates back spares XLA a copy of the whole buffer.
        cell, hidden = update_cell(_at(gates, t), tape.state.cell, config.cell_clip)
        if kernels.projection is not None:
            hidden = clip(compute.matmul(hidden, kernels.projection), config.projection_clip)
        outputs = _put(tape.outputs, t, hidden)
        return _Tape(LSTMState(cell, hidden), outputs, gates, _put(tape.cells, t, tape.state.cell))

    blank = _Tape(state, jnp.zeros_like(x), from_input, jnp.zeros((*x.shape[:3], config.cells)))
    tape = _over_time(x.shape[1], step, blank)
    return (tape.outputs, tape.state), (kernels, x, state.hidden, tape)


def _backward(
    config: LSTMConfig, compute: Compute, saved: _Saved, cotangents: tuple[Activations, LSTMState]
) -> tuple[Kernels, Activations, LSTMState]:
    kernels, x, first_hidden, tape = saved
    d_outputs, d_state = cotangents
    time = x.shape[1]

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
            partial(update_cell, limit=config.cell_clip), _at(gates, t), _at(tape.cells, t)
        )
        d_gates, d_cell = pull_back((d_state.cell, d_hidden))
        d_state = LSTMState(d_cell, compute.matmul_by_transpose(d_gates, kernels.recurrent))
        return d_state, _put(gates, t, d_gates), d_outputs, _put(unprojected, t, output)

    blank = jnp.zeros(tape.cells.shape, compute.dtype)
    carry = _over_time(time, step, (d_state, tape.gates, d_outputs, blank))
    d_state = carry[0]
    d_gates, d_projected, unprojected = map(_flat, carry[1:])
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
