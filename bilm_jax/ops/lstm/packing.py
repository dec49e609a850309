"""Moving bfloat16 numbers four at a time, as one 64-bit integer, in XLA's GPU kernels.

Reading such an integer as four numbers, or the reverse, launches no kernel. Other dtypes and other
hardware take the plain form, which each function states first.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bilm_jax.ops.compute import Compute

_BITS = 16


def interleave(
    compute: Compute, parts: Sequence[Float[Array, "*rows cells"]]
) -> Float[Array, "*rows gates"]:
    """Lays each cell's four gates side by side.

    One kernel writes several results only if they have the same shape, and packed gates have the
    cell's. Joining the gates end to end would take a second kernel, which moves them all again.
    """
    if not _packs(compute, parts[0]):
        return jnp.stack(parts, axis=-1).reshape(*parts[0].shape[:-1], -1)
    with jax.enable_x64():
        packed = jnp.zeros(parts[0].shape, jnp.uint64)
        for i, part in enumerate(parts):
            packed |= lax.bitcast_convert_type(part, jnp.uint16).astype(jnp.uint64) << _BITS * i
        return _unpacked(packed)


def deinterleave(
    compute: Compute, gates: Float[Array, "*rows gates"]
) -> list[Float[Array, "*rows cells"]]:
    """The inverse of `interleave`."""
    if not _packs(compute, gates):
        return [gates[..., i::4] for i in range(4)]
    with jax.enable_x64():
        packed = _packed(gates)
        parts = [(packed >> _BITS * i).astype(jnp.uint16) for i in range(4)]
    return [lax.bitcast_convert_type(part, jnp.bfloat16) for part in parts]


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
        return _unpacked(lax.optimization_barrier(lax.concatenate(packed, 1)))


def _packs(compute: Compute, x: Array) -> bool:
    return compute.has_int64 and x.dtype == jnp.bfloat16


def _packed(x: Array) -> Array:
    return lax.bitcast_convert_type(x.reshape(*x.shape[:-1], -1, 4), jnp.uint64)


def _unpacked(packed: Array) -> Array:
    return lax.bitcast_convert_type(packed, jnp.bfloat16).reshape(*packed.shape[:-1], -1)
