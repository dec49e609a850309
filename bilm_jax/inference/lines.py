"""A result for each line of a text. Blank lines keep their place."""

import itertools
from collections.abc import Iterator, Sequence

from bilm_jax.inference.model import Model, Start
from bilm_jax.text.sources import Source, read_all, unmarked
from bilm_jax.text.tokenizers import id_of


def score_lines(
    model: Model, sources: Sequence[Source], state: Start
) -> Iterator[dict[str, object]]:
    lines = itertools.chain.from_iterable(read_all(unmarked(sources)))
    to_score, to_name = itertools.tee(lines)
    scores = model.score_sentences(map(model.tokenize, to_score), state)
    for score, line in zip(scores, to_name, strict=True):
        name = id_of(line)
        yield ({} if name is None else {"id": name}) | vars(score)
