"""Repeated sentences: `--deduplicate`, and what is set aside."""

import itertools
import tracemalloc

import numpy as np
import pytest

from bilm_jax.corpus import indexing, spool
from bilm_jax.corpus.repeats import SeenSentences, sentence_keys
from tests.tiny import sentences


def test_keys_tell_apart_all_orders_and_lengths_and_nothing_else():
    text = [x for n in range(1, 8) for x in itertools.product(range(5), repeat=n)] * 2
    keys = sentence_keys(np.concatenate(text, dtype=np.int32), np.array(list(map(len, text))))
    first, second = np.split(keys, 2)
    assert len(set(first)) == len(first) and (first == second).all()


def test_deduplicate_keeps_the_first_of_equal_sentences(prepared, text_file, monkeypatch):
    monkeypatch.setattr(indexing, "_BLOCK_CHARACTERS", 100)
    words = np.random.default_rng(0).choice(list("abcdefg"), (900, 3))
    lines = [" ".join(line) for line in words]
    distinct = list(dict.fromkeys(lines))
    lines[500:] = [line.replace(" ", "  ") for line in lines[500:]]
    corpus = prepared(text_file(lines + [""] * 300), "--deduplicate")
    assert corpus.report.duplicates == 900 - len(distinct)
    assert corpus.fingerprint == prepared(text_file(distinct)).fingerprint


def test_a_distinct_sentence_takes_at_most_16_bytes():
    blocks = np.random.default_rng(0).integers(2**64, size=(128, 4000), dtype=np.uint64)
    seen = SeenSentences()
    tracemalloc.start()
    try:
        for count, keys in enumerate(blocks, 1):
            assert seen.add(keys).all() and not seen.add(blocks[(count - 1) // 2]).any()
            assert count < 32 or tracemalloc.get_traced_memory()[1] <= 16 * count * len(keys)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("copies, boilerplate", [(1, 500), (2, 0), (5, 500)])
def test_training_lacks_what_is_set_aside(prepared, text_file, monkeypatch, copies, boilerplate):
    monkeypatch.setattr(spool, "_CHUNK_SENTENCES", 300)
    lines = [f"line {i}" for i in range(500)] * copies + ["click here"] * boilerplate
    lines = np.random.default_rng(0).permutation(lines).tolist()
    corpus = prepared(text_file(lines))
    train, heldout = (list(map(" ".join, sentences(x))) for x in (corpus.train, corpus.heldout))
    assert not set(train) & set(heldout) and corpus.report.heldout_in_training == 0
    assert len(heldout) == len(lines) // 100 and sorted(train + heldout) == sorted(lines)


def test_nothing_is_set_aside_from_a_few_repeated_sentences(prepared, text_file):
    report = prepared(text_file(["a b", "c d"] * 100)).report
    assert (report.sentences, report.heldout_sentences) == (200, 0)
    assert "no perplexity" in prepared.result.err
