"""The sampled softmax's negatives: log-uniform draws from a frequency-sorted vocabulary."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bilm_jax.corpus.seeds import Purpose, generator


class Draw(NamedTuple):
    ids: Int[np.ndarray, " negatives"]
    tries: int
    """How many draws it took to find that many distinct ids."""


def draw_negatives(
    vocabulary: int, count: int, seed: int, step: int, block: int, direction: int
) -> Draw:
    """Draws id k with probability ln((k + 2) / (k + 1)) / ln(V + 1) until `count` differ."""
    random = generator(seed, Purpose.NEGATIVES, step, block, direction)
    drawn = np.empty(0, np.int64)
    while True:
        uniform = random.random_sample(max(3 * count, len(drawn)))
        more = np.exp(uniform * np.log(vocabulary + 1)).astype(np.int64) - 1
        drawn = np.concatenate([drawn, np.minimum(more, vocabulary - 1)])
        # One plain sort of (id, try) pairs finds each id's first try, faster than np.unique.
        pairs = np.sort(drawn << 32 | np.arange(len(drawn)))
        firsts = pairs[np.diff(pairs >> 32, prepend=-1) != 0] & 0xFFFFFFFF
        if len(firsts) >= count:
            last = np.partition(firsts, count - 1)[count - 1]
            return Draw(drawn[firsts[firsts <= last]].astype(np.int32), int(last) + 1)


def log_expected_count(
    ids: Int[np.ndarray, "*shape"], tries: int | np.ndarray, vocabulary: int
) -> Float[np.ndarray, "*shape"]:
    """ln(1 - (1 - p)^tries): what is taken off an id's logit for its chance of being drawn."""
    probability = np.log1p(1 / (ids + 1.0)) / np.log(vocabulary + 1)
    return np.log(-np.expm1(tries * np.log1p(-probability))).astype(np.float32)
