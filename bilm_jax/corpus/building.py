"""From text to a corpus in two passes: number the words as they come, then renumber them by rank.

Tokens wait on disk between the passes, so memory follows the number of word types.
"""

import logging
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from bilm_jax.corpus import ranking
from bilm_jax.corpus.indexing import Indexer
from bilm_jax.corpus.seeds import Purpose, generator
from bilm_jax.corpus.sentences import running_total
from bilm_jax.corpus.store import (
    MANIFEST,
    OFFSET,
    RARE_WORDS_FILE,
    TOKEN,
    CorpusReport,
    PartWriter,
    SourceRecord,
    seal,
)
from bilm_jax.corpus.unsegmented import warn_if_unsegmented
from bilm_jax.errors import BilmError
from bilm_jax.io.folders import new_folder
from bilm_jax.io.paths import PathLike
from bilm_jax.text.characters import MARKERS
from bilm_jax.text.sources import Source, names
from bilm_jax.text.tokenizers import Tokenizer
from bilm_jax.text.vocabulary import VOCABULARY_FILE, as_lines

MAX_SET_ASIDE = 5_000
MIN_TO_SET_ASIDE = 20
WORD_BYTES = 48
_CHUNK_WORDS = 4_000_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class VocabularyRule:
    given: ranking.WordList | None = None
    max_size: int | None = None
    min_count: int | None = None
    extend: bool = False
    """Whether the text's words are added to those given."""


class _Spool:
    """Sentences under their first numbering, on disk."""

    def __init__(self, folder: Path, indexer: Indexer, sources: Sequence[Source]) -> None:
        folder.mkdir()
        self._folder, writer = folder, PartWriter(folder, "text")
        self.counts, self.blank_lines = np.zeros(0, np.int64), 0
        self.sources: list[SourceRecord] = []
        with tqdm(desc="Reading", unit=" words", unit_scale=True, disable=None) as bar:
            for block in indexer.index(self._read_and_note(sources)):
                writer.append(block.tokens, block.lengths)
                if len(self.counts) < len(indexer.ids):
                    self.counts = np.pad(self.counts, (0, len(indexer.ids)))
                np.add.at(self.counts, block.tokens, 1)
                self.blank_lines += block.blank_lines
                bar.update(len(block.tokens))
        self.counts = self.counts[: len(indexer.ids)]
        self.sentences = writer.sentences
        if sources and not self.sentences:
            raise BilmError(f"{names(sources)}: the text is empty; it has no words.")

    def _read_and_note(self, sources: Sequence[Source]) -> Iterator[list[str]]:
        for source in sources:
            lines = 0
            for block in source.read():
                lines += len(block)
                yield block
            self.sources.append({"name": source.name, "lines": lines})

    def read(self, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and lengths of up to `count` sentences, as many as fit in a chunk."""
        at = first * OFFSET.itemsize
        offsets = np.fromfile(self._folder / "text.offsets", OFFSET, count + 1, offset=at)
        offsets = offsets[: max(2, np.searchsorted(offsets, offsets[0] + _CHUNK_WORDS))]
        at, words = offsets[0] * TOKEN.itemsize, offsets[-1] - offsets[0]
        return np.fromfile(self._folder / "text.tokens", TOKEN, words, offset=at), np.diff(offsets)

    def chunks(self, without: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        first = 0
        while first < self.sentences:
            tokens, lengths = self.read(first, min(200_000, self.sentences - first))
            keep = ~np.isin(np.arange(first, first + len(lengths)), without)
            first += len(lengths)
            yield tokens[np.repeat(keep, lengths)], lengths[keep]


class _Overlap:
    """Counts the held-out sentences that also occur in training."""

    def __init__(self, heldout: list[np.ndarray]) -> None:
        self._unseen = Counter(sentence.tobytes() for sentence in heldout)
        self._keys = np.array([self._scramble(s).sum() for s in heldout], np.uint64)
        self.count = 0

    def scan(self, tokens: np.ndarray, lengths: np.ndarray) -> None:
        """A cheap sum picks the candidates, which are then compared word for word."""
        starts = running_total(lengths)
        keys = np.add.reduceat(self._scramble(tokens), starts[:-1])
        for i in np.flatnonzero(np.isin(keys, self._keys)):
            self.count += self._unseen.pop(tokens[starts[i] : starts[i + 1]].tobytes(), 0)

    @staticmethod
    def _scramble(tokens: np.ndarray) -> np.ndarray:
        wide = tokens.astype(np.uint64) + np.uint64(0x9E3779B1)
        return wide * wide * wide


def build_corpus(
    text: Sequence[Source],
    heldout: Sequence[Source],
    out: PathLike,
    tokenizer: Tokenizer,
    rule: VocabularyRule,
) -> CorpusReport:
    """Writes the corpus to `out`, whole or not at all, and returns its report."""
    with new_folder(out, MANIFEST) as folder:
        indexer = Indexer(tokenizer)
        train = _Spool(folder / "train", indexer, text)
        aside = np.empty(0, np.int64) if heldout else _choose_aside(train.sentences)
        held = [train.read(i, 1)[0] for i in aside.tolist()]
        given_heldout = _Spool(folder / "heldout", indexer, heldout)
        for tokens, lengths in given_heldout.chunks(aside):
            held += np.split(tokens, np.cumsum(lengths)[:-1])
        held_tokens = np.concatenate([np.empty(0, TOKEN), *held])

        given = indexer.number(rule.given.words) if rule.given else None
        types = pa.array(list(indexer.ids), pa.large_string())
        del indexer
        all_counts = np.pad(train.counts, (0, len(types) - len(train.counts)))
        counts = all_counts - (0 if heldout else np.bincount(held_tokens, minlength=len(types)))
        ranked = ranking.by_frequency(types, counts)
        extension = {}
        if rule.extend and given is not None:
            vocabulary = ranking.extend(given, ranked, counts, rule.min_count or 1, rule.max_size)
            kept = min(len(given), len(vocabulary))
            extension = {
                "kept_words": kept,
                "added_words": len(vocabulary) - kept,
                "dropped_words": len(given) - kept,
            }
        elif rule.given and given is not None:
            mended = ranking.mend_order(rule.given, given, all_counts)
            vocabulary = ranking.trim(mended, counts, rule.min_count or 0, rule.max_size)
        else:
            size = rule.max_size or ranking.DEFAULT_MAX_VOCABULARY
            vocabulary = ranking.trim(ranked, counts, rule.min_count or 1, size)
        if len(vocabulary) <= len(MARKERS):
            raise BilmError("No word is left in the vocabulary. Lower --min-count.")
        rare = ranked[~np.isin(ranked, vocabulary)]
        (folder / VOCABULARY_FILE).write_bytes(as_lines(types.take(vocabulary).to_pylist()))
        (folder / RARE_WORDS_FILE).write_bytes(as_lines(types.take(rare).to_pylist()))

        rank = np.argsort(np.concatenate([vocabulary, rare])).astype(TOKEN)
        writer, overlap = PartWriter(folder, "train"), _Overlap(held)
        with tqdm(desc="Writing", total=train.sentences - len(aside), disable=None) as bar:
            for tokens, lengths in train.chunks(without=aside):
                overlap.scan(tokens, lengths)
                writer.append(rank[tokens], lengths)
                bar.update(len(lengths))
        PartWriter(folder, "heldout").append(rank[held_tokens], np.array([len(s) for s in held]))
        for spool in ("train", "heldout"):
            shutil.rmtree(folder / spool)

        held_unknown = rank[held_tokens] >= len(vocabulary)
        report = CorpusReport(
            sentences=writer.sentences,
            words=writer.words,
            types=int(np.count_nonzero(counts)),
            vocabulary=len(vocabulary),
            oov_rate=float(counts[rare].sum() / writer.words),
            cut_words=int(counts[pc.binary_length(types).to_numpy() > WORD_BYTES].sum()),
            blank_lines=train.blank_lines,
            heldout_sentences=len(held),
            heldout_words=len(held_tokens),
            heldout_oov_rate=float(held_unknown.mean()) if held else 0.0,
            heldout_in_training=overlap.count,
            **extension,
        )
        seal(folder, tokenizer, report, {"train": train.sources, "heldout": given_heldout.sources})
    if tokenizer.kind == "whitespace":
        warn_if_unsegmented(types, all_counts, train.sentences)
    return report


def _choose_aside(sentences: int) -> np.ndarray:
    """One sentence in a hundred, spread evenly over the text."""
    if sentences < MIN_TO_SET_ASIDE:
        log.warning(
            f"With under {MIN_TO_SET_ASIDE} sentences none is set aside, so training will report "
            "no perplexity. Give --heldout to have one."
        )
        return np.empty(0, np.int64)
    count = min(max(1, sentences // 100), MAX_SET_ASIDE)
    edges = np.arange(count + 1, dtype=np.int64) * sentences // count
    return generator(0, Purpose.HELDOUT).randint(edges[:-1], edges[1:])
