"""Howard and Ruder's (2018) way to fine-tune: lower layers learn later and more slowly."""

import math
from typing import Any

import jax
import optax
from jaxtyping import Array

from bilm_jax.storage.stored_model import Arrays

_LAYER_RATIO, _CUT, _RATIO = 2.6, 0.1, 32
_ADAM = optax.scale_by_adam(b2=0.99)
_CLIP = optax.clip_by_global_norm(5.0)


def slanted_triangle(step: int, steps: int) -> float:
    """From 1/32 up to 1 over the first tenth of the steps, and down again over the rest."""
    cut = max(1, math.floor(_CUT * steps))
    share = step / cut if step < cut else 1 - (step - cut) / max(1, steps - cut)
    return (1 + share * (_RATIO - 1)) / _RATIO


def layer_rates(rate: float, groups: int, epoch: int) -> list[float]:
    """From the top down. Each epoch, counted from 0, unfreezes one more group."""
    return [rate / _LAYER_RATIO**depth * (depth <= epoch) for depth in range(groups)]


def top_down(weights: Arrays, layers: int) -> list[Arrays]:
    """A biLM's weights in groups: each LSTM layer from the last, then the encoder."""
    prefixes = [*(f"lstm{i}." for i in reversed(range(layers))), "encoder."]
    return [{n: x for n, x in weights.items() if n.startswith(prefix)} for prefix in prefixes]


def start(groups: list[Arrays]) -> list[Any]:
    return [_ADAM.init(group) for group in groups]


def update(
    gradients: list[Any], groups: list[Any], states: list[Any], rates: Array
) -> tuple[list[Any], list[Any]]:
    """Adam, at each group's own rate. At a rate of 0 a group's state does not move either."""
    gradients = [optax.tree.scale(rates[i] > 0, group) for i, group in enumerate(gradients)]
    gradients, _ = _CLIP.update(gradients, optax.EmptyState())
    results = []
    for i, (gradient, group, state) in enumerate(zip(gradients, groups, states, strict=True)):
        directions, moved = _ADAM.update(gradient, state)
        group = jax.tree.map(lambda x, d, rate=rates[i]: x - rate * d, group, directions)
        results.append((group, optax.tree.where(rates[i] > 0, moved, state)))
    return [group for group, _ in results], [state for _, state in results]
