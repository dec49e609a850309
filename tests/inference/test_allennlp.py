"""The drop-in for AllenNLP, against `Model.embed`. `test_peers.py` runs the real one beside it."""

import io
import json

import h5py
import numpy as np
import pytest

import bilm_jax
from tests import reference

torch = pytest.importorskip("torch")
from bilm_jax.torch.allennlp import Elmo, ElmoEmbedder, batch_to_ids  # noqa: E402

FILES = reference.FOLDER / "options_inference.json", reference.FOLDER / "weights.hdf5"
SENTENCES = [["it", "was", "late"], ["yes"], [], ["late", "it"]]


@pytest.fixture(scope="module")
def expected():
    return bilm_jax.load(reference.FOLDER).embed(SENTENCES, "zero")


def test_a_fixed_mix_with_and_without_sentence_boundaries(expected):
    options = {"dropout": 0, "scalar_mix_parameters": [-9e10, 1, -9e10]}
    plain, marked = (Elmo(*FILES, 2, keep_sentence_boundaries=x, **options) for x in (False, True))
    assert plain.get_output_dim() == 16 and not any(x.requires_grad for x in plain.parameters())
    inner, outer = plain(ids := batch_to_ids(SENTENCES)), marked(ids)
    assert outer["mask"].sum(1).tolist() == [5, 3, 2, 4] and len(inner["elmo_representations"]) == 2
    for row, vectors in enumerate(expected):
        own, words = inner["elmo_representations"][1][row], vectors.shape[1]
        np.testing.assert_allclose(own[inner["mask"][row]], vectors[1], atol=1e-5)
        assert torch.equal(outer["elmo_representations"][0][row, 1 : 1 + words], own[:words])
        assert not own[words:].any()


def test_word_ids_more_axes_and_the_names_of_the_mixes():
    elmo = Elmo(*FILES, 1, vocab_to_cache=["@@PADDING@@", "it", "was", "late", "yes"]).eval()
    ids = batch_to_ids(SENTENCES)
    words = torch.tensor([[[1, 2, 3], [4, 0, 0]], [[0, 0, 0], [3, 1, 0]]])
    (flat,), (nested,) = (x["elmo_representations"] for x in (elmo(ids), elmo(ids, words)))
    assert nested.shape == (2, 2, 3, 16) and torch.equal(nested.flatten(0, 1), flat)
    learned = {name for name, x in elmo.named_parameters() if x.requires_grad}
    names = "gamma", *(f"scalar_parameters.{i}" for i in range(3))
    assert learned == {f"scalar_mix_0.{name}" for name in names}


def test_layer_norm_takes_its_statistics_from_the_batch():
    elmo = Elmo(*FILES, 1, False, True, 0, None, True, [-9e10, -9e10, 0])
    (mixed,), mask = elmo(batch_to_ids(SENTENCES)).values()
    assert float(mixed[mask].mean()) == pytest.approx(0, abs=1e-5)
    assert float(mixed[mask].var(correction=0)) == pytest.approx(1) and mixed[0, 1].mean().abs() > 0


def test_the_embedder_and_its_files(expected, tmp_path):
    embedder = ElmoEmbedder(*FILES)
    for ours, vectors in zip(embedder.embed_sentences(SENTENCES, 3), expected, strict=True):
        np.testing.assert_allclose(ours, vectors, atol=1e-5)
    assert embedder.embed_sentence([]).shape == (3, 0, 16)
    embedder.embed_file(io.StringIO("it was late\nyes\n"), tmp_path / "out.hdf5", "average")
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert json.loads(file["sentence_to_index"][0]) == {"it was late": "0", "yes": "1"}
        np.testing.assert_allclose(file["1"], expected[1].mean(axis=0), atol=1e-5)
