"""Scores, vectors and perplexities recorded from bilm-tf."""

import json

import h5py
import numpy as np
import pytest

import bilm_jax
from tests import reference

RECORDED = json.loads((reference.FOLDER / "heldout_perplexity.json").read_text())


def test_one_carried_stream_is_bilm_tf_at_batch_size_one(bilm, reference_export):
    result = bilm("eval", reference_export, reference.HELDOUT, "--streams", 1, "--json").json
    assert result["perplexity"] == pytest.approx(224.69939, abs=1e-3)
    assert (result["targets"], result["state"]) == (103, "carried")
    words, known = reference.HELDOUT.read_text("utf-8").split(), (reference.FOLDER / "vocab.txt")
    assert result["oov_rate"] == np.mean([w not in known.read_text("utf-8").split() for w in words])


@pytest.mark.parametrize("streams", [1, 4, 64])
def test_zero_state_perplexity_counts_each_target_once(bilm, reference_export, streams):
    options = "--state", "zero", "--streams", streams, "--json"
    result = bilm("eval", reference_export, reference.HELDOUT, *options).json
    for key, expected in RECORDED["zero_state"].items():
        assert result[key] == pytest.approx(expected, rel=1e-5)


def test_scores(bilm, reference_export):
    recorded = np.load(reference.FOLDER / "heldout_nll.npz")
    lines = bilm("score", reference_export, reference.HELDOUT, "--state", "zero").out.splitlines()
    assert [json.loads(line)["tokens"] for line in lines] == reference.sentences()
    for i, line in enumerate(map(json.loads, lines)):
        *words, marker = -recorded[f"{i}/backward/nll"]
        np.testing.assert_allclose(line["forward"], -recorded[f"{i}/forward/nll"], atol=1e-4)
        np.testing.assert_allclose(line["backward"], [*words[::-1], marker], atol=1e-4)


def test_embeddings(bilm, reference_export, tmp_path):
    recorded, out = np.load(reference.FOLDER / "heldout_embeddings.npz"), tmp_path / "out.hdf5"
    assert (
        bilm("embed", reference_export, reference.HELDOUT, "--out", out, "--state", "zero").code
        == 0
    )
    direct = bilm_jax.load(reference_export).embed(reference.sentences(), state="zero")
    with h5py.File(out) as file:
        assert set(file) == set(recorded)
        for key in recorded:
            np.testing.assert_allclose(file[key], recorded[key], atol=1e-5)
            np.testing.assert_allclose(direct[int(key)], recorded[key], atol=1e-5)


def test_warm_is_the_state_carried_out_of_the_passage(bilm, reference_export, tmp_path):
    from bilm_jax.text.passage import warm_passage
    from bilm_jax.text.tokenizers import Tokenizer

    def total_loss(lines, *options):
        (tmp_path / "text").write_text("\n".join(lines))
        result = bilm("eval", reference_export, tmp_path / "text", "--json", *options).json
        return np.log(result["perplexity"]) * result["targets"]

    passage, sentence = [" ".join(s) for s in warm_passage(Tokenizer())], "it was late ."
    carried = total_loss([*passage, sentence], "--streams", 1) - total_loss(passage, "--streams", 1)
    assert total_loss([sentence], "--state", "warm") == pytest.approx(carried, abs=1e-4)
    assert total_loss([sentence], "--state", "zero") != pytest.approx(carried, abs=1e-2)
