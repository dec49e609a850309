"""Our export of a model that we trained, in the real bilm-tf, AllenNLP and flair: `make peers`."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import bilm_jax
from tests import reference

pytestmark = pytest.mark.drill
TOP = Path(__file__).parents[1]

ALLENNLP = """
import sys, numpy as np, torch
from benchmarks.workers.allennlp_embed import import_elmo
elmo, (model, text, out) = import_elmo(), sys.argv[1:]
ids = elmo.batch_to_ids([line.split() for line in open(text, encoding="utf-8")])
module = elmo.Elmo(f"{model}/options.json", f"{model}/weights.hdf5", 1).eval()
layers = torch.stack(module._elmo_lstm(ids)["activations"], 1)[:, :, 1:].detach()
np.savez(out, *(x[:, :n] for x, n in zip(layers, (ids[..., 0] > 0).sum(1))), ids=ids)
"""

DROP_IN = """
import sys, torch
from benchmarks.workers.allennlp_embed import import_elmo
from bilm_jax.torch import allennlp as ours
theirs, (model, text) = import_elmo(), sys.argv[1:]
sentences = [line.split() for line in open(text, encoding="utf-8")][:8]
words = ["@@PADDING@@", *sorted({word for sentence in sentences for word in sentence})]
numbers = [torch.tensor([words.index(word) for word in sentence]) for sentence in sentences]
ids, numbers = ours.batch_to_ids(sentences), torch.nn.utils.rnn.pad_sequence(numbers, True)
cases = [
    ({}, [ids]),
    ({}, [ids.unflatten(0, (2, 4))]),
    ({"scalar_mix_parameters": [0.3, -1, 2], "do_layer_norm": True}, [ids]),
    ({"keep_sentence_boundaries": True}, [ids]),
    ({"keep_sentence_boundaries": True, "do_layer_norm": True, "requires_grad": True}, [ids]),
    ({"vocab_to_cache": words}, [ids, numbers]),
]
for options, inputs in cases:
    files = f"{model}/options.json", f"{model}/weights.hdf5"
    a, b = (x.Elmo(*files, 2, **options).eval()(*inputs) for x in (ours, theirs))
    assert a.keys() == b.keys() and torch.equal(a["mask"], b["mask"])
    a, b = (torch.stack(x["elmo_representations"]) for x in (a, b))
    assert a.shape == b.shape and a.requires_grad == b.requires_grad
    print((a - b).abs().max().item())

def parts(x):
    bilm, encoded = x._ElmoBiLm(*files)(ids), x._ElmoCharacterEncoder(*files)(ids)
    mixed = x.ScalarMix(3, True, [0.3, -1, 2])(bilm["activations"], bilm["mask"])
    yield from (*bilm["activations"], bilm["mask"], encoded["mask"])
    yield encoded["token_embedding"][encoded["mask"]]
    yield from x.remove_sentence_boundaries(mixed, bilm["mask"])
    mapper = x.ELMoCharacterMapper({"[X]": 7})
    yield torch.tensor([mapper.convert_word_to_char_ids(w) for w in [*words, "[X]", "<S>"]])
for a, b in zip(parts(ours), parts(theirs), strict=True):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    print((a.float() - b.float()).abs().max().item())
"""

# flair 0.15 gave its ELMo class no `to_params`, which its `save` needs. So either the whole tagger
# is pickled, or a subclass adds that, as in docs/allennlp.md.
FLAIR = """
import copy, json, sys, torch
from bilm_jax.torch.allennlp import install_as_allennlp
install_as_allennlp()
import flair
from flair.data import Corpus, Sentence
from flair.embeddings import ELMoEmbeddings
from flair.embeddings.base import register_embeddings
from flair.models import SequenceTagger
from flair.trainers import ModelTrainer

@register_embeddings
class SavableELMo(ELMoEmbeddings):
    def to_params(self):
        return {"whole": self}

    @classmethod
    def from_params(cls, params):
        return params["whole"]

stage, how, text = sys.argv[1:]
lines = [line.split() for line in open(text, encoding="utf-8")]

def labelled():
    sentences = [Sentence(line) for line in lines]
    for token in (token for sentence in sentences for token in sentence):
        token.add_label("size", "long" if len(token.text) > 4 else "short")
    return sentences

def loss(tagger):
    total, words = tagger.eval().forward_loss(labelled())
    return total.item() / words

flair.set_seed(0)
result = {}
if stage == "train":
    corpus = Corpus(labelled() * 20, sample_missing_splits=False)
    kind = ELMoEmbeddings if how == "pickle" else SavableELMo
    embeddings = kind(options_file="options", weight_file="weights")
    tags = corpus.make_label_dictionary("size")
    tagger = SequenceTagger(embeddings, tags, "size", hidden_size=16)
    result["loss_before"] = loss(tagger)
    trainer = ModelTrainer(tagger, corpus)
    trainer.train(".", max_epochs=1, train_with_dev=True, save_final_model=how == "save")
    if how == "pickle":
        torch.save(tagger, "tagger.pt")
elif how == "pickle":
    tagger = copy.deepcopy(torch.load("tagger.pt", weights_only=False))
else:
    tagger = SequenceTagger.load("final-model.pt")
first = Sentence(lines[0])
tagger.predict(first, embedding_storage_mode="cpu")
result["tags"] = [(label.value, label.score) for label in first.get_labels("size")]
result["vectors"] = [token.embedding.tolist() for token in first]
result["loss"] = loss(tagger)
json.dump(result, open(f"{stage}.json", "w"))
"""


def test_the_drop_in_gives_allennlps_results(trained, bilm, tmp_path, record_property):
    if find_spec("allennlp") is None:
        pytest.skip("allennlp is not installed; `make peers` installs it")
    bilm("export", trained, "--format", "hdf5", "--out", tmp_path)
    command = sys.executable, "-c", DROP_IN, tmp_path, reference.HELDOUT
    errors = list(map(float, subprocess.check_output(command, cwd=TOP).split()))
    record_property("largest_error", max(errors))
    assert len(errors) == 15 and max(errors) < 1e-4


@pytest.mark.parametrize("how", ["pickle", "save"])
def test_flair_trains_saves_and_loads_a_tagger(how, trained, bilm, tmp_path, record_property):
    python = TOP / ".venv-flair/bin/python"
    if not python.exists():
        pytest.skip("flair is not installed; `make peers` installs it")
    bilm("export", trained, "--format", "hdf5", "--out", tmp_path / "model")
    shutil.move(tmp_path / "model/options.json", tmp_path / "options")
    shutil.move(tmp_path / "model/weights.hdf5", tmp_path / "weights")
    offline = {"FLAIR_CACHE_ROOT": str(tmp_path / "flair"), "HF_HUB_OFFLINE": "1"}

    def run(stage):
        command = python, "-c", FLAIR, stage, how, reference.HELDOUT
        subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | offline)
        return json.loads((tmp_path / f"{stage}.json").read_text())

    saved = run("train")
    (tmp_path / "weights").unlink()  # the saved tagger must hold them
    loaded = run("load")
    loss_before = saved.pop("loss_before")
    record_property("losses", (loss_before, saved["loss"]))
    assert saved["loss"] < loss_before and loaded == saved
    (layers,) = bilm_jax.load(trained).embed(reference.sentences()[:1], "zero")
    assert len(loaded["tags"]) == layers.shape[1]
    np.testing.assert_allclose(loaded["vectors"], np.concatenate(layers, axis=1), atol=1e-5)


@pytest.mark.parametrize("peer", ["bilm-tf", "allennlp"])
def test_a_peer_gives_our_vectors(peer, trained, bilm, tmp_path, record_property):
    if peer == "bilm-tf":
        command = [TOP / ".venv-bilm-tf/bin/python", "benchmarks/workers/bilm_tf.py", "vectors"]
    else:
        command = [sys.executable, "-c", ALLENNLP]
    if not Path(command[0]).exists() or (peer == "allennlp" and find_spec("allennlp") is None):
        pytest.skip(f"{peer} is not installed; `make peers` installs it")
    bilm("export", trained, "--format", "hdf5", "--out", tmp_path / "model")
    command += tmp_path / "model", reference.HELDOUT, tmp_path / "out.npz"
    # TensorFlow aborts on the flags of a later XLA.
    subprocess.run(command, check=True, cwd=TOP, env=os.environ | {"XLA_FLAGS": ""})
    theirs, ours = (
        np.load(tmp_path / "out.npz"),
        bilm_jax.load(trained).embed(reference.sentences(), "zero"),
    )
    error = max(np.abs(theirs[f"arr_{i}"] - vectors).max() for i, vectors in enumerate(ours))
    record_property("largest_error", float(error))
    assert error < 1e-4
    if peer == "allennlp":
        np.testing.assert_array_equal(bilm_jax.batch_to_ids(reference.sentences()), theirs["ids"])
