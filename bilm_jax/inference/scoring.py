"""Full-softmax losses of text: summed for perplexity, or word by word."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bilm_jax.cluster.processes import gather
from bilm_jax.corpus.sentences import Sentences, running_total
from bilm_jax.inference.head import Head
from bilm_jax.inference.lanes import Lanes
from bilm_jax.inference.network import Network, StatePolicy

DEFAULT_STREAMS = 64

TargetIds = Callable[[np.ndarray], np.ndarray]
"""From a text's word types to vocabulary ids."""


class _Targets(NamedTuple):
    hidden: np.ndarray
    types: np.ndarray
    direction: np.ndarray
    sentence: np.ndarray
    place: np.ndarray


def total_losses(
    network: Network,
    head: Head,
    text: Sentences,
    target_ids: TargetIds,
    policy: StatePolicy,
    streams: int = DEFAULT_STREAMS,
    share: tuple[int, int] = (0, 1),
    progress: Callable[[int], object] = lambda targets: None,
) -> Float[np.ndarray, " direction"]:
    """Each direction's loss in nats, with every target counted once.

    `share` is (this process, processes): each reads its own streams, and all get the total.
    """
    lanes, totals = Lanes.in_order(text, streams), np.zeros(2)
    chunks = _chunks(network, lanes.share(*share), policy, head.chunk)
    # The head is a collective, so a process that runs out keeps calling it, with nothing.
    busiest = 2 * int(lanes.share(0, share[1]).lengths.sum())
    nothing = _Targets(np.empty((0, network.config.lstm.dim), np.float32), *np.empty((4, 0), int))
    for _ in range(-(-busiest // head.chunk)):
        chunk = next(chunks, nothing)
        totals += np.bincount(
            chunk.direction, head.losses(chunk.hidden, target_ids(chunk.types)), 2
        )
        progress(len(chunk.types))
    return totals if share[1] == 1 else np.sum(gather(totals.tolist()), axis=0)


def log_probabilities(
    network: Network, head: Head, text: Sentences, target_ids: TargetIds, policy: StatePolicy
) -> list[Float[np.ndarray, "direction words+1"]]:
    """For each sentence of n words: entry i scores word i, and entry n the closing marker."""
    starts, scores = running_total(text.lengths + 1), np.empty((2, text.targets), np.float32)
    for chunk in _chunks(network, Lanes.packed(text), policy, head.chunk):
        words = text.lengths[chunk.sentence]
        mirrored = (chunk.direction == 1) & (chunk.place < words)
        entry = starts[chunk.sentence] + np.where(mirrored, words - 1 - chunk.place, chunk.place)
        scores[chunk.direction, entry] = -head.losses(chunk.hidden, target_ids(chunk.types))
    return np.split(scores, starts[1:-1], axis=1)


def perplexities(totals: np.ndarray, targets: int) -> tuple[float, float, float]:
    """Of both directions (the exponential of their mean loss), forward, and backward."""
    with np.errstate(over="ignore"):
        both, forward, backward = np.exp(np.array([totals.mean(), *totals]) / targets).tolist()
    return both, forward, backward


def _chunks(network: Network, lanes: Lanes, policy: StatePolicy, size: int) -> Iterator[_Targets]:
    """Full chunks, but for the last: each costs a pass over the whole table."""
    waiting: list[_Targets] = []
    for window in network.read(lanes, policy):
        for d in (0, 1):
            direction = np.full(len(window.place), d)
            hidden, types = window.layers[-1][d], window.targets[d]
            waiting.append(_Targets(hidden, types, direction, window.sentence, window.place))
        if (count := sum(len(part.types) for part in waiting)) >= size:
            joined = [np.concatenate(field) for field in zip(*waiting, strict=True)]
            for first in range(0, count - size + 1, size):
                yield _Targets(*(field[first : first + size] for field in joined))
            waiting = [_Targets(*(field[count - count % size :] for field in joined))]
    if sum(len(part.types) for part in waiting):
        yield _Targets(*(np.concatenate(field) for field in zip(*waiting, strict=True)))
