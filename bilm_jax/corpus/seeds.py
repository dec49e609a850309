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
