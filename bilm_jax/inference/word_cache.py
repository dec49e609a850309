"""A cache of the encoder's output for each word, since a frozen encoder needs no context."""

import threading
from functools import partial

import jax
import numpy as np
from jaxtyping import Float

from bilm_jax.model.encoder import Encoder
from bilm_jax.ops.compute import Compute
from bilm_jax.text.characters import PADDING, Spellings

_CACHE_BYTES = 256 << 20
_FEW = 16
_MANY = 256


class WordCache:
    def __init__(self, encoder: Encoder, compute: Compute) -> None:
        # The matmuls would round their weights anew at every call.
        self._encoder = jax.tree.map(lambda x: compute.cast(x) if x.ndim > 1 else x, encoder)
        self._compute = compute
        self._capacity = _CACHE_BYTES // (4 * encoder.dim + 300)
        self._vectors: dict[bytes, np.ndarray] = {}
        self._lock = threading.Lock()

    def __call__(self, spellings: Spellings, words: np.ndarray) -> Float[np.ndarray, "words dim"]:
        ids = spellings.character_ids(words, self._encoder.config.max_characters)
        keys = [row.tobytes() for row in ids]
        with self._lock:
            if len(self._vectors) + len(keys) > self._capacity:
                self._vectors.clear()
            new = np.flatnonzero([key not in self._vectors for key in keys])
            new = new[np.argsort((ids[new] == PADDING).sum(axis=1), kind="stable")]  # by length
            while len(new):
                size = _MANY if len(new) > 4 * _FEW else _FEW
                chunk, new = new[:size], new[size:]
                padded = np.pad(
                    ids[chunk], ((0, size - len(chunk)), (0, 0)), constant_values=PADDING
                )
                vectors = np.asarray(_encode(self._encoder, padded, self._compute))
                self._vectors.update(zip((keys[i] for i in chunk), vectors, strict=False))
            return np.stack([self._vectors[key] for key in keys])


@partial(jax.jit, static_argnums=2)
def _encode(encoder: Encoder, ids: jax.Array, compute: Compute) -> jax.Array:
    return encoder(ids, compute=compute)
