"""A sentence's score, by which hypotheses can be ranked."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float

from bilm_jax.inference.spelling import SpellingModel
from bilm_jax.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class SentenceScore:
    """What `Model.score_sentences` gives, and `bilm score` prints. Logarithms are natural."""

    log_probability: float
    """Of the whole sentence: the mean of the sums of `forward` and `backward`, plus the sum of
    `spelling`. Rank hypotheses by this."""
    per_token: float
    """The same, divided by the tokens and the closing marker, so that it favours no length."""
    tokens: list[str]
    """The sentence."""
    unknown: list[bool]
    """Whether each token is outside the vocabulary."""
    forward: list[float]
    """The softmax's log-probability of each token, and then of the closing marker. For an unknown
    token it is that of `<UNK>`, which is high, since it stands for all of them."""
    backward: list[float]
    """The same from the other direction. Entry i scores token i here too."""
    spelling: list[float]
    """For an unknown token, the log of its share of `<UNK>`, by its spelling. For others, 0."""

    @classmethod
    def of(
        cls,
        tokens: list[str],
        scores: Float[np.ndarray, "direction tokens+1"],
        vocabulary: Vocabulary,
        spelling_model: SpellingModel,
    ) -> Self:
        unknown = vocabulary.ids(tokens) == vocabulary.unk
        spelling = np.zeros(len(tokens))
        for i in np.flatnonzero(unknown):
            spelling[i] = spelling_model.log_probability(tokens[i])
        scores = scores.astype(float)
        total = float(scores.sum(axis=1).mean() + spelling.sum())
        forward, backward = scores.round(6).tolist()
        return cls(
            log_probability=round(total, 6),
            per_token=round(total / len(forward), 6),
            tokens=tokens,
            unknown=unknown.tolist(),
            forward=forward,
            backward=backward,
            spelling=spelling.round(6).tolist(),
        )
