"""The state that a new run starts from: fresh weights, or a trained model's."""

import logging

import numpy as np

from bilm_jax.corpus.store import Corpus
from bilm_jax.formats.stored_model import Arrays, StoredModel, has_adagrad_state
from bilm_jax.parallel.mesh import place
from bilm_jax.text.vocabulary import Vocabulary
from bilm_jax.training.state import StateLayout, TrainState, is_table

log = logging.getLogger(__name__)


def first_state(layout: StateLayout, corpus: Corpus, model: StoredModel | None) -> TrainState:
    """Whatever `model` lacks (a softmax, accumulators) starts as in a fresh run."""
    config, weights, accumulators = layout.config, {}, {}
    if config.softmax.initial_bias == "unigram" and not (model and model.read_softmax):
        weights["softmax.bias"] = np.log(corpus.frequencies).astype(np.float32)
    if model:
        weights |= model.weights
        if model.read_accumulators and has_adagrad_state(layout.abstract.named()):
            accumulators = model.read_accumulators()
        if model.read_softmax:
            old, softmax = model.read_softmax()
            weights |= softmax
            _carry_by_word(weights, accumulators, old, corpus.vocabulary)
    given = {f"weights.{name}": x for name, x in weights.items()}
    given |= {f"accumulators.{name}": x for name, x in accumulators.items()}
    arrays = {name: x for name, x in layout.fresh().named().items() if name not in given}
    abstract = layout.abstract.named()
    for name, x in given.items():
        arrays[name] = (
            layout.table.place(x) if is_table(name) else place(x, abstract[name].sharding)
        )
    return layout.from_named(arrays)


def _carry_by_word(weights: Arrays, accumulators: Arrays, old: Vocabulary, new: Vocabulary) -> None:
    """A new word was `<UNK>` until now, so it starts from that embedding. The new words and
    `<UNK>` split its probability equally."""
    rows = old.ids(new.words)
    unknown = rows == old.unk
    for name in ("softmax.table", "softmax.bias"):
        weights[name] = weights[name][rows]
        if accumulators:
            least = accumulators[name].min()
            accumulators[name] = accumulators[name][rows]
            accumulators[name][unknown & (np.arange(len(new)) != new.unk)] = least
    weights["softmax.bias"][unknown] -= np.log(unknown.sum())
    log.info(
        f"Carried over the softmax rows of {len(new) - unknown.sum() + 1:,} of {len(new):,} words"
    )
