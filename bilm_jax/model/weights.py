"""Where a module's weights come from, and the names under which they are stored."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

Shape = tuple[int, ...]
Initializer = Callable[[PRNGKeyArray, Shape], Array]
WeightSource = Callable[[str, Shape, Initializer], Any]


def parameter(source: WeightSource, name: str, shape: Shape, initializer: Initializer) -> nnx.Param:
    return nnx.Param(source(name, shape, initializer), stored_as=name)


def fresh(key: PRNGKeyArray) -> WeightSource:
    return lambda name, shape, init: init(jax.random.fold_in(key, zlib.crc32(name.encode())), shape)


def stored(arrays: Mapping[str, Any]) -> WeightSource:
    return lambda name, shape, init: arrays[name]


def named_arrays(module: nnx.Module) -> dict[str, Any]:
    """The inverse of `stored`. It also names gradients and optimiser state of the same shape."""
    nodes = (node for _, node in nnx.iter_graph(module))
    return {p.stored_as: p.get_value() for p in nodes if isinstance(p, nnx.Param)}


def uniform(limit: float) -> Initializer:
    return lambda key, shape: jax.random.uniform(key, shape, minval=-limit, maxval=limit)


def normal(fan_in: int) -> Initializer:
    return lambda key, shape: jax.random.normal(key, shape) * fan_in**-0.5


def glorot(fan_in: int, fan_out: int) -> Initializer:
    return uniform((6 / (fan_in + fan_out)) ** 0.5)


def constant(value: float) -> Initializer:
    return lambda key, shape: jax.numpy.full(shape, value, "float32")
