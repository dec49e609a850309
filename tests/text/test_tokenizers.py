import gzip
import json
import random

import numpy as np
import psutil
import pytest

import bilm_jax
from bilm_jax.corpus import indexing
from bilm_jax.corpus.store import open_corpus
from bilm_jax.text import reader
from bilm_jax.text.tokenizers import Tokenizer
from tests import reference, tiny

WORDS = Tokenizer("words", split_sentences=True, sentence_rules="icu+abbreviations")
TRAIN = reference.FOLDER / "train.txt"


@pytest.mark.parametrize(
    "paragraph, expected",
    [
        (
            "Mr. Lee didn't pay $3.50, sadly. Why?",
            ["Mr . Lee didn't pay $ 3.50 , sadly .", "Why ?"],
        ),
        ("Привет, мир! Всё хорошо.", ["Привет , мир !", "Всё хорошо ."]),
        ("我们喜欢语言。他是学生。", ["我们 喜欢 语言 。", "他是 学生 。"]),
        ("नमस्ते दुनिया। यह हिन्दी है।", ["नमस्ते दुनिया ।", "यह हिन्दी है ।"]),
        ("so--no no... ((yes))", ["so -- no no ... ( ( yes ) )"]),
        ("a line\u2028goes on", ["a line goes on"]),
    ],
)
def test_words_and_sentences(paragraph, expected):
    assert [" ".join(WORDS.tokenize(s)) for s in WORDS.sentences([paragraph])] == expected


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_records_last_line_end_starts_no_blank_line(end):
    records = [f"a{end}{end}b{end}", "c", end]
    assert list(Tokenizer().sentences(records)) == ["a", "", "b", "c", ""]


def test_nfc_is_optional():
    assert Tokenizer(nfc=True).tokenize("cafe\u0301") == ["caf\xe9"] != WORDS.tokenize("cafe\u0301")


@pytest.mark.parametrize("language, least", [("ru", 0.9), ("zh", 0.7)])
def test_words_agree_with_universal_dependencies(language, least, record_property):
    path = tiny.OUTSIDE_DATA / f"multilingual/{language}_gsd-ud-test.conllu.gz"
    if not path.exists():
        pytest.skip("the Universal Dependencies test files are not here")

    def spans(tokens):
        ends = np.cumsum([len("".join(token.split())) for token in tokens]).tolist()
        return set(zip([0, *ends], ends, strict=False))

    shared = total = 0
    for entry in gzip.decompress(path.read_bytes()).decode().strip().split("\n\n"):
        rows = entry.split("\n")
        text = next(row[9:] for row in rows if row.startswith("# text = "))
        gold = spans([row.split("\t")[1] for row in rows if row.split("\t")[0].isdecimal()])
        ours = spans(WORDS.tokenize(text))
        shared, total = shared + len(gold & ours), total + len(gold) + len(ours)
    record_property("f1", 2 * shared / total)
    assert 2 * shared / total > least


def test_worker_processes_give_the_same_corpus(bilm, tmp_path, monkeypatch):
    bilm("prepare", TRAIN, "--tokenizer", "words", "--out", tmp_path / "one")
    monkeypatch.setattr(reader, "BLOCK_CHARACTERS", 200)
    bilm("prepare", TRAIN, "--tokenizer", "words", "--out", tmp_path / "many")
    assert open_corpus(tmp_path / "one").fingerprint == open_corpus(tmp_path / "many").fingerprint


@pytest.mark.slow
def test_sentencepiece_travels_from_corpus_to_exports(bilm, tmp_path):
    corpus, run, text = tmp_path / "corpus", tmp_path / "run", tmp_path / "text"
    bilm("prepare", TRAIN, "--tokenizer", "sentencepiece", "--max-vocab", 320, "--out", corpus)
    bilm(
        "prepare",
        TRAIN,
        "--sentencepiece-model",
        corpus / "tokenizer.model",
        "--out",
        tmp_path / "again",
    )
    assert open_corpus(corpus).fingerprint == open_corpus(tmp_path / "again").fingerprint
    assert bilm(*tiny.train_arguments(corpus, run, "train.steps=2", "eval.every_steps=0")).code == 0

    text.write_text("the  harbour 東京\n", "utf-8")
    result = bilm("eval", run, text, "--json").json
    assert result["oov_rate"] == 0 and result["targets"] > 8
    loss = np.log(result["perplexity"]) * result["targets"]
    assert np.log(result["perplexity_per_word"]) == pytest.approx(loss / 4)
    assert np.log(result["perplexity_per_byte"]) == pytest.approx(loss / 19)

    pieces = json.loads(bilm("score", run, text).out)["tokens"]
    for kind in ("native", "hdf5"):
        bilm("export", run, "--out", tmp_path / kind, "--format", kind)
        model = bilm_jax.load(tmp_path / kind)
        assert model.tokenize("the harbour 東京") == pieces
    (each,), (pooled,) = model.embed([pieces]), model.embed([pieces], pool="words")
    last = len(model.tokenize("東京"))
    assert pooled.shape == (3, 3, 16) and last > 1
    np.testing.assert_allclose(pooled[:, 2], each[:, -last:].mean(axis=1), atol=1e-6)


def test_sentencepiece_mistakes(bilm, tmp_path):
    prepare = "prepare", TRAIN, "--out", tmp_path / "corpus"
    bilm(*prepare, "--tokenizer", "sentencepiece", "--max-vocab", 50).refuses("--max-vocab")
    bilm(*prepare, "--sentencepiece-model", TRAIN).refuses("not a SentencePiece model")


@pytest.mark.parametrize("tokenizer", [Tokenizer("words", True, True), Tokenizer(nfc=True)])
def test_a_block_at_a_time_gives_the_tokens_of_a_line_at_a_time(tokenizer, monkeypatch):
    from icu4py.breakers import SentenceBreaker

    monkeypatch.setattr(indexing, "_BLOCK_CHARACTERS", 4000)
    pieces = [
        *"aB1.,-'\"?!)\u0301\u200d\u00a0\u2028\x1f\u200b😀中文。ไทยั",
        *" " * 6,
        "Mr.",
        "U.S.",
        "The",
    ]
    rng = random.Random(0)
    lines = ["".join(rng.choices(pieces, k=rng.randrange(20))) for _ in range(800)]
    sentences = [" ".join(line.split()) for line in lines if line.strip()]
    if tokenizer.split_sentences:
        sentences = [x for line in sentences for x in SentenceBreaker(line, "en@ss=standard")]
    indexer = indexing.Indexer(tokenizer)
    blocks = list(indexer.index(lines[i : i + 7] for i in range(0, 800, 7)))
    words = list(indexer.ids)
    found = [
        [words[i] for i in ids]
        for block in blocks
        for ids in np.split(block.tokens, np.cumsum(block.lengths)[:-1])
    ]
    assert found == [tokenizer.tokenize(sentence) for sentence in sentences]
    assert len(blocks) == 3 and sum(x.blank_lines for x in blocks) == sum(
        not line.strip() for line in lines
    )


@pytest.mark.slow
def test_a_signal_stops_sentencepiece_however_long_it_would_train(tmp_path):
    (text := tmp_path / "text.txt").write_text("\n".join(f"line {i}" for i in range(200_000)))
    arguments = "prepare", text, "--tokenizer", "sentencepiece", "--out", tmp_path / "corpus"
    process = tiny.spawn(arguments, tmp_path / "log")
    children = psutil.Process(process.pid).children
    (trainer,) = tiny.wait_until(lambda: [x for x in children() if "-P" in x.cmdline()])
    trainer.suspend()
    process.terminate()
    assert process.wait(60) == 75 and not trainer.is_running()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "text.txt"]
