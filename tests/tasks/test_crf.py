import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from bilm_jax.tasks.layers import crf
from bilm_jax.tasks.schemes import continues, spans


def test_the_likelihood_and_the_best_tags_equal_those_of_listing_every_path():
    random = np.random.default_rng(0)
    logits, transitions = random.normal(size=(2, 5, 3)), random.normal(size=(4, 4))
    transitions[0, 2] = transitions[3, 2] = -1e4
    tags = np.array([[1, -1, 2, 0, -1], [-1] * 5])
    words = logits[0, [0, 2, 3]]

    def score(path):
        steps = sum(transitions[pair] for pair in itertools.pairwise([3, *path, 3]))
        return steps + words[range(3), path].sum()

    paths = {path: score(path) for path in itertools.product(range(3), repeat=3)}
    expected = np.logaddexp.reduce(list(paths.values())) - paths[1, 2, 0]
    found = crf.negative_log_likelihood(*map(jnp.asarray, (logits, tags, transitions)))
    assert found.tolist() == pytest.approx([expected, 0], abs=1e-5)
    assert tuple(crf.best_tags(words, transitions)) == max(paths, key=paths.get)


@pytest.mark.parametrize("places", ["BI", "BIES"])
def test_whatever_the_scores_every_span_is_whole(places):
    labels = ["O", *(f"{place}-{kind}" for place in places for kind in "xy")]
    transitions, random = crf.initial_transitions(labels, []), np.random.default_rng(0)
    for scores in random.normal(0, 9, (50, 6, len(labels))):
        tags = ["O", *(labels[i] for i in crf.best_tags(scores, transitions)), "O"]
        for a, b in itertools.pairwise(tags):
            assert continues(a, b) == (b[0] in "IE")
            assert continues(a, b) or "E" not in places or a[0] in "OES"


def test_a_scheme_whose_spans_start_with_i_is_taken_from_the_examples():
    transitions = crf.initial_transitions(["O", "I-x"], [["O", "I-x"]])
    assert crf.best_tags(np.array([[0, 1.0], [1, 0], [0, 1]]), transitions) == [1, 0, 1]


@pytest.mark.parametrize("chosen", [(1, 2, 0, 1), (2, 2, 1, 1), (0, 2, 2, 2)])
def test_a_spans_probability_is_that_of_all_paths_which_have_it(chosen):
    labels = ["O", "B-x", "I-x"]
    random = np.random.default_rng(0)
    scores = random.normal(size=(4, 3))
    transitions = random.normal(size=(4, 4))

    def weight(path):
        steps = sum(transitions[pair] for pair in itertools.pairwise([3, *path, 3]))
        return np.exp(steps + scores[range(4), path].sum())

    def has(path, span):
        same_tags = path[span.start : span.end] == chosen[span.start : span.end]
        return same_tags and span in spans([labels[i] for i in path])

    paths = list(itertools.product(range(3), repeat=4))
    marked = spans([labels[i] for i in chosen])
    expected = [sum(weight(x) for x in paths if has(x, span)) for span in marked]
    found = crf.span_probabilities(scores, transitions, labels, chosen, marked)
    assert found == pytest.approx(np.array(expected) / sum(map(weight, paths)))
