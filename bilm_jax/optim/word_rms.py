"""A softmax optimiser with one accumulator for each word, and no momentum."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree


def scale_by_word_rms(initial: float, memory: float) -> optax.GradientTransformation:
    """Each use of a word multiplies its accumulator by `memory`, and adds the mean square of its
    gradient. The direction is the gradient over the accumulator's square root."""

    def init(params: PyTree) -> PyTree:
        return {"accumulators": jax.tree.map(lambda x: jnp.full(len(x), initial), params)}

    def accumulate(total: Array, gradient: Array) -> Array:
        return memory * total + (gradient**2).reshape(len(gradient), -1).mean(axis=1)

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        totals = jax.tree.map(accumulate, state["accumulators"], updates)
        directions = jax.tree.map(lambda g, t: (g.T * jax.lax.rsqrt(t + 1e-30)).T, updates, totals)
        return directions, {"accumulators": totals}

    return optax.GradientTransformation(init, update)
