"""What a model loses in readers that always start from zeros, as bilm-tf and AllenNLP do."""

from typing import NamedTuple

import numpy as np

from bilm_jax.inference.model import Model

# Not the warm passage, which the warm state has just read.
_SENTENCES = (
    "The company said on Monday that its profits had risen for a third year in a row .",
    "She told reporters after the game that the team would have to play much better next week .",
    "Police have not said why the two men were in the house at the time .",
    "But most of the money , he added , will go to people who have lost their jobs .",
)
_LEAST_COSINE, _MOST_PERPLEXITY_RATIO = 0.8, 1.5


class ZeroStartCost(NamedTuple):
    cosine: float
    """Between a word's top-layer vectors from zeros and from the warm state, on average. It is that
    of the direction in which they differ more."""
    perplexity_ratio: float | None
    """From zeros over from the warm state, if the model has its softmax."""

    @property
    def is_large(self) -> bool:
        return self.cosine < _LEAST_COSINE or (self.perplexity_ratio or 1) > _MOST_PERPLEXITY_RATIO

    def __str__(self) -> str:
        text = f"top-layer vectors have a mean cosine of {self.cosine:.2f} to the warm state's"
        if self.perplexity_ratio is not None:
            text += f", and perplexity is {self.perplexity_ratio:,.2f} times as high"
        return f"{text}, on four English sentences"


def zero_start_cost(model: Model) -> ZeroStartCost:
    pieces = model.stored.tokenizer.kind == "sentencepiece"
    text = [model.tokenize(sentence) if pieces else sentence.split() for sentence in _SENTENCES]
    zero, warm = (
        np.concatenate([x[-1] for x in model.embed(text, state)]).reshape(-1, 2, model.dim // 2)
        for state in ("zero", "warm")
    )
    norms = np.linalg.norm(zero, axis=-1) * np.linalg.norm(warm, axis=-1)
    cosine = float(((zero * warm).sum(axis=-1) / np.maximum(norms, 1e-30)).mean(axis=0).min())
    if not model.stored.read_softmax:
        return ZeroStartCost(cosine, None)
    scores = [np.concatenate([*model.score(text, x)], axis=1).mean() for x in ("zero", "warm")]
    return ZeroStartCost(cosine, float(np.exp(np.float64(scores[1] - scores[0]))))
