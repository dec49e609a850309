"""The sampled softmax's negatives: log-uniform draws from a frequency-sorted vocabulary."""

import math
import threading
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from bilm_jax.corpus.seeds import Purpose, generator


class Draw(NamedTuple):
    ids: Int[np.ndarray, " negatives"]
    tries: float
    """How many draws it took to find that many distinct ids."""


def draw_negatives(
    vocabulary: int, count: int, seed: int, step: int, block: int, direction: int
) -> Draw:
    """Draws id k with probability ln((k + 2) / (k + 1)) / ln(V + 1) until `count` differ."""
    random = generator(seed, Purpose.NEGATIVES, step, block, direction)
    first_try = _scratch(vocabulary + 1, threading.get_ident())
    uniform = random.random_sample(33 * count // 16)  # nearly always enough for a large vocabulary
    while True:
        ranks = np.exp(uniform * np.log(vocabulary + 1)).astype(np.intp)
        np.minimum(ranks, vocabulary, out=ranks)
        tries = np.arange(len(ranks), dtype=np.int32)
        first_try[ranks[::-1].copy()] = tries[::-1].copy()  # the last write to a place stands
        firsts = np.flatnonzero(first_try.take(ranks) == tries)[:count]
        if len(firsts) == count:
            return Draw(ranks.take(firsts).astype(np.int32) - 1, int(firsts[-1]) + 1)
        uniform = np.concatenate([uniform, random.random_sample(len(uniform))])


def log_expected_count(ids: Any, tries: Any, vocabulary: int) -> Any:
    """Returns ln(1 - (1 - p)^tries), the log of each id's chance of being in a draw. It takes
    NumPy's arrays or JAX's."""
    xp = ids.__array_namespace__()
    probability = xp.log1p(1 / (ids + 1).astype(xp.float32)) / math.log(vocabulary + 1)
    return xp.log(-xp.expm1(tries * xp.log1p(-probability)))


@lru_cache(maxsize=8)
def _scratch(size: int, thread: int) -> np.ndarray:
    """Returns a reused array, since a fresh one for each draw would cost many page faults."""
    return np.empty(size, np.int32)
