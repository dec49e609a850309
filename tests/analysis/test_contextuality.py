import io
import random
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import bilm_jax
from bilm_jax.analysis import geometry
from bilm_jax.analysis.contextuality import Reservoir
from bilm_jax.formats.native import write_native
from tests import reference
from tests.analysis.page import Page

HOSTILE = "</title><script>alert(1)</script>&amp;\"'"


def test_each_measure_on_a_case_worked_out_by_hand():
    vectors = np.array([[3.0, 0], [0, 2], [4, 0]])  # the pairs' cosines are 0, 1 and 0
    assert geometry.self_similarity(vectors) == pytest.approx(1 / 3)
    # Their mean lies along (7, 2).
    assert geometry.intra_sentence_similarity(vectors) == pytest.approx((7 + 2 + 7) / 53**0.5 / 3)
    # The squared singular values are 9 + 16 and 4.
    assert geometry.explainable_variance(vectors) == pytest.approx(25 / 29)


def test_a_reservoir_favours_no_item():
    kept = Counter()
    for seed in range(1000):
        reservoir = Reservoir(2, random.Random(seed))
        for item in range(5):
            reservoir.offer(item)
        kept.update(reservoir.items)
    assert all(340 < kept[item] < 460 for item in range(5))


def test_the_command_equals_the_measures_taken_plainly(bilm, tmp_path):
    source, chance = reference.trained_model(), np.random.default_rng(0)
    large = {n: chance.standard_normal(x.shape, np.float32) / 2 for n, x in source.weights.items()}
    (model := tmp_path / "model").mkdir()
    write_native(replace(source, weights=large), model)  # whose vectors depend much on context
    (text := tmp_path / "text").write_text("a bank closed\n\nthe bank\nthe bank\n")
    layers = bilm("analyze", model, text, "--min-uses", 2, "--json").json["layers"]
    first, second = bilm_jax.load(model).embed([["a", "bank", "closed"], ["the", "bank"]])

    def cosine(a, b):
        return a @ b / np.linalg.norm(a) / np.linalg.norm(b)

    assert layers[0]["self_similarity"] == pytest.approx(1)
    assert layers[0]["explainable_variance"] == pytest.approx(1)
    for layer, x, y in zip(layers, first, second, strict=True):
        assert layer["self_similarity"] == pytest.approx(cosine(x[1], y[1]), abs=1e-5)
        within = np.mean([np.mean([cosine(word, s.mean(0)) for word in s]) for s in (x, y)])
        assert layer["intra_sentence_similarity"] == pytest.approx(within, abs=1e-5)
        assert min(abs(layer["anisotropy"] - cosine(a, b)) for a in x for b in y) < 1e-5
        adjusted = layer["self_similarity"] - layer["anisotropy"]
        assert layer["self_similarity_adjusted"] == pytest.approx(adjusted)
    assert layers[2]["self_similarity"] < 0.999


def test_the_sample_follows_the_seed_and_a_pipe_will_do(bilm, reference_export, monkeypatch):
    def figures(text, seed):
        options = "--sentences", 8, "--min-uses", 2, "--seed", seed, "--json"
        return bilm("analyze", reference_export, text, *options).json

    path = reference.FOLDER / "train.txt"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    assert figures("-", 0) == figures(path, 0) != figures(path, 1)


def test_the_page_shows_every_use_and_keeps_text_as_text(bilm, reference_export, tmp_path):
    (text := tmp_path / "text").write_text(f"a <b> {HOSTILE}\nthe <b> shut\nno <b> is a <b>\n")
    command = "analyze", reference_export, text, "--min-uses", 2, "--out", tmp_path / "a.html"
    assert bilm(*command, "--word", "<b>").code == 0
    page = Page(tmp_path / "a.html")
    assert page.tags["circle"] == 3 * 4 and page.tags["li"] == 2 * 4 * 3
    assert HOSTILE in page.text and not page.tags["script"] and not page.tags["b"]
    assert all(link.startswith("#") for link in page.links)
    assert bilm(*command).code == 0 and not Page(tmp_path / "a.html").tags["circle"]

    bilm(*command, "--word", "absent").refuses("'absent' does not occur")
    bilm(*command, "--min-uses", 9).refuses("--min-uses")
    (tmp_path / "a.html").write_text("mine")
    bilm(*command).refuses("Choose another --out")
    assert (tmp_path / "a.html").read_text() == "mine"
