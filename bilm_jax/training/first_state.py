"""The state that a new run starts from: fresh, a trained model's, or its parent's."""

import logging
from typing import Any

import jax
import numpy as np

from bilm_jax.config.schema import Config
from bilm_jax.corpus.mixture import Mixture
from bilm_jax.formats.stored_model import Arrays, StoredModel, check_finite, has_adagrad_state
from bilm_jax.parallel.mesh import place
from bilm_jax.runs.checkpoints import Checkpoints
from bilm_jax.runs.run import Run
from bilm_jax.text.vocabulary import Vocabulary
from bilm_jax.training.saving import read_verified
from bilm_jax.training.step.state import StateLayout, TrainState, is_table

log = logging.getLogger(__name__)


def first_state(
    config: Config, layout: StateLayout, data: Mixture, model: StoredModel | None
) -> TrainState:
    """Whatever `model` lacks (a softmax, accumulators) starts as in a fresh run."""
    weights, accumulators = {}, {}
    if config.softmax.initial_bias == "unigram" and not (model and model.read_softmax):
        weights["softmax.bias"] = np.log(data.frequencies).astype(np.float32)
    if model:
        weights |= model.weights
        if model.read_accumulators and has_adagrad_state(layout.abstract.named()):
            accumulators = model.read_accumulators()
            check_finite(accumulators, model.name)
        if model.read_softmax:
            old, softmax = model.softmax()
            weights |= softmax
            _carry_by_word(weights, accumulators, old, data.main.vocabulary)
    given = {f"weights.{name}": x for name, x in weights.items()}
    given |= {f"accumulators.{name}": x for name, x in accumulators.items()}
    start, rows = model.start if model else {}, config.train.global_batch
    given |= {f"state.{name}": np.repeat(x, rows, axis=1) for name, x in start.items()}
    arrays = {name: x for name, x in layout.fresh(config.seed).named().items() if name not in given}
    abstract = layout.abstract.named()
    for name, x in given.items():
        arrays[name] = (
            layout.table.place(x) if is_table(name) else place(x, abstract[name].sharding)
        )
    return layout.from_named(arrays)


def branch_state(layout: StateLayout, parent: Run, step: int) -> tuple[TrainState, dict[str, Any]]:
    """Returns the parent's state and its metadata. A larger batch repeats the rows of the parent's
    LSTM state, and a smaller one takes the first."""
    shapes, rows = layout.stored_shapes(), parent.read().config.train.global_batch
    wanted = {name: x for name, x in shapes.items() if name.startswith("state.")}
    for name, x in wanted.items():  # with no sharding, it is read as a NumPy array
        shapes[name] = jax.ShapeDtypeStruct((2, rows, x.shape[2]), x.dtype)
    arrays, metadata = read_verified(Checkpoints(parent), step, shapes)
    for name, x in wanted.items():
        arrays[name] = place(np.asarray(arrays[name])[:, np.arange(x.shape[1]) % rows], x.sharding)
    return layout.from_stored(arrays), metadata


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
    added = int(unknown.sum()) - 1
    dropped = len(old) - (kept := len(new) - added)
    log.info(f"The model's vocabulary: {kept:,} words kept, {added:,} added, {dropped:,} dropped")
    if dropped:
        log.warning(
            f"The corpus's vocabulary lacks {dropped:,} of the model's {len(old):,} words, so the "
            "new model will not know them, and its perplexities cannot be compared with the old "
            "one's. To keep them, prepare the corpus with --extend-vocab MODEL."
        )
