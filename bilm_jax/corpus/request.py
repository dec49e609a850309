"""From what `bilm prepare` was asked to the sources, tokenizer and vocabulary rule it means."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bilm_jax.corpus import pieces
from bilm_jax.corpus.prepare import VocabularyRule, prepare
from bilm_jax.corpus.ranking import WordList
from bilm_jax.errors import BilmError
from bilm_jax.locations import locate, refuse_existing
from bilm_jax.text import benchmark
from bilm_jax.text.characters import MARKERS
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.sources import file_source, find_sources, repeatable
from bilm_jax.text.tokenizers import Kind, Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrepareRequest:
    text: Sequence[str]
    out: str
    heldout: Sequence[str] = ()
    vocab: str | None = None
    max_vocab: int | None = None
    min_count: int | None = None
    tokenizer: Kind = "whitespace"
    sentencepiece_model: str | None = None
    split_sentences: bool | None = None
    nfc: bool = False
    reading: ReadOptions = field(default_factory=ReadOptions)


def prepare_request(request: PrepareRequest) -> dict[str, Any]:
    """Prepares the corpus, and returns its report."""
    refuse_existing(locate(request.out))
    _check(request)
    given = WordList.read(request.vocab, request.reading.encoding) if request.vocab else None
    rule = VocabularyRule(given, request.max_vocab, request.min_count)
    heldout = find_sources(request.heldout, request.reading)
    text = find_sources(request.text, request.reading, benchmark_part="train")
    kind = "sentencepiece" if request.sentencepiece_model else request.tokenizer
    split = kind == "words" if request.split_sentences is None else request.split_sentences
    tokenizer, expected_size = Tokenizer(kind, request.nfc, split), None

    if name := next((x for x in request.text if x.startswith(benchmark.PREFIX)), None):
        found = benchmark.open_benchmark(name)
        validation = found.shards("heldout")[found.recipe["validation_shard"]]
        heldout = heldout or [file_source(validation, request.reading)]
        if rule == VocabularyRule() and kind != "sentencepiece":
            rule = VocabularyRule(min_count=found.recipe["min_count"], max_size=2**31)
        expected_size = found.recipe["vocabulary"]

    with tempfile.TemporaryDirectory() as scratch:
        if request.sentencepiece_model:
            tokenizer = replace(tokenizer, pieces=pieces.read_pieces(request.sentencepiece_model))
        elif kind == "sentencepiece":
            text, size = repeatable(text, Path(scratch)), request.max_vocab or pieces.DEFAULT_PIECES
            tokenizer = replace(tokenizer, pieces=pieces.train_pieces(text, size, request.nfc))
        if kind == "sentencepiece" and not given:
            words = [*MARKERS, *(x for x in pieces.list_pieces(tokenizer) if x not in MARKERS)]
            rule = replace(rule, given=WordList("the SentencePiece model", words, by_user=False))
        report = prepare(text, heldout, request.out, tokenizer, rule)
    if expected_size not in (None, report["vocabulary"]):
        log.warning(
            f"The vocabulary has {report['vocabulary']:,} words, not the benchmark's "
            f"{expected_size:,}, so perplexities cannot be compared with published ones."
        )
    return report


def _check(request: PrepareRequest) -> None:
    if "-" in request.text and "-" in request.heldout:
        raise BilmError("Standard input cannot be both the text and --heldout.")
    if request.sentencepiece_model and request.tokenizer == "words":
        raise BilmError("--sentencepiece-model does not go with --tokenizer words.")
    if request.max_vocab is not None and request.max_vocab <= len(MARKERS):
        raise BilmError(f"--max-vocab must be above {len(MARKERS)}, since it counts the markers.")
