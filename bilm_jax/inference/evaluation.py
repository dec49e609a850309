"""The perplexity of a model on text files."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from bilm_jax.corpus.indexing import Indexer
from bilm_jax.corpus.sentences import Sentences
from bilm_jax.corpus.store import PartWriter, read_part
from bilm_jax.errors import BilmError
from bilm_jax.inference.model import Engine
from bilm_jax.inference.network import StatePolicy
from bilm_jax.inference.scoring import DEFAULT_STREAMS, perplexities, total_losses
from bilm_jax.text.benchmark import read_recipe
from bilm_jax.text.characters import BOS, EOS, Spellings
from bilm_jax.text.sources import Source, names, read_all

_MAX_STREAMS = 4096

log = logging.getLogger(__name__)


def evaluate(
    engine: Engine,
    sources: Sequence[Source],
    state: StatePolicy = "carried",
    streams: int = DEFAULT_STREAMS,
) -> dict[str, Any]:
    """The object that `bilm eval --json` prints."""
    if streams > _MAX_STREAMS:
        raise BilmError(f"--streams is {streams:,}, more than the limit of {_MAX_STREAMS:,}.")
    vocabulary, head = engine.softmax
    indexer, spaced_words, spaced_bytes, unknown = Indexer(engine.source.tokenizer), 0, 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        writer, known = PartWriter(Path(scratch), "text"), np.empty(0, bool)
        for block in indexer.index(read_all(sources)):
            writer.append(block.tokens, block.lengths)
            new = [word in vocabulary.index for word in list(indexer.ids)[len(known) :]]
            known = np.concatenate([known, np.array(new, bool)])
            unknown += int(np.count_nonzero(~known[block.tokens]))
            spaced_words += block.spaced_words
            spaced_bytes += block.spaced_bytes
        if not writer.sentences:
            raise BilmError(f"{names(sources)}: the text is empty; it has no words.")
        spellings, markers = Spellings.of(list(indexer.ids)), (indexer.ids[BOS], indexer.ids[EOS])
        text = Sentences(*read_part(Path(scratch), "text"), spellings, *markers)
        with tqdm(
            desc="Scoring", total=2 * text.targets, unit=" targets", unit_scale=True, disable=None
        ) as bar:
            ids = engine.target_ids(spellings)
            totals = total_losses(
                engine.network, head, text, ids, state, streams, progress=bar.update
            )
    both, forward, backward = perplexities(totals, text.targets)
    return {
        "perplexity": both,
        "forward_perplexity": forward,
        "backward_perplexity": backward,
        "perplexity_per_word": perplexities(totals, spaced_words + len(text))[0],
        "perplexity_per_byte": perplexities(totals, spaced_bytes + len(text))[0],
        "targets": text.targets,
        "oov_rate": unknown / text.words,
        "state": state,
        "streams": streams if state == "carried" else None,
        "model": engine.source.name,
        "step": engine.source.history.get("step"),
    }


def evaluate_benchmark(
    engine: Engine, shards: Sequence[Source], state: StatePolicy, streams: int
) -> dict[str, Any]:
    """The figures for the standard test shard, with those for all held-out shards inside."""
    recipe, words = read_recipe(), len(engine.softmax[0])
    if words != recipe["vocabulary"]:
        log.warning(
            f"This model has {words:,} words, not the benchmark's {recipe['vocabulary']:,}, so its "
            "perplexity cannot be compared with published ones."
        )
    standard = evaluate(engine, [shards[recipe["test_shard"]]], state, streams)
    return standard | {"all_heldout_shards": evaluate(engine, shards, state, streams)}
