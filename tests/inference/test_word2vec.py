import re
from dataclasses import replace

import numpy as np
import pytest

import bilm_jax
from bilm_jax.corpus.store import open_corpus
from bilm_jax.inference import word2vec
from tests import reference, tiny

gensim = pytest.importorskip("gensim")


def read(folder):
    return gensim.models.KeyedVectors.load_word2vec_format(folder / "vectors.txt")


def test_gensim_loads_the_encoders_vectors_of_listed_words(bilm, tmp_path, monkeypatch):
    words = ["harbour", "naïve", '"', "100%s", "unheard-of"]
    (tmp_path / "words").write_text("\n".join(words), "cp1252")
    monkeypatch.setattr(word2vec, "_WORDS_AT_ONCE", 2)
    flags = "--words", tmp_path / "words", "--encoding", "cp1252", "--out", tmp_path / "out"
    assert bilm("export", reference.FOLDER, "--format", "word2vec", *flags).code == 0
    vectors = read(tmp_path / "out")
    (expected,) = bilm_jax.load(reference.FOLDER).embed([words], layers=[0])
    assert vectors.index_to_key == words
    np.testing.assert_allclose(vectors.vectors, expected[0, :, :8], atol=1e-6)


def test_the_vocabulary_is_the_default_and_the_cards_snippet_runs(trained, tmp_path, monkeypatch):
    bilm_jax.export(trained, tmp_path, format="word2vec")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python(.*?)```", (tmp_path / "README.md").read_text(), re.S)[1], names)
    assert names["vectors"].index_to_key == (trained / "vocab.txt").read_text("utf-8").split()[3:]


def test_a_word_of_several_pieces_has_their_mean(tmp_path):
    text = reference.FOLDER / "train.txt"
    bilm_jax.prepare(text, tmp_path / "corpus", tokenizer="sentencepiece", max_vocab=320)
    tokenizer = open_corpus(tmp_path / "corpus").tokenizer
    model = bilm_jax.Model(replace(reference.trained_model(), tokenizer=tokenizer))
    (tmp_path / "words").write_text("the\nxylophone\n")
    bilm_jax.export(model, tmp_path / "out", format="word2vec", words=tmp_path / "words")
    (pieces,) = model.embed([model.tokenize("xylophone")], layers=[0])
    assert pieces.shape[1] > 1
    mean = pieces[0, :, :8].mean(axis=0)
    np.testing.assert_allclose(read(tmp_path / "out")["xylophone"], mean, atol=1e-6)


def test_mistakes_write_nothing(bilm, tmp_path, monkeypatch):
    command = "export", reference.FOLDER, "--out", tmp_path / "out"
    words = "--words", tiny.FIXTURES / "inputs/vocab-clean.txt"
    bilm(*command, "--format", "word2vec").refuses("no vocabulary", "--words")
    bilm(*command, *words).refuses("--format word2vec")
    bilm(*command, "--format", "word2vec", "--words", tmp_path / "absent").refuses("no such")
    honest = word2vec._vectors
    monkeypatch.setattr(word2vec, "_vectors", lambda *arguments: -honest(*arguments))
    assert "read back differently" in bilm(*command, "--format", "word2vec", *words).err
    assert not any(tmp_path.iterdir())
