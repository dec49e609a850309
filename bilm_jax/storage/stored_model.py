"""A trained model as any of the formats holds it: named NumPy arrays and what goes with them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bilm_jax.config.schema import ModelConfig
from bilm_jax.errors import BilmError
from bilm_jax.text.characters import CHARACTERS
from bilm_jax.text.tokenizers import Tokenizer
from bilm_jax.text.vocabulary import Vocabulary

Arrays = dict[str, np.ndarray]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class StoredModel:
    """The softmax is most of a model and embedding needs none of it, so it is read on demand."""

    name: str
    config: ModelConfig
    weights: Arrays
    tokenizer: Tokenizer = field(default_factory=Tokenizer)
    history: dict[str, Any] = field(default_factory=dict)
    """What is known of its training: `config`, `corpus`, `step`, `heldout_perplexity`."""
    read_softmax: Callable[[], tuple[Vocabulary, Arrays]] | None = None
    read_accumulators: Callable[[], Arrays] | None = None


def dense_shapes(config: ModelConfig) -> dict[str, Shape]:
    """The stored names and shapes. They are a format, so they do not follow the model's code."""
    encoder, lstm, channels = config.encoder, config.lstm, config.encoder.channels
    kernels: dict[str, Shape] = {
        f"filter{i}": (width, encoder.character_dim, count)
        for i, (width, count) in enumerate(encoder.filters)
    }
    for i in range(encoder.highways):
        kernels[f"highway{i}.gate"] = kernels[f"highway{i}.transform"] = (channels, channels)
    if channels != lstm.dim:
        kernels["projection"] = (channels, lstm.dim)
    shapes: dict[str, Shape] = {"encoder.characters": (CHARACTERS, encoder.character_dim)}
    for name, shape in kernels.items():
        shapes |= {f"encoder.{name}.kernel": shape, f"encoder.{name}.bias": shape[-1:]}
    for i in range(lstm.layers):
        for name in ("input_kernel", "recurrent_kernel"):
            shapes[f"lstm{i}.{name}"] = (2, lstm.dim, 4 * lstm.cells)
        shapes[f"lstm{i}.bias"] = (2, 4 * lstm.cells)
        if lstm.projects:
            shapes[f"lstm{i}.projection"] = (2, lstm.cells, lstm.dim)
    return shapes


def softmax_shapes(config: ModelConfig, words: int) -> dict[str, Shape]:
    return {"softmax.table": (words, config.lstm.dim), "softmax.bias": (words,)}


def check_shapes(arrays: Mapping[str, Any], shapes: Mapping[str, Shape], mismatch: str) -> None:
    """`mismatch` says which two things disagree."""
    for name in sorted(shapes.keys() | arrays.keys()):
        found = tuple(arrays[name].shape) if name in arrays else "absent"
        if found != (expected := shapes.get(name, "absent")):
            raise BilmError(f"{mismatch}: {name} should be {expected}, but is {found}.")
