import contextlib
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from bilm_jax.config.loading import load_config
from bilm_jax.corpus.mixture import Mixture
from bilm_jax.corpus.store import open_corpus
from bilm_jax.parallel.mesh import make_mesh
from bilm_jax.training.step.batches import Batches
from tests import tiny


def test_batches_made_by_several_threads_in_any_order_are_the_same(corpus):
    """As for accelerators, and around an epoch's end, where the shuffles change."""
    config, opened = load_config(str(tiny.CONFIG)), open_corpus(corpus)
    data = [Mixture.of(opened, config) for _ in range(2)]
    alone, shared = (Batches(own, config, make_mesh(jax.devices()[:2])) for own in data)
    steps = (
        data[0].data_order.steps_per_epoch + np.random.default_rng(0).permutation(12) - 6
    ).tolist()
    expected = {step: jax.device_get(alone.at(step)) for step in sorted(steps)}
    with ThreadPoolExecutor(3) as pool:
        for step, batch in zip(steps, pool.map(shared.at, steps), strict=True):
            jax.tree.map(np.testing.assert_array_equal, jax.device_get(batch), expected[step])


def test_the_batches_that_threads_build_ahead_are_those_of_their_steps(corpus):
    config = load_config(str(tiny.CONFIG))
    data = Mixture.of(open_corpus(corpus), config)
    batches = Batches(data, config, make_mesh(jax.devices()[:2]))
    first = data.data_order.steps_per_epoch - 5
    with contextlib.closing(batches.starting_at(first, threads=3)) as upcoming:
        for step, batch in zip(range(first, first + 70), upcoming, strict=False):
            jax.tree.map(np.testing.assert_array_equal, batch, batches.on_host(step))
