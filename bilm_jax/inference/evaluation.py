"""The perplexity of a model on text files."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
from tqdm import tqdm

from bilm_jax.corpus.indexing import Block, Indexer
from bilm_jax.corpus.sentences import Sentences, running_total
from bilm_jax.corpus.store import is_corpus
from bilm_jax.errors import BilmError, require_at_most, require_choice, require_positive
from bilm_jax.formats.stored_model import StoredModel
from bilm_jax.inference.heldout import HeldOut
from bilm_jax.inference.reader import StatePolicy
from bilm_jax.inference.scoring import Scorer, perplexities, target_ids
from bilm_jax.io.paths import absolute
from bilm_jax.text.benchmark import PREFIX, read_recipe
from bilm_jax.text.characters import BOS, EOS, Spellings
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.sources import Source, Texts, as_list, find_sources, names, unmarked
from bilm_jax.text.vocabulary import Vocabulary

_MAX_STREAMS = 4096

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """What `Model.evaluate` measured."""

    perplexity: float
    """The exponential of the mean of both directions' losses."""
    forward_perplexity: float
    """That of the forward model alone."""
    backward_perplexity: float
    """That of the backward model alone."""
    perplexity_per_word: float
    """The same loss, over the space-separated words plus one for each sentence."""
    perplexity_per_byte: float
    """The same over UTF-8 bytes. These two compare tokenizers, as far as `oov_rate` is 0."""
    targets: int
    """In one direction: the tokens, and a marker for each sentence."""
    oov_rate: float
    """The fraction of tokens outside the vocabulary, which are scored as `<UNK>`."""
    state: StatePolicy
    """What each sentence started from: `carried`, `warm` or `zero`."""
    streams: int | None
    """The rows that carried state side by side."""
    model: str
    """Where the model was read from."""
    step: int | None
    """The step at which the model was saved, if it is known."""
    all_heldout_shards: "Evaluation | None" = None
    """For `benchmark:lm1b`, whose other figures are those of the standard test shard."""
    by_text: "dict[str, Evaluation] | None" = None
    """Where several texts were named, each on its own. The other figures are for all together."""


def evaluate(
    model: StoredModel,
    vocabulary: Vocabulary,
    scorer: Scorer,
    text: Texts,
    reading: ReadOptions,
    state: StatePolicy,
    streams: int,
) -> Evaluation:
    require_choice("state", state, get_args(StatePolicy))
    require_positive(streams=streams)
    require_at_most(_MAX_STREAMS, streams=streams)
    named = as_list(text)
    sources = _find_texts(text, reading)
    if not sources:
        raise BilmError("There is no text to evaluate. Name at least one source.")
    # Each source is read once, since a pipe cannot be read again.
    indexer = Indexer(model.tokenizer)
    blocks = {_key(source): _index(source, model, indexer) for source in sources}

    def measure(chosen: Sequence[Source | HeldOut]) -> Evaluation:
        own = [block for source in chosen for block in blocks[_key(source)]]
        if not any(len(block.lengths) for block in own):
            raise BilmError(f"{names(chosen)}: the text is empty; it has no words.")
        return _measure(model, vocabulary, scorer, state, streams, indexer, own)

    if len(named) > 1:
        each = {name: measure(_find_texts(name, reading)) for name in named}
        return replace(measure(sources), by_text=each)
    if not any(name.startswith(PREFIX) for name in named):
        return measure(sources)
    if len(vocabulary) != (recipe := read_recipe())["vocabulary"]:
        log.warning(
            f"This model has {len(vocabulary):,} words, not the benchmark's "
            f"{recipe['vocabulary']:,}, so its perplexity cannot be compared with published ones."
        )
    return replace(measure([sources[recipe["test_shard"]]]), all_heldout_shards=measure(sources))


def _find_texts(text: Texts, reading: ReadOptions) -> list[Source | HeldOut]:
    """Like `find_sources`, but a prepared corpus stands for its held-out part, after the rest."""
    corpora = [name for name in as_list(text) if is_corpus(name)]
    others = [name for name in as_list(text) if name not in corpora] if corpora else text
    files = unmarked(find_sources(others, reading))
    return [*files, *map(HeldOut, dict.fromkeys(map(absolute, corpora)))]


def _key(source: Source | HeldOut) -> str:
    """`a.txt` and `./a.txt` are one source."""
    return os.path.abspath(source.name)


def _index(source: Source | HeldOut, model: StoredModel, indexer: Indexer) -> list[Block]:
    if isinstance(source, HeldOut):
        return [source.block(model, indexer)]
    return list(indexer.index(source.read()))


def _measure(
    model: StoredModel,
    vocabulary: Vocabulary,
    scorer: Scorer,
    state: StatePolicy,
    streams: int,
    indexer: Indexer,
    blocks: Sequence[Block],
) -> Evaluation:
    text = Sentences(
        tokens=np.concatenate([block.tokens for block in blocks]),
        offsets=running_total(np.concatenate([block.lengths for block in blocks])),
        spellings=Spellings.of(list(indexer.ids)),
        bos=indexer.ids[BOS],
        eos=indexer.ids[EOS],
    )
    spaced_words = sum(block.spaced_words for block in blocks)
    spaced_bytes = sum(block.spaced_bytes for block in blocks)
    known = np.array([word in vocabulary.index for word in indexer.ids])
    unknown = text.words - int(np.count_nonzero(known[text.tokens]))
    with tqdm(
        desc="Scoring", total=2 * text.targets, unit=" targets", unit_scale=True, disable=None
    ) as bar:
        ids = target_ids(vocabulary, text)
        totals = scorer.total_losses(text, ids, state, streams, progress=bar.update)
    if not np.isfinite(perplexities(totals, text.targets)).all():
        raise BilmError(
            f"{model.name} has no finite perplexity, so it has diverged or is damaged. If it is "
            "from a run, choose an earlier checkpoint with --step."
        )
    return Evaluation(
        *perplexities(totals, text.targets),
        perplexity_per_word=perplexities(totals, spaced_words + len(text))[0],
        perplexity_per_byte=perplexities(totals, spaced_bytes + len(text))[0],
        targets=text.targets,
        oov_rate=unknown / text.words,
        state=state,
        streams=streams if state == "carried" else None,
        model=model.name,
        step=model.history.get("step"),
    )
