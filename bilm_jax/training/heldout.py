"""Full-softmax perplexity of the weights in training, on the corpus's held-out part."""

from collections.abc import Callable

import jax

from bilm_jax.cluster.table import TableLayout
from bilm_jax.corpus.store import Corpus
from bilm_jax.inference.head import Head
from bilm_jax.inference.network import Network
from bilm_jax.inference.scoring import perplexities, total_losses
from bilm_jax.model.compute import Compute
from bilm_jax.training.state import TrainState


def heldout_perplexities(
    state: TrainState,
    corpus: Corpus,
    table: TableLayout,
    compute: Compute,
    max_targets: int | None,
    progress: Callable[[int], object],
) -> tuple[float, float, float]:
    """Of both directions, forward and backward, with carried state, as `bilm eval` has them."""
    text = corpus.heldout.head(max_targets) if max_targets else corpus.heldout
    own_copy = jax.tree.map(lambda x: x.addressable_data(0), state.model)
    totals = total_losses(
        Network(own_copy, compute, corpus.tokenizer),
        Head(state.softmax, table, compute),
        text,
        corpus.target_ids,
        "carried",
        share=(jax.process_index(), jax.process_count()),
        progress=progress,
    )
    return perplexities(totals, text.targets)
