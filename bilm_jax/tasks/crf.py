"""A linear-chain conditional random field, which scores a sentence's tags together.

`transitions[a, b]` scores tag b after tag a. The last index stands for the sentence's edge.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bilm_jax.tasks.scores import continues

TRANSITIONS = "task.transitions"
_NEVER = -1e4  # no gradient reaches a transition this unlikely, so it stays forbidden


def initial_transitions(labels: Sequence[str], examples: Iterable[Sequence[str]]) -> np.ndarray:
    """Forbids what breaks a span, unless an example does it: in IOB1, spans start with I."""
    seen = {pair for tags in examples for pair in pairwise(["O", *tags, "O"])}
    marks_ends = any(label[0].upper() in "EL" for label in labels)

    def allowed(a: str, b: str) -> bool:
        must_continue = b[0].upper() in "IMEL" or (marks_ends and a[0].upper() in "BIM")
        return continues(a, b) or not must_continue or (a, b) in seen

    tags = [*labels, "O"]
    return np.array([[0 if allowed(a, b) else _NEVER for b in tags] for a in tags], np.float32)


def negative_log_likelihood(
    logits: Float[Array, "batch words labels"],
    tags: Int[Array, "batch words"],
    transitions: Float[Array, "labels+1 labels+1"],
) -> Float[Array, " batch"]:
    """Positions with a negative tag, such as padding and later pieces of a word, are skipped."""
    batch, _, edge = logits.shape
    logits = jnp.pad(logits, [(0, 0), (0, 0), (0, 1)], constant_values=_NEVER)

    def step(carry: tuple[Array, ...], position: tuple[Array, Array]) -> tuple[tuple, None]:
        (totals, own, previous), (scores, tag) = carry, position
        largest = jax.lax.stop_gradient(totals.max(axis=1, keepdims=True))
        reached = jnp.log(jnp.exp(totals - largest) @ jnp.exp(transitions) + 1e-30) + largest
        gained = transitions[previous, tag] + scores[jnp.arange(batch), tag]
        totals = jnp.where(tag[:, None] >= 0, reached + scores, totals)
        return (totals, own + gained * (tag >= 0), jnp.where(tag >= 0, tag, previous)), None

    at_edge = jnp.full((batch, edge + 1), _NEVER).at[:, edge].set(0)
    start = at_edge, jnp.zeros(batch), jnp.full(batch, edge)
    (totals, own, last), _ = jax.lax.scan(step, start, (logits.swapaxes(0, 1), tags.T))
    return jax.nn.logsumexp(totals + transitions[:, edge], axis=1) - own - transitions[last, edge]


def best_tags(scores: Float[np.ndarray, "words labels"], transitions: np.ndarray) -> list[int]:
    """Viterbi's algorithm."""
    if not len(scores):
        return []
    totals, origins = transitions[-1, :-1] + scores[0], []
    for own in scores[1:]:
        paths = totals[:, None] + transitions[:-1, :-1]
        origins.append(paths.argmax(axis=0))
        totals = paths.max(axis=0) + own
    tags = [int((totals + transitions[:-1, -1]).argmax())]
    for origin in reversed(origins):
        tags.append(int(origin[tags[-1]]))
    return tags[::-1]
