"""Each task from its own format to predictions on raw text."""

import dataclasses
import io
import json
import pickle
import shutil
import sys
from functools import cache

import pytest

import bilm_jax
from bilm_jax.corpus.pieces import train_pieces
from bilm_jax.runs.opening import open_model
from bilm_jax.tasks.kinds import task_named
from bilm_jax.tasks.readers.documents import Document
from bilm_jax.tasks.spec import TaskSpec
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.sources import find_sources
from bilm_jax.text.tokenizers import Tokenizer
from tests import reference, tiny
from tests.tasks import toy_tasks

REPORTED = tiny.FIXTURES / "inputs/reported"
METRICS = {"pairs": "accuracy", "qa": "f1", "srl": "span_f1", "coref": "conll_f1"}


def toy_job(task, folder):
    counts = {"train": 32 if task == "qa" else 64, "test": 10}
    for seed, (name, count) in enumerate(counts.items()):
        (folder / name).write_text(toy_tasks.text(task, count, seed))
    files = {name: folder / name for name in ("train", "test", "out")}
    epochs = 16 if task == "qa" else 8
    return files | {"task": task, "batch": 8, "epochs": epochs, "learning_rate": 0.01}


@pytest.fixture(scope="module")
def toy_model(reference_export, tmp_path_factory):
    @cache
    def train(task):
        job = toy_job(task, tmp_path_factory.mktemp(task))
        result = bilm_jax.finetune(reference_export, **job)
        assert result.metric == METRICS[task] and result.test[result.metric] > 0.9
        model = bilm_jax.load_task(job["out"])
        assert model.evaluate(job["test"]).overall == result.test
        return model, job["out"]

    return train


def assert_offsets(text, spans):
    for span in spans:
        assert text[span.start : span.end] == span.text and 0 < span.confidence <= 1


@pytest.mark.slow
def test_pairs(toy_model, bilm, tmp_path, monkeypatch):
    model, out = toy_model("pairs")
    inputs = [("Then Odo came.", "Odo left."), ("", "a"), ("Then Odo came.", ["Ben", "left", "."])]
    assert [x.label for x in model.predict(inputs)] == ["same", None, "other"]
    for wrong in ("ab", ["Then", "Odo", "came"]):
        with pytest.raises(bilm_jax.BilmError, match="Input 1: it must be two texts"):
            next(model.predict([wrong]))

    lines = "Then Odo came.\tOdo left.\nThen Odo came.\tBen left.\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
    assert bilm("predict", out, "-").out == "same\nother\n"
    (path := tmp_path / "text").write_text("id,b,a\n1,Ben left.,Then Ben came.\n")
    assert bilm("predict", out, path, "--text-field=a,b", "--json").json["label"] == "same"
    path.write_text("One text, with a comma.\n")
    bilm("predict", out, path).refuses("each line must have two texts")


@pytest.mark.slow
def test_qa(toy_model, bilm, tmp_path):
    model, out = toy_model("qa")
    passage = "At last,  Dora came\nto New York."
    inputs = [("Who came?", passage), ("Where to?", passage), ("Who?", " ")]
    who, where, blank = (x.answer for x in model.predict(inputs))
    assert (who.text, where.text, blank) == ("Dora", "New York", None)
    assert_offsets(passage, [who, where])

    (path := tmp_path / "text").write_text(
        json.dumps({"context": passage, "question": "Who came?"})
    )
    assert bilm("predict", out, path, "--json").json["answer"]["start"] == 10
    test = out.with_name("test")
    paragraphs = json.loads(test.read_text())["data"][0]["paragraphs"]
    answers = [x["answers"][0]["text"] for paragraph in paragraphs for x in paragraph["qas"]]
    assert bilm("predict", out, test).out.splitlines() == answers
    assert bilm("assess", out, test).out == "exact match 100.0%, F1 100.0%\n"
    bilm("assess", out, test, "--label-column=2").refuses("does not apply to --task qa")


@pytest.mark.slow
def test_srl_finds_its_own_predicates(toy_model, bilm, tmp_path):
    model, out = toy_model("srl")
    text = "Odo met Anna  and Dora saw Ben"
    blank, roles = model.predict(["", text])
    assert blank.frames == [] and [frame.predicate.text for frame in roles.frames] == ["met", "saw"]
    assert_offsets(text, [x for frame in roles.frames for x in (frame.predicate, *frame.arguments)])
    (tmp_path / "text").write_text(text)
    expected = "[ARG0: Odo] [V: met] [ARG1: Anna]\n[ARG0: Dora] [V: saw] [ARG1: Ben]\n\n"
    assert bilm("predict", out, tmp_path / "text").out == expected
    assert "predicate F1 100.0%" in bilm("assess", out, out.with_name("test")).out


@pytest.mark.slow
def test_coref(toy_model, bilm, tmp_path):
    model, out = toy_model("coref")
    text = "Odo met Anna in the town. She left."
    sentences = [["Odo", "met", "Anna", "in", "the", "town", "."], ["She", "left", "."]]
    raw, blank, *split = model.predict([text, "", sentences, sentences[0] + sentences[1]])
    for result in (raw, *split):
        texts = [[mention.text for mention in entity] for entity in result.entities]
        assert texts == [["Odo"], ["Anna", "She"], ["the town"]]
    assert blank.entities == []
    assert_offsets(text, [mention for entity in raw.entities for mention in entity])

    without = dataclasses.replace(model, spec=dataclasses.replace(model.spec, singletons=False))
    assert [len(entity) for entity in next(without.predict([text])).entities] == [2]
    (tmp_path / "text").write_text(text)
    assert bilm("predict", out, tmp_path / "text").out == "Odo\nAnna | She\nthe town\n\n"
    documents = shutil.copy(out.with_name("test"), tmp_path / "test.conll")
    assert "Scored as in CoNLL-2012" in bilm("assess", out, documents).out
    assert len(bilm("predict", out, documents, "--json").out.splitlines()) == 10


def test_a_long_document_is_trained_on_in_parts_that_keep_their_mentions():
    sentences = [[f"w{i}.{j}" for j in range(size)] for i, size in enumerate([40] * 20 + [200])]
    words = [word for sentence in sentences for word in sentence]
    entities = [[(start, start + 2) for start in range(first, 990, 40)] for first in (0, 5)]
    task = task_named("coref")(TaskSpec("coref", (), (), 0, 0, 0), Tokenizer())
    parts = task.training_parts(Document(sentences, entities), batch=16)
    assert len(parts) == 4
    own_words = [[word for sentence in part.sentences for word in sentence] for part in parts]
    assert [word for own in own_words for word in own] == words
    kept = [
        own[start:end]
        for own, part in zip(own_words, parts, strict=True)
        for entity in part.entities
        for start, end in entity
    ]
    assert sorted(kept) == sorted(words[start:end] for entity in entities for start, end in entity)


def test_a_tagger_splits_as_it_is_told_and_gives_spans(bilm, reference_export, tmp_path):
    flags = "--tag-names=O,B-PER,I-PER,B-ORG,I-ORG,B-LOC", "--batch=1", "--learning-rate=0.01"
    reported = REPORTED / "hf-integer-tags.jsonl"
    # This biLM's vectors barely tell words apart. A word that is in two texts gets its own
    # embedding, so each sentence is also given without its full stop.
    rows = [json.loads(line) for line in reported.read_text().splitlines()]
    rows += [{key: row[key][:-1] for key in ("tokens", "ner_tags")} for row in rows]
    train = tmp_path / "train.jsonl"
    train.write_text("".join(json.dumps(row) + "\n" for row in rows))
    out = tmp_path / "out"
    bilm("finetune", reference_export, "--task=tag", "--train", train, *flags, "--out", out)
    assert bilm("assess", out, reported, "--json").json["overall"]["span_f1"] == 1

    def tokens(name, *flags):
        return bilm("predict", out, REPORTED / name, "--json", *flags).json["tokens"]

    assert tokens("raw.txt")[-1] == "Lyon." and tokens("raw.txt", "--tokenizer=words")[-2] == "Lyon"
    assert "EU-wide" in tokens("tokenized.txt", "--tokenizer=whitespace")
    (tmp_path / "text").write_text(" Mira  Holt visited Lyon.")
    spans = bilm("predict", out, tmp_path / "text", "--tokenizer=words", "--json").json["spans"]
    assert all(0.5 < span.pop("confidence") <= 1 for span in spans)
    assert spans == [
        {"text": "Mira  Holt", "start": 1, "end": 11, "label": "PER"},
        {"text": "Lyon", "start": 20, "end": 24, "label": "LOC"},
    ]

    given = ["Odo", "left", "New York", "EU-wide", "."]
    (tagged,) = bilm_jax.load_task(out).predict([given], tokenizer="words")
    assert tagged.tokens == given and tagged.tags[0] == "B-PER"
    assert_offsets(" ".join(given), tagged.spans)
    assert pickle.loads(pickle.dumps(tagged)).spans == tagged.spans != []


@pytest.fixture(scope="module")
def pieces_export(tmp_path_factory):
    text = find_sources([reference.FOLDER / "train.txt"], ReadOptions())
    tokenizer = Tokenizer("sentencepiece", pieces=train_pieces(text, 400, nfc=False))
    out = tmp_path_factory.mktemp("pieces") / "export"
    tiny.export(dataclasses.replace(reference.trained_model(), tokenizer=tokenizer), out, "native")
    return out


@pytest.mark.drill
@pytest.mark.parametrize("task", METRICS)
@pytest.mark.parametrize("mode", ["none", "lora", "pieces"])
def test_every_task_learns_in_every_mode(task, mode, reference_export, pieces_export, tmp_path):
    job = toy_job(task, tmp_path) | {"mode": mode, "top_layer": mode == "lora"}
    if (task, mode) == ("coref", "none"):  # it must also learn the words' embeddings
        job["epochs"] = 24
    if mode == "pieces":
        job |= {"mode": "frozen", "mix_output": True, "mix_l2": 0.001, "epochs": 16}
    result = bilm_jax.finetune(pieces_export if mode == "pieces" else reference_export, **job)
    assert result.test[result.metric] > 0.85
    assert bilm_jax.load_task(job["out"]).evaluate(job["test"]).overall == result.test


@pytest.mark.drill
@pytest.mark.parametrize("task", METRICS)
def test_every_task_tunes_the_bilm_and_resumes(task, reference_export, tmp_path):
    job = toy_job(task, tmp_path) | {"mode": "full", "mix_output": True, "epochs": 2}
    with toy_tasks.interrupted_after(epoch=1):
        with pytest.raises(KeyboardInterrupt):
            bilm_jax.finetune(reference_export, **job)
        resumed = bilm_jax.finetune(reference_export, **job)  # it would stop again if it restarted
    assert resumed == bilm_jax.finetune(reference_export, **job | {"out": tmp_path / "whole"})
    one, other = (bilm_jax.load_task(tmp_path / name) for name in ("out", "whole"))
    tiny.assert_same_bits(one.weights | one.bilm.weights, other.weights | other.bilm.weights)
    before = open_model(reference_export).weights["lstm1.input_kernel"]
    assert (one.bilm.weights["lstm1.input_kernel"] != before).any()
