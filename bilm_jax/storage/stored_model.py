"""A trained model as any of the formats holds it: named NumPy arrays and what goes with them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bilm_jax.config.schema import ModelConfig
from bilm_jax.errors import BilmError
from bilm_jax.model.bilm import BiLM
from bilm_jax.model.weights import Shape, abstract, named_arrays
from bilm_jax.text.tokenizers import Tokenizer
from bilm_jax.text.vocabulary import Vocabulary

Arrays = dict[str, np.ndarray]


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
    return {name: x.shape for name, x in named_arrays(BiLM(abstract, config)).items()}


def softmax_shapes(config: ModelConfig, words: int) -> dict[str, Shape]:
    return {"softmax.table": (words, config.lstm.dim), "softmax.bias": (words,)}


def check_shapes(arrays: Mapping[str, Any], shapes: Mapping[str, Shape], mismatch: str) -> None:
    """`mismatch` says which two things disagree."""
    for name in sorted(shapes.keys() | arrays.keys()):
        found = tuple(arrays[name].shape) if name in arrays else "absent"
        if found != (expected := shapes.get(name, "absent")):
            raise BilmError(f"{mismatch}: {name} should be {expected}, but is {found}.")
