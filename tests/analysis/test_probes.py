"""On a tiny biLM whose text has two senses of "bank", with the cue on one side of it."""

import itertools

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import bilm_jax
from bilm_jax.analysis.probes import nearest_centroid
from tests import tiny

CUES = {"river": ["muddy", "fish", "boat"], "money": ["loan", "cash", "teller"]}
FILLERS = ["the", "a", "we", "saw", "old", "that"]
BANK = 2


def uses(side, count, seed):
    """Pairs of sentences that differ only in the cue, which lies two words from "bank"."""
    random = np.random.default_rng(seed)
    for _ in range(count // 2):
        words = [*random.choice(FILLERS, 2), "bank", *random.choice(FILLERS, 2)]
        for sense, cues in CUES.items():
            words[0 if side == "left" else -1] = random.choice(cues)
            yield list(words), sense


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from bilm_jax import train

    folder, lines = tmp_path_factory.mktemp("senses"), []
    for side in ("left", "right"):
        for words, sense in uses(side, 1000, 0):
            # In training, a word on the other side agrees, which makes the cue worth remembering.
            words[3 if side == "left" else 1] = sense
            lines.append(" ".join(words))
    (folder / "text").write_text("\n".join(lines))
    corpus = tiny.make_corpus(folder, folder / "text")
    settings = [
        "model.lstm={cells: 32, dim: 12}",
        "softmax.negatives=null",
        "optimizer={name: adam, learning_rate: 0.01, table_learning_rate: 0.1, decay_to: 0.1}",
        "train={steps: 400, global_batch: 16, unroll: 12, dropout: 0.0, state_resets: 0.1}",
        "log.every_steps=100",
        "eval.every_steps=0",
        "checkpoint.every_steps=0",
    ]
    assert train(str(tiny.CONFIG), corpus, folder / "run", overrides=settings).state == "finished"
    return folder / "run"


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_direction_reads_the_cues_behind_it_and_only_those(model, side):
    sentences, senses = zip(*uses(side, 400, 1), strict=True)
    vectors = np.array(bilm_jax.load(model).embed(sentences))[:, :, BANK]

    def accuracy(x):
        return LogisticRegression().fit(x[:200], senses[:200]).score(x[200:], senses[200:])

    assert accuracy(vectors[:, 0]) == 0.5
    for layer in (1, 2):
        forward, backward = np.split(vectors[:, layer], 2, axis=1)
        seeing, blind = (forward, backward) if side == "left" else (backward, forward)
        assert accuracy(seeing) > 0.95 and accuracy(blind) == pytest.approx(0.5, abs=0.02)


def both_sides(seed):
    return list(itertools.chain(uses("left", 100, seed), uses("right", 100, seed)))


@pytest.mark.slow
def test_the_sense_probe_finds_the_cue_only_in_contextual_layers(model, bilm, tmp_path):
    for seed, name in enumerate(["train", "test"]):
        rows = [
            f"bank%{sense}\t{BANK}\t{' '.join(words)}\n"
            for words, sense in uses("right", 200, seed)
        ]
        (tmp_path / name).write_text("".join(rows) + f"{name}%1\t0\t{name}\n")
    files = "--train", tmp_path / "train", "--test", tmp_path / "test"
    result = bilm("probe", "senses", model, *files, "--json").json
    assert result["unseen_lemmas"] == 1
    assert result["baseline"] == result["layers"][0]["accuracy"] == 100 / 201
    best = max(result["layers"], key=lambda layer: layer["accuracy"])
    assert best["accuracy"] > 0.9 and best["accuracy"] > best["untrained_accuracy"]


@pytest.mark.slow
def test_the_tag_probe_reads_both_sides_from_the_concatenation(model, bilm, tmp_path):
    for seed, name in enumerate(["train", "test"]):
        with open(tmp_path / name, "w") as file:
            for words, sense in both_sides(seed):
                file.writelines([*(f"{w}\t{sense if w == 'bank' else 'X'}\n" for w in words), "\n"])
    files = "--train", tmp_path / "train", "--test", tmp_path / "test"
    result = bilm("probe", "pos", model, *files, "--json").json
    assert (result["commonest_tag"], result["baseline"]) == (0.8, 0.9)
    accuracies = [layer["accuracy"] for layer in result["layers"]]
    assert accuracies[0] == 0.9 and max(accuracies) > 0.98
    assert "90.0%" in bilm("probe", "pos", model, *files).out


def test_the_nearest_centroid_is_by_angle_and_a_tie_goes_to_the_first():
    centroids = np.array([[[9.0, 0], [2, 2]], [[0, 1], [1, 1]]])
    assert nearest_centroid(centroids, np.array([[3.0, 4], [1, 1]])).tolist() == [1, 0]
