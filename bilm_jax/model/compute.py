"""Matrix products in the precision and the form that suit the hardware."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


@dataclass(frozen=True)
class Compute:
    """Products take their operands in `dtype` and accumulate in float32."""

    dtype: str = "float32"
    accelerator: bool = False
    unroll: bool = False

    def cast(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def product(self, a: Float[Array, "*b m k"], b: Float[Array, "*b k n"]) -> Array:
        # Without HIGHEST, GPUs and TPUs quietly round float32 operands to fewer bits.
        precision = lax.Precision.HIGHEST if self.dtype == "float32" else None
        return jnp.matmul(
            self.cast(a), self.cast(b), precision=precision, preferred_element_type=jnp.float32
        )

    def rounded_product(self, a: Float[Array, "*b m k"], b: Float[Array, "*b k n"]) -> Array:
        """A product written in `dtype`, for large results whose float32 copy would be wasted."""
        return self.product(a, b) if self.dtype == "float32" else self.cast(a) @ self.cast(b)

    def outer_sum(self, a: Float[Array, "*b m k"], b: Float[Array, "*b m n"]) -> Array:
        """`a.T @ b`, the form of every weight gradient."""
        if self.accelerator:
            return self.product(a.mT, b)
        # XLA's fast CPU kernel refuses a transposed left side, and folds one in unless stopped.
        if a.shape[-1] <= b.shape[-1]:
            return self.product(lax.optimization_barrier(a.mT), b)
        return lax.optimization_barrier(self.product(lax.optimization_barrier(b.mT), a)).mT


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def matmul(compute: Compute, x: Float[Array, "*b m k"], kernel: Float[Array, "*b k n"]) -> Array:
    """A product whose gradients are products in `compute.dtype` too; autodiff's are float32."""
    return compute.product(x, kernel)


def _matmul_forward(compute: Compute, x: Array, kernel: Array) -> tuple[Array, Any]:
    return compute.product(x, kernel), (compute.cast(x), compute.cast(kernel))


def _matmul_backward(compute: Compute, saved: Any, dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return compute.product(dy, kernel.mT), compute.outer_sum(x, dy)


matmul.defvjp(_matmul_forward, _matmul_backward)
