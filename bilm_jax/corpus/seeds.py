"""Host-side randomness, as a function of the seed and of what it is for."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    SHUFFLE = 1
    NEGATIVES = 2
    HELDOUT = 3
    SAMPLE = 4


def generator(seed: int, purpose: Purpose, *indices: int) -> np.random.RandomState:
    # NumPy keeps RandomState's algorithms fixed across releases, but not Generator's.
    return np.random.RandomState(np.random.PCG64([seed, purpose, *indices]))


def permutation(size: int, seed: int, purpose: Purpose, *indices: int) -> np.ndarray:
    """Shuffles by sorting random keys, since NumPy's shuffle would hold the GIL for seconds."""
    keys = np.random.PCG64([seed, purpose, *indices]).random_raw(size)
    low = np.uint64((1 << size.bit_length()) - 1)
    keys &= ~low
    keys |= np.arange(size, dtype=np.uint32)
    keys.sort()
    keys &= low
    return keys.astype(np.int32)
