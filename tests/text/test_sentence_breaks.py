import random
import re
from dataclasses import replace

import pytest

import bilm_jax
from benchmarks.sentences import read_paragraphs, score
from bilm_jax.corpus.store import open_corpus
from bilm_jax.text.tokenizers import Tokenizer
from tests import reference, tiny

ABBREVIATIONS = tiny.FIXTURES / "inputs/reported/abbreviations.txt"
WORDS = Tokenizer("words", split_sentences=True, sentence_rules="icu+abbreviations")


@pytest.mark.parametrize(
    "marked",
    [
        "Dr. Jones met Sen. Hale in the U.S. Senate on Jan. 5. |Gov. Reed of St. Louis left.",
        "He lives in the U.S. |The rest do not.",
        'She said: "Prof. Émile (Lt. Col. Ray) is here." |Good.',
        "John F. Kennedy never met J. K. Rowling. |So did I. |We left at 5 p.m. Monday.",
        "It was Lee's. |Nobody came to No. 5. |She told me. |It was art. |Then it rained.",
        "Это написал А. С. Пушкин. |Его издал Warner Bros. |Все читали.",  # noqa: RUF001
    ],
)
def test_the_rules_never_change(marked):
    assert WORDS.sentences([marked.replace("|", "")]) == marked.split("|")


def test_a_block_gives_the_sentences_of_its_lines_and_loses_nothing():
    pieces = [*"aB1.,'\"?)\u0301中。", *" " * 6, "Dr. ", "U.S. ", "The", "Я. ", ". "]
    rng = random.Random(0)
    lines = ["".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(2000)]
    sentences = WORDS.sentences(lines)
    assert sentences == [sentence for line in lines for sentence in WORDS.sentences([line])]
    assert re.sub(r"\s", "", "".join(sentences)) == re.sub(r"\s", "", "".join(lines))


def test_new_rules_travel_with_a_corpus_and_its_models(bilm, tmp_path):
    corpus = tmp_path / "corpus"
    assert bilm_jax.prepare(ABBREVIATIONS, corpus, tokenizer="words").sentences == 2
    assert bilm_jax.prepare(ABBREVIATIONS, tmp_path / "child", vocab=corpus).sentences == 2
    model = replace(reference.trained_model(), tokenizer=open_corpus(corpus).tokenizer)
    for format in ("native", "hdf5"):
        tiny.export(model, tmp_path / format, format)
        assert bilm_jax.load(tmp_path / format).stored.tokenizer == WORDS


def test_a_tokenizer_that_was_stored_without_rules_splits_as_it_did(tmp_path):
    old = Tokenizer.load(tmp_path, {"kind": "words", "nfc": False, "split_sentences": True})
    tiny.export(replace(reference.trained_model(), tokenizer=old), tmp_path / "old", "native")
    assert "sentence_rules" not in (tmp_path / "old/model.json").read_text()
    report = bilm_jax.prepare(ABBREVIATIONS, tmp_path / "corpus", extend_vocab=tmp_path / "old")
    assert report.sentences == 7
    assert bilm_jax.load(tmp_path / "old").evaluate(ABBREVIATIONS).targets == report.words + 7


@pytest.mark.parametrize(
    "name, least_gain",
    [
        ("ud-english-ewt/en_ewt-ud-test", 0.005),
        ("multilingual/ru_gsd-ud-test", 0),
        ("multilingual/zh_gsd-ud-test", 0),
    ],
)
def test_english_is_better_and_other_languages_are_no_worse(name, least_gain):
    path = tiny.OUTSIDE_DATA / f"{name}.conllu.gz"
    if not path.exists():
        pytest.skip("the Universal Dependencies test files are not here")
    paragraphs = read_paragraphs(path)
    assert score(paragraphs, "icu+abbreviations").f1 >= score(paragraphs, "icu").f1 + least_gain
