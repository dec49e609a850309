import json
from collections import Counter

import pytest
from sklearn.metrics import f1_score

from bilm_jax.tasks.kinds.coref import Coref
from bilm_jax.tasks.readers.documents import Document, DocumentReader
from bilm_jax.tasks.readers.propositions import bracketed_phrases
from bilm_jax.tasks.schemes import WordSpan, scheme_of, spans
from bilm_jax.tasks.scorers import corefud
from bilm_jax.tasks.scorers.counts import total
from bilm_jax.tasks.scorers.entities import count_entities, score_entities, score_metric
from bilm_jax.tasks.scorers.labels import count_labels, score_items, score_labels
from bilm_jax.tasks.scorers.roles import count_roles
from bilm_jax.tasks.scorers.squad import count_answer, score_answers
from bilm_jax.text.reader import read_whole
from bilm_jax.text.reading.delimited import Row
from tests import tiny

DATA = tiny.OUTSIDE_DATA / "tasks"
CASES = DATA / "scorer-cases"
needs_cases = pytest.mark.skipif(
    not CASES.exists(), reason="the official scorers' cases are absent"
)


def test_spans_and_their_f1_by_hand():
    truth = ["B-a", "I-a", "O", "B-b", "B-b", "I-a"]
    assert spans(truth) == [(0, 2, "a"), (3, 4, "b"), (4, 5, "b"), (5, 6, "a")]
    counts = count_labels(truth, ["I-a", "I-a", "O", "B-b", "I-b", "O"], "prefix")
    overall, by_type, _ = score_labels(counts, by_span=True)
    expected = {"precision": 0.5, "recall": 0.25, "span_f1": 1 / 3, "macro_f1": 1 / 3}
    assert overall == {"accuracy": 0.5} | expected
    assert by_type["a"] == {"precision": 1, "recall": 0.5, "f1": 2 / 3, "count": 2, "predicted": 1}


def test_macro_f1_is_scikit_learns():
    truth = list("aaaabbcO")
    predicted = list("aabdbaaO")
    overall, _, _ = score_labels(count_labels(truth, predicted), by_span=False)
    expected = f1_score(truth, predicted, average="macro")
    assert overall == pytest.approx({"accuracy": 0.5, "macro_f1": expected})


@pytest.mark.parametrize(
    "tags, scheme",
    [
        ("O B-a I-a", "prefix"),
        ("O B I", "prefix"),
        ("O a-B a-I b_S", "suffix"),
        ("O O O ORG PER", "io"),
        ("N V O N P", None),  # in the tags of tweets, O is a pronoun
        ("O O O B-a PER", None),
        ("NOUN VERB", None),
    ],
)
def test_a_scheme_is_told_by_its_tags(tags, scheme):
    assert scheme_of(Counter(tags.split())) == scheme


def test_answers_by_hand():
    cases = [
        (["The Tenth Amendment!"], "tenth  amendment"),
        (["red fox", "a big red dog"], "red dog"),
    ]
    scores = score_answers(total(count_answer(*case) for case in cases)).overall
    assert scores == pytest.approx({"exact_match": 0.5, "f1": (1 + 0.8) / 2})


def test_a_continued_role_is_right_only_with_all_its_phrases():
    def f1(truth, predicted):
        phrases = ([WordSpan(*x) for x in own] for own in (truth, predicted))
        return score_items(count_roles(*phrases)).overall["span_f1"]

    split = [(0, 1, "A1"), (1, 2, "V"), (2, 3, "A0"), (3, 5, "C-A1")]
    assert f1(split, split) == 1
    assert f1(split, split[:3]) == 0.5
    assert f1(split, [split[0], *split[2:]]) == 1
    assert f1([(3, 5, "A1")], [(3, 5, "C-A1")]) == 1
    assert f1([(0, 1, "A0"), (0, 1, "A1")], [(0, 1, "A1")]) == 1


def test_entities_by_hand():
    """The example of Pradhan et al. (2014)."""
    counts = count_entities(["abc", "defg"], ["ab", "cd", "fghi"])
    b_cubed = 2 * 0.5 * (35 / 84) / (0.5 + 35 / 84)
    scores = {"muc_f1": 0.4, "b_cubed_f1": b_cubed, "ceaf_e_f1": 0.52}
    expected = scores | {"conll_f1": sum(scores.values()) / 3, "mention_f1": 0.8}
    assert score_entities(counts).overall == pytest.approx(expected)
    assert score_entities(count_entities(["ab"], [])).overall["conll_f1"] == 0


# "the old king of Spain left and he saw Lyon", as a tree
PARENTS = [2, 2, 5, 4, 2, -1, 8, 8, 5, 8]


@pytest.mark.parametrize(
    "parents, predicted, expected, definition",
    [
        (PARENTS, [[(1, 3), (7, 8)], [(3, 5)]], 1, "CorefUD: mentions match by head"),
        (PARENTS, [[(3, 5), (7, 8)]], (0 + 1 / 4 + 1 / 2) / 3, "CorefUD"),
        (PARENTS, [[(0, 5)], [(7, 8)], [(9, 10)]], 0, "CorefUD"),
        ([], [[(1, 3), (7, 8)]], (0 + 1 / 4 + 1 / 2) / 3, "CorefUD: singletons are left out"),
        (None, [[(0, 5), (7, 8)]], (1 + 4 / 5 + 2 / 3) / 3, "CoNLL-2012"),
    ],
)
def test_coreference_is_scored_as_its_formats_benchmark_does(
    parents, predicted, expected, definition
):
    task = Coref(None, None)
    truth = Document([], [[(0, 5), (7, 8)], [(9, 10)]], parents)
    result = task.score(total([task.count(truth, truth._replace(entities=predicted))]))
    assert result.overall["conll_f1"] == pytest.approx(expected)
    assert result.definition.startswith(definition)
    if parents is not None:
        exact = score_entities(count_entities(truth.entities, predicted)).overall["conll_f1"]
        assert result.overall["exact_f1_with_singletons"] == exact


def test_of_mentions_with_one_head_the_closest_is_matched_and_a_dropped_pronoun_is_missed():
    truth = [[(0, 5), (7, 8), (6, 6)]]
    _, matched = corefud.comparable(truth, [[(2, 3), (7, 8)], [(0, 3), (9, 10)]], PARENTS)
    assert matched == [[(2, 3), (7, 8)], [(0, 5), (9, 10)]]


@needs_cases
def test_the_official_scores_of_squad():
    answers = json.loads((CASES / "squad/dev.predictions.json").read_text("utf-8"))
    articles = json.loads("".join(read_whole(DATA / "squad-new-wiki/dev.json.xz", "utf-8")))["data"]
    questions = (x for article in articles for own in article["paragraphs"] for x in own["qas"])
    counts = (count_answer([y["text"] for y in x["answers"]], answers[x["id"]]) for x in questions)
    scores = {name: 100 * x for name, x in score_answers(total(counts)).overall.items()}
    assert scores == pytest.approx(json.loads((CASES / "squad/dev.expected.json").read_text()))


@needs_cases
def test_the_table_of_srl_eval():
    def propositions(name):
        for sentence in (CASES / f"srl/dev.{name}.props").read_text().strip().split("\n\n"):
            rows = [Row(0, line.split()) for line in sentence.splitlines()]
            yield from (bracketed_phrases(rows, i) for i in range(1, len(rows[0].cells)))

    pairs = zip(propositions("gold"), propositions("predicted"), strict=True)
    overall, by_role, _ = score_items(total(count_roles(*pair) for pair in pairs))
    lines = map(str.split, (CASES / "srl/dev.expected.txt").read_text().splitlines()[6:])
    expected = {cells[0]: cells[4:] for cells in lines if len(cells) == 7 and cells[0] != "V"}
    found = by_role | {"Overall": overall | {"f1": overall["span_f1"]}}
    assert expected == {
        role: [f"{100 * scores[name]:.2f}" for name in ("precision", "recall", "f1")]
        for role, scores in found.items()
    }


@needs_cases
def test_every_case_of_the_reference_coreference_scorer():
    def documents(path):
        """The scorer reads only the last column, and some of its cases have no words."""
        rows = map(str.split, read_whole(path, "utf-8"))
        lines = (" ".join(x) if not x or x[0][0] == "#" else f"w {x[-1]}" for x in rows)
        return DocumentReader().read(lines)

    folder = CASES / "coref"
    cases = json.loads((folder / "expected.json").read_text())
    litbank = json.loads((folder / "litbank-dev.expected.json").read_text())
    files = {"key_file": "litbank-dev.key.xz", "response_file": "litbank-dev.response.xz"}
    compared = 0
    for case in [*cases, files | {"expected_metrics": litbank}]:
        key, response = (documents(folder / case[name]) for name in files)
        pairs = zip(key, response, strict=True)
        counts = total(count_entities(a.entities, b.entities) for a, b in pairs)
        for theirs, ours in {"muc": "muc", "bcub": "b_cubed", "ceafe": "ceaf_e"}.items():
            if expected := case["expected_metrics"].get(theirs):
                found = list(score_metric(counts, ours).values())
                assert found == pytest.approx(expected, abs=1e-5), (case["response_file"], ours)
                compared += 1
    assert compared == 54 + 3
