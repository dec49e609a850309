"""Moving bfloat16 or FP8 numbers four at a time, as one integer, in XLA's GPU kernels.

Reading such an integer as four numbers, or the reverse, launches no kernel. Other dtypes and other
hardware take the plain form, which each function states first.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from bilm_jax.ops.compute import Compute


def interleave(
    compute: Compute, parts: Sequence[Float[Array, "*rows cells"]]
) -> Float[Array, "*rows gates"]:
    """Lays each cell's four gates side by side.

    One kernel writes several results only if they have the same shape, and packed gates have the
    cell's. Joining the gates end to end would take a second kernel, which moves them all again.
    """
    if not _packs(compute, parts[0]):
        return jnp.stack(parts, axis=-1).reshape(*parts[0].shape[:-1], -1)
    bits = 8 * parts[0].itemsize
    with jax.enable_x64():
        packed = jnp.zeros(parts[0].shape, f"uint{4 * bits}")
        for i, part in enumerate(parts):
            packed |= lax.bitcast_convert_type(part, f"uint{bits}").astype(packed.dtype) << bits * i
        return _unpacked(packed, parts[0].dtype)


def deinterleave(
    compute: Compute, gates: Float[Array, "*rows gates"]
) -> list[Float[Array, "*rows cells"]]:
    """The inverse of `interleave`."""
    if not _packs(compute, gates):
        return [gates[..., i::4] for i in range(4)]
    bits = 8 * gates.itemsize
    with jax.enable_x64():
        packed = _packed(gates)
        parts = [(packed >> bits * i).astype(f"uint{bits}") for i in range(4)]
    return [lax.bitcast_convert_type(part, gates.dtype) for part in parts]


def join_rows(
    compute: Compute,
    parts: Sequence[Float[Array, "direction rows width"]],
) -> Float[Array, "direction joined width"]:
    """XLA's kernel for many parts moves one element in each thread. With elements of two bytes, it
    reached a quarter of an H100's memory bandwidth."""
    if not _packs(compute, parts[0]) or parts[0].shape[-1] % 4:
        return jnp.concatenate(parts, axis=1)
    with jax.enable_x64():
        # Without the barriers, XLA would join the bfloat16 arrays after all.
        packed = lax.optimization_barrier([_packed(part) for part in parts])
        return _unpacked(lax.optimization_barrier(lax.concatenate(packed, 1)), parts[0].dtype)


def _packs(compute: Compute, x: Array) -> bool:
    return compute.has_int64 and x.itemsize <= 2


def _packed(x: Array) -> Array:
    return lax.bitcast_convert_type(x.reshape(*x.shape[:-1], -1, 4), f"uint{32 * x.itemsize}")


def _unpacked(packed: Array, dtype: DTypeLike) -> Array:
    return lax.bitcast_convert_type(packed, dtype).reshape(*packed.shape[:-1], -1)
