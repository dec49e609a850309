"""The rate of a large matrix product on this hardware, against which utilisation is stated."""

import time

import jax
import jax.numpy as jnp

from bilm_jax.model.compute import Compute


def product_rate(compute: Compute, repeats: int = 3) -> float:
    """FLOP/s of one device, at its best of a few tries."""
    size = 8192 if compute.accelerator else 2048
    x, product = jnp.full((size, size), 0.1, compute.dtype), jax.jit(compute.product)
    seconds = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        product(x, x).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds[1:])
