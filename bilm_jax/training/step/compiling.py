"""Compiling the step with XLA's options for its devices, and checking what became of its FP8."""

from collections.abc import Sequence

import jax

from bilm_jax.config.schema import Config
from bilm_jax.errors import BilmError
from bilm_jax.ops.compute import Compute
from bilm_jax.ops.lstm import float8
from bilm_jax.runtime.devices import compile_options


class Float8UnusedError(BilmError):
    """The compiler has widened matmuls that were meant to be in FP8."""


def compile_lowered(
    step: jax.stages.Lowered, config: Config, compute: Compute, devices: Sequence[jax.Device]
) -> jax.stages.Compiled:
    options = compile_options(
        devices, deterministic=config.cluster.deterministic, emulated=compute.emulated
    )
    compiled = step.compile(options)
    if compute.float8_lstm and not compute.emulated:
        require_float8_calls(compiled.as_text() or "", config)
    return compiled


def require_float8_calls(compiled_text: str, config: Config) -> None:
    """Where XLA cannot use cuBLASLt it widens the operands in silence, and the run would pay for
    FP8's rounding without its speed."""
    each_direction = 2 * config.train.unroll + 1
    wanted = 2 * config.model.lstm.layers * each_direction
    found = float8.count_calls(compiled_text)
    if found < wanted:
        raise Float8UnusedError(
            f"XLA made FP8 calls of only {found} of the LSTM's {wanted} large matmuls on these "
            "devices. Pass --set train.precision=bfloat16."
        )
