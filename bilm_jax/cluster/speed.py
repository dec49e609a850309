"""The rate of a large matrix product on this hardware, against which utilisation is stated."""

import time

import jax
import numpy as np

from bilm_jax.model.compute import Compute


def product_rate(compute: Compute, repeats: int = 5) -> float:
    """FLOP/s of one device, at its best of a few tries."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    # Not a constant, on which a GPU draws less power and runs faster.
    block = np.random.default_rng(0).standard_normal((size // 16, size), np.float32)
    x = jax.device_put(np.tile(block.astype(jax.numpy.dtype(compute.dtype)), (16, 1)))
    product, seconds = jax.jit(compute.rounded_product), []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        product(x, x).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds[1:])
