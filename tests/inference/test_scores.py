"""`bilm score`, as it is used to rank hypotheses."""

import itertools
import json

import jax
import numpy as np
import pytest

import bilm_jax
from bilm_jax.inference.spelling import SpellingModel
from tests import reference, tiny

MISREAD = tiny.FIXTURES / "inputs/misread"


@pytest.fixture
def scored(bilm, reference_export, tmp_path):
    def run(*lines, name="text.txt"):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
        result = bilm("score", reference_export, tmp_path / name)
        assert result.code == 0, result.err
        return list(map(json.loads, result.out.splitlines()))

    return run


def test_spellings_share_one_probability():
    model = SpellingModel(["a", "ab", "ba", "b", "aab"] * 2000)
    words = ("".join(x) for n in range(12) for x in itertools.product("ab", repeat=n))
    assert 0.99 < sum(np.exp(model.log_probability(word)) for word in words) <= 1
    assert model.log_probability("aba") > model.log_probability("abz") > -np.inf


def test_gibberish_does_not_win_through_a_cheap_unknown_word(bilm, trained, tmp_path):
    vocabulary, _ = bilm_jax.load(trained).stored.softmax()
    known = " ".join(vocabulary.words[-4:])
    (tmp_path / "text").write_text(f"{known}\nzxqv wlkj qpmz vbnr\n<UNK> <UNK> <UNK> <UNK>\n")
    words, *others = map(json.loads, bilm("score", trained, tmp_path / "text").out.splitlines())
    assert words["unknown"] == [False] * 4 and words["spelling"] == [0] * 4
    for other in others:
        assert other["unknown"] == [True] * 4
        assert sum(other["forward"]) > sum(words["forward"])
        assert other["log_probability"] < words["log_probability"]


def test_the_total_is_made_of_its_parts_in_python_too(scored, reference_export):
    sentences = reference.sentences()
    lines = scored(*map(" ".join, sentences))
    assert lines == list(map(vars, bilm_jax.load(reference_export).score_sentences(sentences)))
    for line in lines:
        total = (sum(line["forward"]) + sum(line["backward"])) / 2 + sum(line["spelling"])
        assert line["log_probability"] == pytest.approx(total, abs=1e-4)
        assert line["per_token"] == pytest.approx(total / (len(line["tokens"]) + 1), abs=1e-4)
        assert [x < 0 for x in line["spelling"]] == line["unknown"]


def test_an_empty_hypothesis_scores_its_closing_marker(scored):
    empty, marker_first, marker_last = scored("", "</S> it", "it <S>")
    assert empty["forward"] == pytest.approx(marker_first["forward"][:1], abs=1e-5)
    assert empty["backward"] == pytest.approx(marker_last["backward"][1:2], abs=1e-5)
    assert empty["log_probability"] < 0


def test_records_keep_their_ids(bilm, reference_export):
    lines = bilm("score", reference_export, MISREAD / "nbest.jsonl").out.splitlines()
    lengths = {line["id"]: len(line["forward"]) for line in map(json.loads, lines)}
    assert lengths == {"u1-1": 7, "u1-2": 1, "u1-3": 7}


def test_markers_are_not_doubled(bilm, reference_export):
    for command in ("score", "eval"):
        marked, plain = (
            bilm(command, reference_export, MISREAD / f"{x}.txt") for x in ("marked", "unmarked")
        )
        assert plain.out and marked.out == plain.out
    model = bilm_jax.load(reference_export)
    marked, plain = model.score_sentences([["<s>", "it", "was", "</s>"], ["it", "was"]])
    assert marked.tokens == plain.tokens and marked.forward == pytest.approx(
        plain.forward, abs=1e-5
    )


def test_eval_takes_an_iterable_and_the_readers_flags(bilm, reference_export, tmp_path):
    lines = reference.HELDOUT.read_text("utf-8").splitlines()
    expected = bilm_jax.load(reference_export).evaluate(iter(lines)).perplexity
    rows = ["{cut short", *(json.dumps({"text": line}) for line in lines)]
    (tmp_path / "rows").write_text("\n".join(rows))
    command = "eval", reference_export, tmp_path / "rows", "--input-format=jsonl", "--json"
    bilm(*command).refuses("line 1")
    assert bilm(*command, "--skip-bad-rows").json["perplexity"] == expected


def test_a_gpu_is_told_of_bfloat16_unless_the_user_chose(bilm, reference_export, monkeypatch):
    command = "score", reference_export, reference.HELDOUT
    assert "bfloat16" not in bilm(*command).err
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "--precision bfloat16" in bilm(*command).err
    assert "bfloat16" not in bilm(*command, "--precision=float32").err
