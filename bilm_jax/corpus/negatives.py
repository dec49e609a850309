"""The sampled softmax's negatives: log-uniform draws from a frequency-sorted vocabulary."""

import threading
from functools import lru_cache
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
    drawn, first_try = np.empty(0, np.intp), _scratch(vocabulary, threading.get_ident())
    while True:
        more = random.random_sample(max(9 * count // 4, len(drawn)))
        more *= np.log(vocabulary + 1)
        drawn = np.concatenate([drawn, np.minimum(np.exp(more).astype(np.intp), vocabulary) - 1])
        tries = np.arange(len(drawn), dtype=np.int32)
        first_try[drawn[::-1]] = tries[::-1]  # of several writes to one place, the last stands
        firsts = np.flatnonzero(first_try[drawn] == tries)[:count]
        if len(firsts) == count:
            return Draw(drawn[firsts].astype(np.int32), int(firsts[-1]) + 1)


def log_expected_count(
    ids: Int[np.ndarray, "*shape"], tries: int | np.ndarray, vocabulary: int
) -> Float[np.ndarray, "*shape"]:
    """Returns ln(1 - (1 - p)^tries), the log of each id's chance of being in a draw."""
    return np.log(
        -np.expm1(np.asarray(tries, np.float32) * _log_chance_of_missing(vocabulary)[ids])
    )


@lru_cache(maxsize=8)
def _scratch(size: int, thread: int) -> np.ndarray:
    """Returns a reused array, since a fresh one for each draw would cost many page faults."""
    return np.empty(size, np.int32)


@lru_cache(maxsize=2)
def _log_chance_of_missing(vocabulary: int) -> Float[np.ndarray, " vocab"]:
    probability = np.log1p(1 / np.arange(1, vocabulary + 1)) / np.log(vocabulary + 1)
    return np.log1p(-probability).astype(np.float32)
