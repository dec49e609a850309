"""A word's uses in a corpus, each with the uses whose vectors lie nearest."""

from collections.abc import Iterator

import numpy as np

from bilm_jax.corpus.store import Corpus
from bilm_jax.inference.model import Model

_MOST_USES = 600
_CONTEXT_CHARACTERS = 38


def nearest_uses(
    model: Model, corpus: Corpus, word: str, uses: int = 3, neighbours: int = 3
) -> Iterator[tuple[str, list[tuple[float, str]]]]:
    """Yields some typical but dissimilar uses of `word`, with their neighbours in the top layer."""
    text = corpus.train
    found = np.flatnonzero(text.tokens == corpus.vocabulary.index[word])
    found = found[:: -(-len(found) // _MOST_USES)]
    owners = np.searchsorted(text.offsets, found, "right") - 1
    places = found - text.offsets[owners]
    sentences = [
        [text.spellings.word(t) for t in text.tokens[text.offsets[i] : text.offsets[i + 1]]]
        for i in owners
    ]
    embedded = model.iter_embed(sentences, layers=[-1])
    vectors = np.array([x[0, place] for x, place in zip(embedded, places, strict=True)])
    vectors -= vectors.mean(axis=0)  # what all uses share says nothing of their contexts
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    similarity = vectors @ vectors.T

    def shown(i: int) -> str:
        left = " ".join(sentences[i][: places[i]])[-_CONTEXT_CHARACTERS:]
        right = " ".join(sentences[i][places[i] + 1 :])[:_CONTEXT_CHARACTERS]
        return f"{left:>{_CONTEXT_CHARACTERS}} [{word}] {right}"

    typical = np.sort(similarity, axis=1)[:, -20:].mean(axis=1)
    covered = np.zeros(len(vectors))
    for _ in range(uses):
        use = int(np.argmax(typical - covered))
        covered = np.maximum(covered, similarity[use])
        others = {shown(i): float(similarity[use, i]) for i in np.argsort(-similarity[use])[:50]}
        others.pop(shown(use), None)
        yield shown(use), [(value, line) for line, value in others.items()][:neighbours]
