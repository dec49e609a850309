"""On random tokens nothing can be learned, unless the answer leaks into the input."""

import numpy as np
import pytest

from bilm_jax.corpus.sentences import Stream
from tests import tiny

WORDS, LENGTH = 16, 24
# The best that can be done knowing only how often a sentence ends, and knowing exactly when.
AT_CHANCE = np.log(WORDS) * LENGTH / (LENGTH + 1)


def heldout_losses(bilm, folder):
    random = np.random.default_rng(0)
    for name, lines in (("train", 1500), ("heldout", 150)):
        rows = random.choice(list("abcdefghijklmnop"), (lines, LENGTH))
        (folder / name).write_text("".join(" ".join(row) + "\n" for row in rows))
    bilm("prepare", folder / "train", "--heldout", folder / "heldout", "--out", folder / "corpus")
    settings = "train.steps=400", "eval.every_steps=400", "checkpoint.every_steps=0"
    settings += "log.every_steps=400", "model.lstm.layers=1"
    assert bilm(*tiny.train_arguments(folder / "corpus", folder / "run", *settings)).code == 0
    return [
        np.log(tiny.metrics(folder / "run", f"heldout_{direction}_perplexity")[400])
        for direction in ("forward", "backward")
    ]


def check_at_chance(losses):
    for direction, loss in zip(("forward", "backward"), losses, strict=True):
        assert AT_CHANCE - 0.02 < loss < AT_CHANCE + 0.3, direction


def test_heldout_loss_stays_at_chance_in_both_directions(bilm, tmp_path):
    check_at_chance(heldout_losses(bilm, tmp_path))


def test_the_same_check_catches_a_backward_model_that_sees_its_target(bilm, tmp_path, monkeypatch):
    honest = Stream.read

    def leaking(self, positions, backward):
        read = honest(self, positions, backward)
        return read._replace(inputs=read.targets) if backward else read

    def leaking_rows(self, starts, length, backward):
        return np.stack(leaking(self, starts[:, None] + np.arange(length), backward)[:2])

    monkeypatch.setattr(Stream, "read", leaking)
    monkeypatch.setattr(Stream, "read_rows", leaking_rows)
    losses = heldout_losses(bilm, tmp_path)
    assert losses[1] < AT_CHANCE - 0.5
    with pytest.raises(AssertionError, match="backward"):
        check_at_chance(losses)
