"""The fast recipe: it resumes and shards like the paper's."""

import json

import numpy as np
import pytest

from bilm_jax.corpus.store import open_corpus
from tests import tiny

FAST = (
    "softmax={initial_bias: unigram, initial_scale: 0.1}",
    "optimizer={name: muon, learning_rate: 0.01, table_learning_rate: 0.05, warmup_steps: 3}",
    "optimizer={initial_accumulator: 0.001, decay_to: 0.1, decay_hold: 0.3}",
    "optimizer={weight_decay: 0.1, character_boost: 2}",
    "train={steps: 10, state_resets: 0.2}",
    "eval.every_steps=0",
)


@pytest.fixture(scope="module")
def fast(tmp_path_factory, corpus):
    from bilm_jax import train

    run = tmp_path_factory.mktemp("fast") / "run"
    assert train(str(tiny.CONFIG), corpus, run, overrides=FAST).state == "finished"
    return run


@pytest.mark.slow
def test_the_bias_starts_at_the_unigram_model_and_the_table_has_a_value_a_row(fast, corpus):
    arrays, unigram = tiny.checkpoint(fast, 5), np.log(open_corpus(corpus).frequencies)
    assert np.abs(arrays["weights.softmax.bias"] - unigram).max() < 0.25 < unigram.std()
    assert arrays["accumulators.softmax.table"].shape == (101,)
    assert arrays["momenta.lstm0.projection"].any() and "means.lstm0.projection" not in arrays


def test_it_resumes_exactly_and_an_extension_keeps_the_decay(fast, corpus, bilm, tmp_path):
    short = *FAST, "train.steps=4", "optimizer.decay_steps=10"
    assert bilm(*tiny.train_arguments(corpus, tmp_path, *short)).code == 0
    assert bilm(*tiny.train_arguments(corpus, tmp_path, *FAST, "train.steps=12")).code == 0
    tiny.assert_same_bits(tiny.checkpoint(tmp_path, 10), tiny.checkpoint(fast, 10))
    for run in (fast, tmp_path):
        assert (
            json.loads((run / "run.json").read_text())["config"]["optimizer"]["decay_steps"] == 10
        )
    changed = tiny.train_arguments(corpus, tmp_path, *FAST, "optimizer.decay_steps=20")
    bilm(*changed).refuses("optimizer.decay_steps is 20")


@pytest.mark.slow
def test_one_device_in_microbatches_gives_the_run_of_four_devices(fast, corpus, tmp_path):
    settings = *FAST, "cluster.microbatches=2", "log.profile_steps=[3, 4]"
    command = tiny.train_arguments(corpus, tmp_path / "run", *settings)
    assert tiny.spawn(command, tmp_path / "log").wait(300) == 0
    assert tiny.metrics(tmp_path / "run") == pytest.approx(tiny.metrics(fast), abs=1e-4)
    theirs = tiny.checkpoint(fast)
    for name, array in tiny.checkpoint(tmp_path / "run").items():
        np.testing.assert_allclose(array, theirs[name], atol=1e-4, rtol=1e-4, err_msg=name)
    assert any((tmp_path / "run/profile").rglob("*.xplane.pb"))
    assert all(0 < x < 1 for x in tiny.metrics(tmp_path / "run", "utilisation").values())


def test_microbatches_must_divide_a_devices_rows(corpus, bilm, tmp_path):
    arguments = tiny.train_arguments(corpus, tmp_path / "run", "cluster.microbatches=3")
    bilm(*arguments).refuses("cluster.microbatches is 3", "2 rows")


def test_either_optimizer_can_start_from_the_others_run(fast, trained, corpus, bilm, tmp_path):
    for i, (start, settings) in enumerate([(fast, ()), (trained, FAST)]):
        command = tiny.train_arguments(corpus, tmp_path / str(i), *settings, "train.steps=10")
        assert bilm(*command, "--set", "eval.every_steps=0", "--init-from", start).code == 0
        before, after = tiny.checkpoint(start), tiny.checkpoint(tmp_path / str(i), 5)
        assert ("means.lstm0.bias" in after) == bool(settings)
        bias, others = "weights.softmax.bias", tiny.checkpoint(fast if settings else trained)
        near, far = (np.abs(after[bias] - x[bias]).mean() for x in (before, others))
        assert near < far / 4
