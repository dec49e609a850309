import numpy as np
import pytest

from bilm_jax.corpus.store import open_corpus
from bilm_jax.runs.opening import open_model
from tests import reference, tiny

SMALL = "train.global_batch=8", "train.unroll=5", "softmax.negatives=12"
STILL = "optimizer.learning_rate=1e-12", "train.steps=1"


def adapt(bilm, corpus, run, model, *settings, preset="adapt"):
    result = bilm(
        *tiny.train_arguments(corpus, run, *SMALL, *settings, config=preset), "--init-from", model
    )
    assert result.code == 0, result.err
    return open_model(run)


@pytest.mark.slow
def test_hdf5_alone_warms_a_fresh_softmax_up_first(bilm, corpus, tmp_path):
    run, settings = tmp_path / "run", ("checkpoint={every_steps: 1, keep: 20}", "train.steps=10")
    assert adapt(bilm, corpus, run, reference.FOLDER, *settings).config == reference.config().model
    start = reference.trained_model().weights
    tiny.assert_same_bits(open_model(run, 2).weights, start)
    assert open_model(run, 2).read_softmax()[1]["softmax.bias"].any()
    assert all((x != start[name]).any() for name, x in open_model(run, 3).weights.items())

    assert bilm(*tiny.train_arguments(corpus, run, "train.steps=11", config="adapt")).code == 0
    bilm("export", run, "--format", "hdf5", "--out", tmp_path / "out")
    tiny.assert_same_bits(open_model(tmp_path / "out").weights, open_model(run, 11).weights)


@pytest.mark.slow
def test_rows_and_accumulators_are_carried_over_by_word(bilm, trained, tmp_path):
    corpus = tiny.make_corpus(tmp_path, reference.HELDOUT, max_size=60)
    old, new = open_model(trained), adapt(bilm, corpus, tmp_path / "run", trained, *STILL)
    (old_words, old_rows), (words, rows) = old.read_softmax(), new.read_softmax()
    assert words.words == open_corpus(corpus).vocabulary.words
    ids = old_words.ids(words.words)
    unknown = ids == old_words.unk
    assert 5 < unknown.sum() < 50
    np.testing.assert_allclose(rows["softmax.table"], old_rows["softmax.table"][ids], atol=1e-9)
    shared = np.exp(rows["softmax.bias"][unknown]).sum()
    assert shared == pytest.approx(np.exp(old_rows["softmax.bias"][old_words.unk]), rel=1e-5)
    before, after = old.read_accumulators(), new.read_accumulators()
    assert (after["softmax.bias"] >= before["softmax.bias"][ids])[~unknown].all()
    assert (after["lstm1.bias"] >= before["lstm1.bias"]).all() and before["lstm1.bias"].max() > 1.01


@pytest.mark.slow
def test_the_fast_preset_starts_from_the_models_weights_and_bias(bilm, corpus, trained, tmp_path):
    still = *STILL, "optimizer.table_learning_rate=1e-12"
    new = adapt(bilm, corpus, tmp_path / "run", trained, *still, preset="adapt-fast")
    old = open_model(trained)
    assert new.config == old.config
    before, after = (model.weights | model.read_softmax()[1] for model in (old, new))
    for name, x in before.items():
        np.testing.assert_allclose(after[name], x, atol=1e-6, err_msg=name)


def test_mistakes(bilm, corpus, tmp_path):
    bilm(*tiny.train_arguments(corpus, tmp_path / "a", *SMALL, config="adapt")).refuses(
        "--init-from"
    )
    other = bilm(*tiny.train_arguments(corpus, tmp_path / "a"), "--init-from", reference.FOLDER)
    other.refuses("model.lstm.cells is 16, but the model has 20", "adapt")
    assert not any(tmp_path.iterdir())
