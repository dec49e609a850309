"""A result for each line of a text. Blank lines keep their place."""

import itertools
from collections.abc import Iterator, Sequence

from bilm_jax.inference.model import Model, Start
from bilm_jax.text.sources import Source, read_all
from bilm_jax.text.tokenizers import Tokens


def score_lines(
    model: Model, sources: Sequence[Source], state: Start
) -> Iterator[dict[str, object]]:
    to_score, to_name = itertools.tee(itertools.chain.from_iterable(read_all(sources)))
    scores = model.score_sentences(map(model.tokenize, to_score), state)
    for score, line in zip(scores, to_name, strict=True):
        name = line.id if isinstance(line, Tokens) else None
        yield ({} if name is None else {"id": name}) | vars(score)
