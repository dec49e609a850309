"""The same rows and negatives that `bilm train` reads, in the plain form that the peers take."""

import itertools
from collections.abc import Iterator

import numpy as np

from bilm_jax.config.schema import Config
from bilm_jax.corpus.negatives import draw_negatives, log_expected_count
from bilm_jax.corpus.rows import Rows
from bilm_jax.corpus.store import Corpus


def plain_batches(corpus: Corpus, config: Config) -> Iterator[tuple[np.ndarray, ...]]:
    """Character ids, targets, negatives, and the log expected counts of the last two.
    The first axis of each is the direction."""
    rows, words = Rows(corpus.train, config.train, 0), len(corpus.vocabulary)
    for step in itertools.count():
        inputs, types = rows.read(step, range(config.train.global_batch))
        ids = corpus.train.spellings.character_ids(inputs.ravel(), 50).reshape(*inputs.shape, 50)
        draws = [
            draw_negatives(words, config.softmax.negatives or words, 0, step, 0, d) for d in (0, 1)
        ]
        targets, negatives = corpus.target_ids(types), np.stack([draw.ids for draw in draws])
        expected = [
            np.stack([log_expected_count(x[d], draws[d].tries, words) for d in (0, 1)])
            for x in (targets, negatives)
        ]
        yield ids.astype(np.int32), targets, negatives, *expected
