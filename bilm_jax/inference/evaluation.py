"""The perplexity of a model on text files."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
from tqdm import tqdm

from bilm_jax.corpus.indexing import Block, Indexer
from bilm_jax.corpus.sentences import Sentences
from bilm_jax.corpus.store import PartWriter, is_corpus, read_part
from bilm_jax.errors import BilmError, require_at_most, require_choice, require_positive
from bilm_jax.formats.stored_model import StoredModel
from bilm_jax.inference.heldout import HeldOut
from bilm_jax.inference.reader import StatePolicy
from bilm_jax.inference.scoring import Scorer, perplexities, target_ids
from bilm_jax.io.paths import absolute
from bilm_jax.text.benchmark import PREFIX, read_recipe
from bilm_jax.text.characters import BOS, EOS, Spellings
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.sources import Source, Texts, as_list, find_sources, names, read_all, repeatable
from bilm_jax.text.vocabulary import Vocabulary

_MAX_STREAMS = 4096

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """What `Model.evaluate` measured."""

    perplexity: float
    """The exponential of the mean of both directions' losses."""
    forward_perplexity: float
    backward_perplexity: float
    perplexity_per_word: float
    """The same loss, over the space-separated words plus one for each sentence."""
    perplexity_per_byte: float
    """The same over UTF-8 bytes. These two compare tokenizers, as far as `oov_rate` is 0."""
    targets: int
    """In one direction: the tokens, and a marker for each sentence."""
    oov_rate: float
    """The fraction of tokens outside the vocabulary, which are scored as `<UNK>`."""
    state: StatePolicy
    streams: int | None
    model: str
    step: int | None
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
    text = as_list(text)
    sources = find_texts(text, reading)
    if not sources:
        raise BilmError("There is no text to evaluate. Name at least one source.")
    measure = partial(_measure, model, vocabulary, scorer, state, streams)
    if len(text) > 1:
        with tempfile.TemporaryDirectory() as scratch:
            files = [x for x in sources if isinstance(x, Source)]
            again = {x.name: x for x in [*sources, *repeatable(files, Path(scratch))]}
            parts = {name: find_texts([name], reading) for name in text}
            each = {
                name: measure([again.get(x.name, x) for x in own]) for name, own in parts.items()
            }
            return replace(measure(list(again.values())), by_text=each)
    if not text[0].startswith(PREFIX):
        return measure(sources)
    if len(vocabulary) != (recipe := read_recipe())["vocabulary"]:
        log.warning(
            f"This model has {len(vocabulary):,} words, not the benchmark's "
            f"{recipe['vocabulary']:,}, so its perplexity cannot be compared with published ones."
        )
    return replace(measure([sources[recipe["test_shard"]]]), all_heldout_shards=measure(sources))


def find_texts(text: Sequence[str], reading: ReadOptions) -> list[Source | HeldOut]:
    """Like `find_sources`, but a prepared corpus stands for its held-out part, after the rest."""
    corpora = [name for name in text if is_corpus(name)]
    files = find_sources([name for name in text if name not in corpora], reading)
    return [*files, *map(HeldOut, dict.fromkeys(map(absolute, corpora)))]


def _blocks(
    model: StoredModel, indexer: Indexer, sources: Sequence[Source | HeldOut]
) -> Iterator[Block]:
    yield from indexer.index(read_all(x for x in sources if isinstance(x, Source)))
    yield from (x.block(model, indexer) for x in sources if isinstance(x, HeldOut))


def _measure(
    model: StoredModel,
    vocabulary: Vocabulary,
    scorer: Scorer,
    state: StatePolicy,
    streams: int,
    sources: Sequence[Source | HeldOut],
) -> Evaluation:
    indexer, spaced_words, spaced_bytes = Indexer(model.tokenizer), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        writer = PartWriter(Path(scratch), "text")
        for block in _blocks(model, indexer, sources):
            writer.append(block.tokens, block.lengths)
            spaced_words += block.spaced_words
            spaced_bytes += block.spaced_bytes
        if not writer.sentences:
            raise BilmError(f"{names(sources)}: the text is empty; it has no words.")
        spellings, markers = Spellings.of(list(indexer.ids)), (indexer.ids[BOS], indexer.ids[EOS])
        text = Sentences(*read_part(Path(scratch), "text"), spellings, *markers)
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
