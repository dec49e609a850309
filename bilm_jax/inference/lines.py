"""A result for each line of a text. Blank lines keep their place."""

import itertools
from collections.abc import Iterator, Sequence

from bilm_jax.inference.model import Model, Start
from bilm_jax.text.sources import Source, read_all


def score_lines(
    model: Model, sources: Sequence[Source], state: Start
) -> Iterator[dict[str, object]]:
    sentences = (model.tokenize(line) for block in read_all(sources) for line in block)
    to_score, to_print = itertools.tee(sentences)
    for scores, tokens in zip(model.score(to_score, state), to_print, strict=True):
        forward, backward = scores.astype(float).round(6).tolist()
        yield {"tokens": tokens, "forward": forward, "backward": backward}
