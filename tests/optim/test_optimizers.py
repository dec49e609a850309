"""The optimisers' arithmetic, and that a new one needs only its file and its name."""

import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bilm_jax.config.schema import OptimizerConfig
from bilm_jax.optim import adagrad, build_optimizer
from bilm_jax.optim.optimizer import Optimizer, descend
from bilm_jax.optim.schedule import rate_factor
from tests import tiny


def test_the_rate_rises_falls_and_then_stays():
    config = OptimizerConfig(warmup_steps=4, decay_to=0.2, decay_steps=8)
    factors = [rate_factor(config, jnp.int32(step)) for step in (0, 1, 4, 8, 99)]
    assert factors == pytest.approx([0.25, 0.5 * 0.9, 0.6, 0.2, 0.2])


@pytest.mark.parametrize(
    "shape, quarter", [("linear", 0.8), ("cosine", 0.2 + 0.4 * (1 + 0.5**0.5))]
)
def test_the_rate_may_stay_at_its_peak_before_it_decays(shape, quarter):
    config = OptimizerConfig(decay_to=0.2, decay_start=10, decay_steps=8, decay_shape=shape)
    factors = [rate_factor(config, jnp.int32(step)) for step in (0, 10, 12, 14, 18, 99)]
    assert factors == pytest.approx([1, 1, quarter, 0.6, 0.2, 0.2])


def test_dense_weights_follow_optax_adam():
    dense = build_optimizer(OptimizerConfig(name="adam", betas=(0.8, 0.9))).dense
    adam, ours = optax.adam(0.1, 0.8, 0.9), jnp.ones(5)
    theirs, their_state, our_state = ours, adam.init(ours), dense.init(ours)
    for count, gradient in enumerate(np.random.default_rng(0).standard_normal((4, 5), np.float32)):
        ours, our_state = descend(dense, gradient, ours, our_state, 0.1, jnp.int32(count))
        change, their_state = adam.update(gradient, their_state)
        theirs += change
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_a_row_has_one_accumulator_that_forgets():
    config = OptimizerConfig(name="adam", initial_accumulator=22, table_memory=0.5)
    table, rows = build_optimizer(config).table, {"table": jnp.zeros((2, 2)), "bias": jnp.zeros(2)}
    gradients = {"table": jnp.array([[1.0, 3], [0, 0]]), "bias": jnp.array([-5.0, 0])}
    rows, after = descend(table, gradients, rows, table.init(rows), 2.0, jnp.int32(0))
    np.testing.assert_allclose(after["accumulators"]["table"], [16, 11])
    np.testing.assert_allclose(rows["table"], [[-0.5, -1.5], [0, 0]], rtol=1e-6)
    np.testing.assert_allclose(rows["bias"], [10 / 6, 0], rtol=1e-6)


def test_an_optimizer_whose_state_is_any_pytree_resumes_exactly(
    corpus, bilm, tmp_path, monkeypatch
):
    """This state has a chain's tuple, an integer count, bfloat16 arrays and masked-out leaves."""

    def build(config):
        lion = optax.scale_by_lion(mu_dtype=jnp.bfloat16)
        matrices = optax.masked(optax.trace(0.5), lambda w: jax.tree.map(lambda x: x.ndim > 1, w))
        return Optimizer(
            optax.chain(matrices, lion, optax.scale(0.01)), adagrad.build(config).table
        )

    monkeypatch.setitem(sys.modules, "bilm_jax.optim.adam", SimpleNamespace(build=build))
    # No other test has these betas, so no compiled step is shared with the real Adam.
    settings = "optimizer={name: adam, betas: [0.1, 0.1]}", "eval.every_steps=0"
    for run, steps in (("whole", 4), ("resumed", 2), ("resumed", 4)):
        result = bilm(
            *tiny.train_arguments(corpus, tmp_path / run, *settings, f"train.steps={steps}")
        )
        assert result.code == 0, result.err
    whole, resumed = (tiny.checkpoint(tmp_path / run) for run in ("whole", "resumed"))
    tiny.assert_same_bits(whole, resumed)
    assert whole["1.count"] == 4 and whole["1.mu.lstm0.bias"].dtype == jnp.bfloat16
    assert "0.inner_state.trace.lstm0.bias" in whole
    assert "0.inner_state.trace.encoder.filter0.bias" not in whole
