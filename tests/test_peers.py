"""Our export of a model that we trained, in the real bilm-tf and AllenNLP: `make peers`."""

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
"""


def test_the_drop_in_gives_allennlps_results(trained, bilm, tmp_path, record_property):
    if find_spec("allennlp") is None:
        pytest.skip("allennlp is not installed; `make peers` installs it")
    bilm("export", trained, "--format", "hdf5", "--out", tmp_path)
    command = sys.executable, "-c", DROP_IN, tmp_path, reference.HELDOUT
    errors = list(map(float, subprocess.check_output(command, cwd=TOP).split()))
    record_property("largest_error", max(errors))
    assert len(errors) == 6 and max(errors) < 1e-4


@pytest.mark.parametrize("peer", ["bilm-tf", "allennlp"])
def test_a_peer_gives_our_vectors(peer, trained, bilm, tmp_path, record_property):
    if peer == "bilm-tf":
        command = [TOP / ".venv-bilm-tf/bin/python", "benchmarks/workers/bilm_tf.py", "vectors"]
    else:
        command = [sys.executable, "-c", ALLENNLP]
    if not Path(command[0]).exists() or (peer == "allennlp" and find_spec("allennlp") is None):
        pytest.skip(f"{peer} is not installed; `make peers` installs it")
    bilm("export", trained, "--format", "hdf5", "--out", tmp_path / "model")
    subprocess.run(
        [*command, tmp_path / "model", reference.HELDOUT, tmp_path / "out.npz"], check=True, cwd=TOP
    )
    theirs, ours = (
        np.load(tmp_path / "out.npz"),
        bilm_jax.load(trained).embed(reference.sentences(), "zero"),
    )
    error = max(np.abs(theirs[f"arr_{i}"] - vectors).max() for i, vectors in enumerate(ours))
    record_property("largest_error", float(error))
    assert error < 1e-4
    if peer == "allennlp":
        np.testing.assert_array_equal(bilm_jax.batch_to_ids(reference.sentences()), theirs["ids"])
