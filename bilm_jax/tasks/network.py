"""The task model: a BiLSTM over word embeddings, and a biLM's scalar mix or a character CNN."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import constant
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bilm_jax.config.schema import Depth, EncoderConfig, LSTMConfig, Natural, Width
from bilm_jax.model.bilm import LSTMLayer, zero_state
from bilm_jax.model.encoder import Affine, Encoder
from bilm_jax.model.padded import mirrored
from bilm_jax.model.scalar_mix import ScalarMix
from bilm_jax.model.weights import WeightSource, normal, parameter
from bilm_jax.ops.compute import Compute
from bilm_jax.tasks.crf import TRANSITIONS
from bilm_jax.text.characters import PADDING

Kind = Literal["classify", "tag"]
NO_WORD, UNKNOWN = 0, 1
SPELLING = EncoderConfig(max_characters=24, filters=((2, 32), (3, 48), (4, 48)), highways=0)

_DROPOUT, _WORD_DROPOUT = 0.25, 0.1


@dataclass(frozen=True)
class TaskSpec:
    kind: Kind
    labels: tuple[str, ...]
    words: tuple[str, ...]
    """Those with an embedding of their own, lower-cased. Their ids start after `UNKNOWN`."""
    mixes: Depth
    """0 without a biLM, 1 at the BiLSTM's input, 2 at its output too."""
    layers: Natural
    dim: Natural
    word_dim: Width = 100
    cells: Width = 128
    spelling: bool = False
    """Whether the network has a character CNN of its own, in place of a biLM."""
    crf: bool = False
    rank: Depth = 0
    """Of the adapters on the biLM, or 0."""

    @cached_property
    def word_ids(self) -> dict[str, int]:
        return {word: i for i, word in enumerate(self.words, UNKNOWN + 1)}


class TaskNetwork(nnx.Module):
    def __init__(self, source: WeightSource, spec: TaskSpec) -> None:
        self.spec, cells = spec, spec.cells
        self.config = LSTMConfig(layers=1, cells=cells, dim=cells, cell_clip=None)
        # The table is rounded up, so that tasks of similar size share their compiled programs.
        shape = (-(-(len(spec.words) + UNKNOWN + 1) // 1024) * 1024, spec.word_dim)
        self.words = parameter(source, "task.words", shape, normal(spec.word_dim))
        self.mixes = nnx.List(_mix(source, f"task.mix{i}", spec.layers) for i in range(spec.mixes))
        self.spelling = nnx.data(
            Encoder(source, SPELLING, SPELLING.channels) if spec.spelling else None
        )
        inputs = spec.word_dim + spec.dim * (spec.mixes > 0) + SPELLING.channels * spec.spelling
        self.input = Affine(source, "task.input", inputs, 2 * cells)
        self.lstm = LSTMLayer(source, "task.lstm", self.config)
        features = (2 * cells + spec.dim * (spec.mixes > 1)) * (1 + (spec.kind == "classify"))
        self.output = Affine(source, "task.output", features, len(spec.labels))
        if spec.crf:
            self.transitions = parameter(
                source, TRANSITIONS, (len(spec.labels) + 1,) * 2, constant(0)
            )

    def __call__(
        self,
        ids: Int[Array, "batch words"],
        context: Float[Array, "batch layers words dim"] | Int[Array, "batch words chars"] | None,
        compute: Compute,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch outputs labels"]:
        """One output for a sentence, or one for each word. `context` is the biLM's layers, or what
        `batch_to_ids` gives for `spelling`. A `key` turns dropout on."""
        sites, mask = itertools.count(), (ids != NO_WORD).T

        def kept(rate: float, shape: tuple[int, ...]) -> Array:
            assert key is not None
            return jax.random.bernoulli(jax.random.fold_in(key, next(sites)), 1 - rate, shape)

        def joined(*parts: Array) -> Array:
            x = jnp.concatenate(parts, axis=-1)
            return x if key is None else x * kept(_DROPOUT, x.shape) / (1 - _DROPOUT)

        def affine(layer: Affine, x: Array) -> Array:
            return layer(x.reshape(-1, x.shape[-1]), compute).reshape(*x.shape[:-1], -1)

        if key is not None:  # or the embedding of unknown words would never be trained
            ids = jnp.where(kept(_WORD_DROPOUT, ids.shape), ids, UNKNOWN)
        mixed = [mix(jnp.asarray(context, jnp.float32)).swapaxes(0, 1) for mix in self.mixes]
        inputs = [jnp.asarray(self.words[...])[ids.T], *mixed[:1]]
        if self.spelling is not None:
            flat = jnp.asarray(context).swapaxes(0, 1).reshape(ids.size, -1)
            spelled = self.spelling(jnp.where(flat > 0, flat - 1, PADDING), compute=compute)
            inputs.append(spelled.reshape(*mask.shape, -1))
        x = affine(self.input, joined(*inputs))
        forward, backward = jnp.split(x, 2, axis=-1)
        x, (start,) = (
            jnp.stack([forward, mirrored(backward, mask)]),
            zero_state(self.config, len(ids)),
        )
        y, _ = self.lstm(x, start, compute)
        x = jnp.concatenate([y[0], mirrored(y[1], mask), *mixed[1:]], axis=-1)
        if self.spec.kind == "classify":
            largest = jnp.where(mask[..., None], x, -1e4).max(axis=0) * mask[0, :, None]
            mean = (x * mask[..., None]).sum(axis=0) / jnp.maximum(mask.sum(axis=0), 1)[:, None]
            x = jnp.concatenate([largest, mean], axis=-1)[None]
        return affine(self.output, joined(x)).swapaxes(0, 1)


def _mix(source: WeightSource, name: str, layers: int) -> ScalarMix:
    mix = ScalarMix(layers, layer_norm=True)
    mix.scalars = parameter(source, f"{name}.scalars", (layers,), constant(0))
    mix.gamma = parameter(source, f"{name}.gamma", (), constant(1))
    return mix
