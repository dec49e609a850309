"""What each layer knows of parts of speech and word senses, as in Peters et al. (2018)."""

import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tqdm import tqdm

from bilm_jax.analysis.senses import SenseUse
from bilm_jax.analysis.subjects import Subject
from bilm_jax.errors import BilmError
from bilm_jax.tasks.readers.tagged import TaggedWords

_MOST_ITERATIONS = 300
_TIED = 1e-5  # cosines this close differ only by rounding

log = logging.getLogger(__name__)


def probe_tags(
    model: Subject, train: Sequence[TaggedWords], test: Sequence[TaggedWords], seed: int = 0
) -> dict[str, Any]:
    """The object that `bilm probe pos --json` prints."""
    tags, truth = (np.concatenate([e.labels for e in part]) for part in (train, test))
    words, asked = ([word for e in part for word in e.words] for part in (train, test))
    if len(set(tags)) < 2:
        raise BilmError(f"Every training word is tagged {tags[0]}, so there is nothing to learn.")

    def accuracies(subject: Subject) -> Iterator[float]:
        known, unknown = (
            np.concatenate(list(_embedded(subject, [e.words for e in part])), axis=1)
            for part in (train, test)
        )
        for x, y in zip(known, unknown, strict=True):
            classifier = LogisticRegression(C=0.1, max_iter=_MOST_ITERATIONS, tol=1e-3)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                yield make_pipeline(StandardScaler(), classifier).fit(x, tags).score(y, truth)

    by_word, commonest = _by_frequency(zip(words, tags, strict=True)), Counter(tags).most_common(1)
    guesses = [by_word.get(word, commonest[0])[0] for word in asked]
    return {
        "baseline": float(np.mean(truth == guesses)),
        "commonest_tag": float(np.mean(truth == commonest[0][0])),
        "layers": _beside_untrained(model, seed, accuracies),
        "examples": len(truth),
    }


def probe_senses(
    model: Subject, train: Sequence[SenseUse], test: Sequence[SenseUse], seed: int = 0
) -> dict[str, Any]:
    """The object that `bilm probe senses --json` prints. A lemma that training lacks is wrong."""
    senses = _by_frequency((use.lemma, use.sense) for use in train)
    known = [use for use in test if use.lemma in senses]

    def accuracies(subject: Subject) -> list[float]:
        # A cosine cannot tell a sum from a mean.
        sums: dict[str, np.ndarray] = {}
        for use, vectors in _use_vectors(subject, train):
            sums[use.sense] = vectors + sums.get(use.sense, 0)
        right = np.zeros(len(vectors))
        for use, vectors in _use_vectors(subject, known):
            choices = senses[use.lemma]
            nearest = nearest_centroid(np.array([sums[sense] for sense in choices]), vectors)
            right += np.array(choices)[nearest] == use.sense
        return list(right / len(test))

    return {
        "baseline": sum(senses[use.lemma][0] == use.sense for use in known) / len(test),
        "layers": _beside_untrained(model, seed, accuracies),
        "examples": len(test),
        "unseen_lemmas": len(test) - len(known),
    }


def nearest_centroid(
    centroids: Float[np.ndarray, "senses layers dim"], vectors: Float[np.ndarray, "layers dim"]
) -> np.ndarray:
    """Returns each layer's nearest sense by cosine. A tie goes to the first, the most frequent."""
    lengths = np.linalg.norm(centroids, axis=-1) * np.linalg.norm(vectors, axis=-1)
    cosines = (centroids * vectors).sum(axis=-1) / np.maximum(lengths, 1e-30)
    return np.argmax(cosines >= cosines.max(axis=0) - _TIED, axis=0)


def _beside_untrained(
    model: Subject, seed: int, accuracies: Callable[[Subject], Iterable[float]]
) -> list[dict[str, float]]:
    log.info("Probing the model")
    trained = list(accuracies(model))
    log.info("Probing the same architecture, untrained")
    pairs = zip(trained, accuracies(model.untrained(seed)), strict=True)
    return [
        {"layer": i, "accuracy": float(ours), "untrained_accuracy": float(control)}
        for i, (ours, control) in enumerate(pairs)
    ]


def _by_frequency(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Each key's labels, the most frequent first."""
    labels: dict[str, list[str]] = {}
    for (key, label), _ in Counter(pairs).most_common():
        labels.setdefault(key, []).append(label)
    return labels


def _use_vectors(model: Subject, uses: Sequence[SenseUse]) -> Iterator[tuple[SenseUse, np.ndarray]]:
    """A sentence is read once, however many of its words are asked about."""
    by_sentence = defaultdict(list)
    for use in uses:
        by_sentence[use.words].append(use)
    for own, vectors in zip(by_sentence.values(), _embedded(model, by_sentence), strict=True):
        yield from ((use, vectors[:, use.position]) for use in own)


def _embedded(model: Subject, sentences: Collection[Sequence[str]]) -> Iterable[np.ndarray]:
    """Shows a progress bar on a terminal, since a large model can take an hour on a CPU."""
    vectors = model.embed_words(sentences)
    return tqdm(vectors, total=len(sentences), unit=" sentences", leave=False, disable=None)
