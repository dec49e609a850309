"""The user's own Optax optimiser, in place of the config's for the dense weights."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from bilm_jax.io.manifests import digest
from bilm_jax.optim.optimizer import Optimizer, Shapes

STATE_NAME = "optimizer"
"""In a checkpoint, the names of its state's arrays begin with this."""


def with_custom(optimizer: Optimizer, custom: optax.GradientTransformation) -> Optimizer:
    def init(params: PyTree) -> PyTree:
        return {STATE_NAME: jax.tree.map(_as_numbers, custom.init(params))}

    def update(updates: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        state = jax.tree.map(_as_given, state[STATE_NAME], jax.eval_shape(custom.init, params))
        changes, state = custom.update(updates, state, params)
        return optax.tree.scale(-1.0, changes), {STATE_NAME: jax.tree.map(_as_numbers, state)}

    dense = optax.GradientTransformation(init, update)
    return Optimizer(dense, optimizer.table, has_own_rate=True)


def state_digest(custom: optax.GradientTransformation, shapes: Shapes) -> str:
    """Two optimisers have the same digest if one can go on from the other's checkpoint."""
    weights = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    state = jax.tree.leaves_with_path(jax.eval_shape(custom.init, weights))
    return digest([[jax.tree_util.keystr(path), x.shape, str(x.dtype)] for path, x in state])[:16]


def _as_numbers(x: PyTree) -> Array:
    """Checkpoints have checksums of numbers, but a state may also hold random keys and booleans."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)
    return x.astype(jnp.uint8) if x.dtype == bool else x


def _as_given(x: Array, given: jax.ShapeDtypeStruct) -> Array:
    if jnp.issubdtype(given.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(x)
    return x.astype(bool) if given.dtype == bool else x
