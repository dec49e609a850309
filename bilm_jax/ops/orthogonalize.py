"""Muon's Newton-Schulz iteration, which brings a matrix's singular values near 1."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from bilm_jax.ops.compute import Compute

Matrices = Float[Array, "matrices m n"]

_STEPS, (_A, _B, _C) = 5, (3.4445, -4.7750, 2.0315)  # Jordan et al. (2024)
_TINY = 1e-24


def orthogonalize(compute: Compute, stacks: list[Matrices]) -> list[Matrices]:
    """An accelerator iterates in bfloat16, whatever the precision of its other matmuls."""
    if compute.accelerator:
        return _spread(plain, "bfloat16", stacks)
    return _spread(on_gram_matrices, "float32", stacks)


def plain(x: Matrices) -> Matrices:
    """This form is stable in bfloat16."""
    if x.shape[1] > x.shape[2]:
        return plain(x.mT).mT
    x *= lax.rsqrt(jnp.square(x).sum(axis=(1, 2), keepdims=True) + _TINY)
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = _A * x + (_B * gram + _C * gram @ gram) @ x
    return x


def plain_flops(short_side: int, long_side: int) -> int:
    return _STEPS * 2 * short_side**2 * (2 * long_side + short_side)


def on_gram_matrices(x: Matrices) -> Matrices:
    """The same polynomial with two wide matmuls, where `plain` has ten. It needs float32."""
    wide = x.shape[1] <= x.shape[2]
    gram = x @ x.mT if wide else lax.optimization_barrier(x.mT) @ x
    squares = jnp.trace(gram, axis1=1, axis2=2)[:, None, None] + _TINY
    gram, factors = gram / squares, []
    for _ in range(_STEPS):
        factors.append(factor := _A * jnp.eye(gram.shape[1]) + _B * gram + _C * (gram @ gram))
        gram = factor @ (factor @ gram)
    whitening = reduce(lambda product, factor: factor @ product, factors) * lax.rsqrt(squares)
    return whitening @ x if wide else x @ whitening.mT


def exchanged_bytes(count: int, size: int, devices: int) -> list[int]:
    """An accelerator's operand in each collective of `_spread`, for `count` matrices of `size`
    bfloat16 numbers. A stack goes out and back, and a lone matrix is only gathered."""
    return [2 * size * -(-count // devices)] * min(count, 2)


def _spread(
    iterate: Callable[[Matrices], Matrices], dtype: str, stacks: list[Matrices]
) -> list[Matrices]:
    """Gives each device whole matrices, so that the iteration itself needs no collective."""
    mesh = jax.typeof(stacks[0]).sharding.mesh
    if mesh.size <= 1:
        return [iterate(x.astype(dtype)).astype(x.dtype) for x in stacks]

    def sharded(x: Array, axis: int) -> Array:
        spec = [None] * axis + [mesh.axis_names] if x.shape[axis] % mesh.size == 0 else []
        return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*spec)))

    count = len(x := jnp.concatenate(stacks).astype(dtype))
    if count > 1:  # a lone matrix is small, and every device works on all of it
        x = sharded(jnp.pad(x, ((0, -count % mesh.size), (0, 0), (0, 0))), 1)
    x = sharded(iterate(sharded(x, 0)), 0)
    x = sharded(x, 1) if count > 1 else x
    return jnp.split(x[:count].astype(jnp.float32), len(stacks))
