"""Numbers recorded from bilm-tf; `fixtures/reference/FORMAT.md` describes them."""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "fixtures" / "reference"
HELDOUT = FOLDER / "heldout.txt"


def config(*settings):
    from bilm_jax.config.loading import load_config

    return load_config(str(FOLDER / "options.json"), settings)


def sentences():
    return [line.split() for line in HELDOUT.read_text("utf-8").splitlines()]


def group(recording, prefix):
    return {k.removeprefix(prefix): recording[k] for k in recording if k.startswith(prefix)}


def as_ours(theirs):
    from bilm_jax.formats.bilm_tf_names import from_bilm_tf

    softmax = {"softmax.table": theirs["softmax/W"], "softmax.bias": theirs["softmax/b"]}
    return from_bilm_tf(theirs, config().model, "reference"), softmax


def trained_model():
    from bilm_jax.formats.stored_model import StoredModel
    from bilm_jax.text.vocabulary import Vocabulary

    dense, softmax = as_ours(group(np.load(FOLDER / "train_sampled_softmax.npz"), "after/weights/"))
    vocabulary = Vocabulary.load(FOLDER)
    return StoredModel(
        "reference", config().model, dense, read_softmax=lambda: (vocabulary, softmax)
    )
