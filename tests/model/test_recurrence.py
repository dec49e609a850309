import jax
import numpy as np
import pytest

from bilm_jax.config.schema import LSTMConfig
from bilm_jax.model.cell import LSTMState
from bilm_jax.model.compute import Compute
from bilm_jax.model.recurrence import Kernels, run_layer
from bilm_jax.model.unrolled import run_unrolled


@pytest.mark.parametrize("dim", [4, 8], ids=["projected", "not projected"])
def test_unrolling_gives_the_loops_values_and_gradients(dim):
    config = LSTMConfig(cells=8, dim=dim, cell_clip=0.7, projection_clip=0.4)
    rows, random = 6, np.random.default_rng(0)

    def normal(*shape):
        return random.standard_normal((2, *shape), np.float32) / 2

    projection = normal(8, dim) if config.projects else None
    kernels = Kernels(normal(dim, 32), normal(dim, 32), normal(32), projection)
    inputs = kernels, normal(3, rows, dim), LSTMState(normal(rows, 8), normal(rows, dim))

    def both_passes(layer):
        outputs, pull_back = jax.vjp(lambda *x: layer(config, Compute(), *x), *inputs)
        return jax.tree.leaves((outputs, pull_back(outputs)))

    run = jax.jit(both_passes, static_argnums=0)
    for ours, theirs in zip(run(run_unrolled), run(run_layer), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
