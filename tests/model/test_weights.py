import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from bilm_jax.config.loading import load_config
from bilm_jax.formats.stored_model import dense_shapes
from bilm_jax.model.bilm import BiLM, row_dropout
from bilm_jax.model.softmax import Softmax
from bilm_jax.model.weights import fresh, named_arrays


@pytest.mark.parametrize(
    "preset, millions", [("elmo", 93.6), ("elmo-medium", 28.0), ("elmo-small", 13.6)]
)
def test_published_sizes(preset, millions):
    shapes = dense_shapes(load_config(preset).model).values()
    assert round(sum(map(math.prod, shapes)) / 1e6, 1) == millions


def uniform(limit):
    return stats.uniform(-limit, 2 * limit)


def assert_drawn_from(values, distribution, name):
    assert stats.kstest(np.ravel(values)[:50_000], distribution.cdf).pvalue > 1e-3, name


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_every_initialiser(activation):
    encoder = f"model.encoder={{activation: {activation}, filters: [[2, 96], [5, 160]]}}"
    arrays = named_arrays(BiLM(fresh(jax.random.key(0)), load_config("mini", [encoder]).model))
    expected = {"encoder.characters": uniform(1)}
    for i, width in enumerate((2, 5)):
        tanh = stats.norm(0, (width * 16) ** -0.5)
        expected[f"encoder.filter{i}.kernel"] = uniform(0.05) if activation == "relu" else tanh
    for name in ("highway0.gate", "highway0.transform", "projection"):
        expected[f"encoder.{name}.kernel"] = stats.norm(0, 256**-0.5)
    for layer in ("lstm0", "lstm1"):
        whole_kernel = uniform((6 / (2 * 128 + 4 * 512)) ** 0.5)
        expected[f"{layer}.input_kernel"] = expected[f"{layer}.recurrent_kernel"] = whole_kernel
        expected[f"{layer}.projection"] = uniform((6 / (512 + 128)) ** 0.5)
    for name, values in arrays.items():
        if name.endswith("bias"):
            assert np.all(values == (-2 if "gate" in name else 0)), name
        else:
            assert_drawn_from(values, expected[name], name)
    assert not np.array_equal(*arrays["lstm0.input_kernel"])
    assert not np.array_equal(arrays["lstm0.projection"], arrays["lstm1.projection"])


def test_a_softmax_row_depends_on_its_id_alone():
    whole = Softmax.fresh_shard(jax.random.key(0), jnp.arange(600), 64)
    share = Softmax.fresh_shard(jax.random.key(0), jnp.arange(1, 600, 3), 64)
    assert_drawn_from(whole.table[...], stats.norm(0, 1 / 8), "table")
    assert not whole.bias[...].any()
    np.testing.assert_array_equal(share.table[...], whole.table[...][1::3])


def test_dropout_is_fresh_everywhere_and_follows_the_row():
    keys, ones = jax.random.split(jax.random.key(0), 6), jnp.ones((2, 20, 6, 256))
    masks = np.stack([row_dropout(0.1, keys)(ones, site) for site in range(3)])
    np.testing.assert_allclose(np.unique(masks), [0, 1 / 0.9], rtol=1e-6)
    assert (masks == 0).mean() == pytest.approx(0.1, abs=0.003)
    assert len(np.unique(masks.reshape(-1, 256), axis=0)) == 3 * 2 * 20 * 6
    np.testing.assert_array_equal(row_dropout(0.1, keys[4:])(ones[:, :, 4:], 1), masks[1][:, :, 4:])
