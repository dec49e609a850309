"""The unrolled LSTM's three large matmuls, which all involve the joint kernel of `[x, h]`.

They give the gates, the gradient of `[x, h]`, and the gradient of the kernel. `float8.py` has the
same methods in FP8.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from bilm_jax.ops.compute import Compute
from bilm_jax.ops.lstm.packing import deinterleave, interleave, join_rows


class Joint(NamedTuple):
    kernel: Array
    """Its gates are interleaved."""

    @classmethod
    def of(cls, compute: Compute, kernel: Array, x: Array) -> "Joint":
        return cls(interleave(compute, jnp.split(compute.cast(kernel), 4, axis=-1)))

    def for_backward(self, d_outputs: Array) -> "Joint":
        return self

    def round_inputs(self, compute: Compute, inputs: Array) -> Array:
        return compute.cast(inputs)

    def gates(self, compute: Compute, inputs: Array) -> Array:
        return compute.rounded_matmul(inputs, self.kernel)

    def split_gates(self, compute: Compute, gates: Array) -> list[Array]:
        return deinterleave(compute, gates)

    def join_gradients(self, compute: Compute, d_parts: Sequence[Array]) -> Array:
        return interleave(compute, [compute.cast(part) for part in d_parts])

    def input_gradient(self, compute: Compute, d_gates: Array) -> Array:
        return compute.matmul(d_gates, self.kernel.mT)

    def weight_gradients(
        self, compute: Compute, inputs: Sequence[Array], d_gates: Sequence[Array]
    ) -> tuple[Array, Array]:
        """Returns those of the kernel and of the bias, from all positions."""
        joined = jnp.concatenate(d_gates, axis=1)  # XLA joins these in the kernel that sums them
        d_kernel = compute.rounded_matmul(join_rows(compute, inputs).mT, joined)
        return d_kernel, joined.sum(axis=1, dtype=jnp.float32)

    def split_kernel_gradient(self, compute: Compute, d_kernel: Array) -> list[Array]:
        return deinterleave(compute, d_kernel)
