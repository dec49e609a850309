"""`<UNK>` is about as common in training as in new text."""

from collections import Counter

import numpy as np
import pytest

from bilm_jax.corpus import spool
from tests import tiny


def zipf_lines(seed, count=1500, prefix="w"):
    words = np.random.default_rng(seed).zipf(1.4, (count, 10))
    return [" ".join(f"{prefix}{word}" for word in line) for line in words]


def assert_expects_unknown_words(report):
    assert 0.6 < report.oov_rate / report.heldout_oov_rate < 1.1


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("flags", [[], ["--max-vocab", 1000], ["--tokenizer", "words"]])
def test_on_an_open_text_even_if_it_is_repeated(prepared, text_file, monkeypatch, flags, copies):
    monkeypatch.setattr(spool, "_CHUNK_WORDS", 4000)
    lines = zipf_lines(0)
    corpus = prepared(
        text_file(lines * copies), "--heldout", text_file(zipf_lines(1), "new"), *flags
    )
    counts = Counter(" ".join(lines).split())
    assert set(corpus.vocabulary.words[3:]) == {word for word in counts if counts[word] > 1}
    assert_expects_unknown_words(corpus.report)
    assert "<UNK>" not in prepared.result.err


def test_in_an_extended_vocabulary(prepared, text_file):
    base = prepared(text_file(zipf_lines(0), "base"))
    new = text_file(zipf_lines(2, prefix="x"), "new")
    text = text_file(zipf_lines(1, prefix="x"))
    corpus = prepared(text, "--heldout", new, "--extend-vocab", base.location)
    assert corpus.vocabulary.words[: len(base.vocabulary)] == base.vocabulary.words
    assert_expects_unknown_words(corpus.report)


def test_in_a_text_of_one_line(prepared, text_file):
    text = text_file([" ".join(zipf_lines(0))])
    assert_expects_unknown_words(
        prepared(text, "--heldout", text_file(zipf_lines(1), "new")).report
    )


def test_a_sentence_that_is_set_aside_puts_no_word_in_the_vocabulary(prepared, text_file):
    corpus = prepared(text_file([f"the a{i} a{i + 1}" for i in range(300)]))
    heldout = {word for sentence in tiny.sentences(corpus.heldout) for word in sentence}
    assert heldout & set(corpus.vocabulary.words) == {"the"}


def test_a_closed_vocabulary_stays_whole(prepared, text_file):
    lines = zipf_lines(0)
    counts = Counter(" ".join(lines).split())
    closed = [" ".join(w if counts[w] > 2 else "<unk>" for w in x.split()) for x in lines]
    alphabet = [" ".join("ACDEFGHIKLMNPQRSTVWY")] * 2
    for text in (closed, alphabet):
        path = text_file([*text, "U"])
        assert prepared(path, "--heldout", text_file(text, "new")).report.oov_rate == 0
    assert prepared(text_file([*lines, "a stray <unk>"])).report.oov_rate > 0.03


def test_the_penn_treebank_keeps_its_10000_words(prepared):
    train = next((tiny.OUTSIDE_DATA / "ptb").glob("*train*"), None)
    if train is None:
        pytest.skip("The Penn Treebank is not here.")
    (valid,) = train.parent.glob("*valid*")
    assert len(prepared(train, "--heldout", valid).vocabulary) == 9_999 + 3


def test_a_user_who_keeps_every_word_is_told_what_it_costs(prepared, text_file):
    lines = zipf_lines(0)
    text = text_file(lines), "--heldout", text_file(zipf_lines(1), "new")
    words = text_file(sorted(set(" ".join(lines).split())), "words")
    for flags in (["--min-count", 1], ["--vocab", words]):
        assert prepared(*text, *flags).report.oov_rate == 0
        assert "will not expect <UNK>" in prepared.result.err
