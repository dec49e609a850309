"""HDF5 weights with bilm-tf's softmax, against the scores that bilm-tf gave."""

import shutil

import h5py
import numpy as np
import pytest

import bilm_jax
from tests import reference


def write_softmax(path, words=slice(None)):
    recording = np.load(reference.FOLDER / "train_sampled_softmax.npz")
    with h5py.File(path, "a") as file:
        for name in ("softmax/W", "softmax/b"):
            file[name] = recording[f"after/weights/{name}"][words]


@pytest.fixture
def folder(tmp_path):
    """Named as the published files are."""
    (folder := tmp_path / "model").mkdir()
    shutil.copyfile(reference.FOLDER / "weights.hdf5", folder / "elmo_weights.hdf5")
    shutil.copyfile(reference.FOLDER / "options_inference.json", folder / "elmo_options.json")
    shutil.copyfile(reference.FOLDER / "vocab.txt", folder / "vocab-2016-09-10.txt")
    return folder


@pytest.mark.parametrize("name", ["elmo_softmax_weights.hdf5", "softmax.h5", "elmo_weights.hdf5"])
def test_it_scores_as_bilm_tf_did(name, folder, bilm, tmp_path):
    write_softmax(folder / name)
    bilm_jax.export(folder / "elmo_weights.hdf5", tmp_path / "native")
    for model in (folder, tmp_path / "native"):
        result = bilm("eval", model, reference.HELDOUT, "--streams", 1, "--json").json
        assert result["perplexity"] == pytest.approx(224.69939, abs=1e-3)


def test_without_its_vocabulary_the_folder_still_embeds(folder, bilm, tmp_path):
    write_softmax(folder / "elmo_softmax_weights.hdf5")
    (folder / "vocab-2016-09-10.txt").unlink()
    assert bilm("embed", folder, reference.HELDOUT, "--out", tmp_path / "out.hdf5").code == 0
    bilm("eval", folder, reference.HELDOUT).refuses("vocab*.txt", "no softmax")


def test_a_softmax_that_does_not_fit_is_refused(folder, bilm):
    softmax = folder / "elmo_softmax_weights.hdf5"
    write_softmax(softmax, words=slice(50))
    bilm("eval", folder, reference.HELDOUT).refuses("does not match", "vocab-2016-09-10.txt")
    softmax.write_bytes(softmax.read_bytes()[:2000])
    bilm("eval", folder, reference.HELDOUT).refuses(softmax, "truncated")
    h5py.File(softmax, "w").close()
    bilm("eval", folder, reference.HELDOUT).refuses("lacks softmax/W")


def test_another_models_softmax_is_not_taken(folder):
    write_softmax(folder / "other_softmax_weights.hdf5")
    assert bilm_jax.load(folder).stored.read_softmax is None
