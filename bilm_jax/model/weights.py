"""Where a module's weights come from, and the names under which they are stored."""

import zlib
from collections.abc import Callable, Iterator, Mapping

import jax
from flax import nnx
from jax.nn import initializers
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

Shape = tuple[int, ...]
Initializer = Callable[[PRNGKeyArray, Shape], Array]
WeightSource = Callable[[str, Shape, Initializer], ArrayLike]


def parameter(source: WeightSource, name: str, shape: Shape, initializer: Initializer) -> nnx.Param:
    return nnx.Param(source(name, shape, initializer), stored_as=name)


def fresh(key: PRNGKeyArray) -> WeightSource:
    """Each weight's first value depends only on the key and on the weight's name."""
    return lambda name, shape, init: init(jax.random.fold_in(key, zlib.crc32(name.encode())), shape)


def stored(arrays: Mapping[str, ArrayLike]) -> WeightSource:
    return lambda name, shape, init: arrays[name]


def named_arrays(tree: PyTree) -> dict[str, PyTree]:
    """Names each leaf by its path, in leaf order. Within a module, the path is the stored name, so
    `{"means": model}` gives `means.lstm0.bias`, and a bare model gives the inverse of `stored`."""
    return dict(zip(_names(tree), jax.tree.leaves(tree), strict=True))


def _names(tree: PyTree) -> Iterator[str]:
    for path, node in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, nnx.Module)):
        prefix = [jax.tree_util.keystr(path, simple=True, separator=".")] if path else []
        if not isinstance(node, nnx.Module):
            yield "".join(prefix)
            continue
        for variable in jax.tree.leaves(node, lambda x: isinstance(x, nnx.Variable)):
            for inner in _names(variable.get_value()):  # an optimiser may put a tree in its place
                yield ".".join(filter(None, [*prefix, variable.stored_as, inner]))


def normal(fan_in: int) -> Initializer:
    return initializers.normal(fan_in**-0.5)


def uniform(limit: float) -> Initializer:
    """JAX's uniform initialisers start at 0 or round otherwise, which would change seeded runs."""
    return lambda key, shape: jax.random.uniform(key, shape, minval=-limit, maxval=limit)


def glorot(fan_in: int, fan_out: int) -> Initializer:
    return uniform((6 / (fan_in + fan_out)) ** 0.5)
