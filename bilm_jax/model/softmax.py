"""The softmax that both directions share, sampled for training and full for scoring."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bilm_jax.model.compute import Compute, matmul
from bilm_jax.model.weights import WeightSource, constant, normal, parameter, stored

_CHUNK_WORDS = {False: 2048, True: 32768}


class Candidates(NamedTuple):
    """Words to be scored: their rows of a `Softmax`, and what is taken off their logits."""

    rows: Any
    log_expected: Any


class Softmax(nnx.Module):
    """A whole table, one device's share of it, or the rows that a step uses."""

    def __init__(self, source: WeightSource, words: int, dim: int) -> None:
        self.table = parameter(source, "softmax.table", (words, dim), normal(dim))
        self.bias = parameter(source, "softmax.bias", (words,), constant(0))

    @classmethod
    def fresh_rows(cls, key: PRNGKeyArray, ids: Int[Array, " vocab"], dim: int) -> "Softmax":
        """A word's first weights depend on its id alone, not on how the table is divided."""
        table = lax.map(
            lambda i: normal(dim)(jax.random.fold_in(key, i), (dim,)),
            ids,
            batch_size=next(size for size in range(8192, 0, -1) if len(ids) % size == 0),
        )
        arrays = {"softmax.table": table, "softmax.bias": jnp.zeros(len(ids))}
        return cls(stored(arrays), len(ids), dim)

    def sampled_losses(
        self,
        hidden: Float[Array, "*draws words dim"],
        targets: Candidates,
        negatives: Candidates,
        compute: Compute,
    ) -> Float[Array, "*draws words"]:
        """Each target against its draw's negatives. With the whole vocabulary as negatives and
        nothing taken off, this is the full softmax."""
        table, bias = self.table[...], self.bias[...]
        true = self.logits(hidden, targets.rows) - targets.log_expected
        offsets = bias[negatives.rows] - negatives.log_expected
        false = matmul(compute, hidden, table[negatives.rows].mT) + offsets[..., None, :]
        false = jnp.where(targets.rows[..., None] == negatives.rows[..., None, :], -jnp.inf, false)
        shift = lax.stop_gradient(jnp.maximum(true, false.max(axis=-1)))
        total = jnp.exp(true - shift) + jnp.exp(false - shift[..., None]).sum(axis=-1)
        return jnp.log(total) + shift - true

    def logits(
        self, hidden: Float[Array, "*words dim"], rows: Int[Array, "*words"]
    ) -> Float[Array, "*words"]:
        return (hidden * self.table[...][rows]).sum(axis=-1) + self.bias[...][rows]

    def log_normaliser(
        self, hidden: Float[Array, "words dim"], real_rows: Array, compute: Compute
    ) -> Float[Array, " words"]:
        """logsumexp over the first `real_rows` rows, a chunk at a time."""
        table, bias = self.table[...], self.bias[...]
        size = min(len(table), _CHUNK_WORDS[compute.accelerator])

        def add_chunk(i: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            start = jnp.minimum(i * size, len(table) - size)  # the last chunk overlaps
            rows = start + jnp.arange(size)
            counted = (rows >= i * size) & (rows < real_rows)
            offsets = jnp.where(counted, lax.dynamic_slice_in_dim(bias, start, size), -jnp.inf)
            logits = compute.product(hidden, lax.dynamic_slice_in_dim(table, start, size).T)
            logits += offsets
            shift = jnp.maximum(so_far[0], logits.max(axis=1))
            total = jnp.exp(logits - shift[:, None]).sum(axis=1)
            return shift, total + so_far[1] * jnp.exp(so_far[0] - shift)

        start = jnp.full(len(hidden), jnp.finfo(jnp.float32).min), jnp.zeros(len(hidden))
        shift, total = lax.fori_loop(0, -(-len(table) // size), add_chunk, start)
        return shift + jnp.log(total)
