"""`prepare`: finds the sources, the tokenizer and the vocabulary from which a corpus is built."""

import logging
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import get_args

from bilm_jax.corpus import pieces
from bilm_jax.corpus.building import VocabularyRule, build_corpus
from bilm_jax.corpus.ranking import WordList, read_model_words
from bilm_jax.corpus.store import CorpusReport
from bilm_jax.errors import BilmError, require_choice, require_positive
from bilm_jax.io.folders import refuse_existing
from bilm_jax.io.paths import PathLike, locate
from bilm_jax.text import benchmark
from bilm_jax.text.characters import MARKERS
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.sources import Texts, as_list, file_source, find_sources, repeatable
from bilm_jax.text.tokenizers import Kind, Tokenizer

log = logging.getLogger(__name__)


def prepare(
    text: Texts,
    out: PathLike,
    *,
    heldout: Texts = (),
    tokenizer: Kind = "whitespace",
    vocab: PathLike | None = None,
    extend_vocab: PathLike | None = None,
    max_vocab: int | None = None,
    min_count: int | None = None,
    sentencepiece_model: PathLike | None = None,
    split_sentences: bool | None = None,
    nfc: bool = False,
    encoding: str = "utf-8",
    text_field: str = "text",
) -> CorpusReport:
    """Turns text into a corpus to train on, in the new folder `out`.

    `text` and `heldout` each name one source or a list of them: files, folders, globs or datasets.
    The other arguments are the flags of `bilm prepare`.

    >>> report = bilm_jax.prepare("books/", "corpus", tokenizer="words", max_vocab=30_000)
    """
    reading, text, heldout = ReadOptions(encoding, text_field), as_list(text), as_list(heldout)
    refuse_existing(locate(out))
    require_choice("tokenizer", tokenizer, get_args(Kind))
    require_positive(min_count=min_count)
    if not text:
        raise BilmError("There is no text to prepare. Name at least one source.")
    if "-" in text and "-" in heldout:
        raise BilmError("Standard input cannot be both the text and --heldout.")
    if sentencepiece_model and tokenizer == "words":
        raise BilmError("--sentencepiece-model does not go with --tokenizer words.")
    if max_vocab is not None and max_vocab <= len(MARKERS):
        raise BilmError(f"--max-vocab must be above {len(MARKERS)}, since it counts the markers.")
    if extend_vocab and (vocab or sentencepiece_model or tokenizer == "sentencepiece"):
        raise BilmError("--extend-vocab goes neither with --vocab nor with SentencePiece.")

    given = WordList.read(os.fspath(vocab), encoding) if vocab else None
    if given and max_vocab and max_vocab > len(given.words):
        log.warning(
            f"--max-vocab is {max_vocab:,}, but --vocab allows only its own {len(given.words):,} "
            "words. To add this text's words to a model's, use --extend-vocab."
        )
    given = read_model_words(os.fspath(extend_vocab)) if extend_vocab else given
    rule = VocabularyRule(given, max_vocab, min_count, extend=bool(extend_vocab))
    held, sources = find_sources(heldout, reading), find_sources(text, reading, "train")
    kind = "sentencepiece" if sentencepiece_model else tokenizer
    split = kind == "words" if split_sentences is None else split_sentences
    model, expected_size = None, None

    if name := next((x for x in text if x.startswith(benchmark.PREFIX)), None):
        found = benchmark.open_benchmark(name)
        validation = found.shards("heldout")[found.recipe["validation_shard"]]
        held = held or [file_source(validation, reading)]
        if rule == VocabularyRule() and kind != "sentencepiece":
            rule = VocabularyRule(min_count=found.recipe["min_count"], max_size=2**31)
        expected_size = found.recipe["vocabulary"]

    with tempfile.TemporaryDirectory() as scratch:
        if sentencepiece_model:
            model = pieces.read_pieces(os.fspath(sentencepiece_model))
        elif kind == "sentencepiece":
            sources = repeatable(sources, Path(scratch))
            model = pieces.train_pieces(sources, max_vocab or pieces.DEFAULT_PIECES, nfc)
        splitter = Tokenizer(kind, nfc, split, model)
        if model and not given:
            words = [*MARKERS, *(x for x in pieces.list_pieces(splitter) if x not in MARKERS)]
            rule = replace(rule, given=WordList("the SentencePiece model", words, by_user=False))
        report = build_corpus(sources, held, out, splitter, rule)
    if report.dropped_words:
        log.warning(
            f"--max-vocab leaves out {report.dropped_words:,} of the model's words, and has no "
            "room for new ones."
        )
    if expected_size not in (None, report.vocabulary):
        log.warning(
            f"The vocabulary has {report.vocabulary:,} words, not the benchmark's "
            f"{expected_size:,}, so perplexities cannot be compared with published ones."
        )
    return report
