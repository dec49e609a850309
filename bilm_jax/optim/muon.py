"""The fast recipe: Muon for the dense matrices, and all else as in `adam`."""

import math
from collections import defaultdict

import optax
from jaxtyping import Array, PyTree

from bilm_jax.config.schema import OptimizerConfig
from bilm_jax.ops.compute import Compute
from bilm_jax.ops.orthogonalize import exchanged_bytes, orthogonalize, plain_flops
from bilm_jax.optim import adam
from bilm_jax.optim.optimizer import Optimizer, Shapes, is_matrix

Named = dict[str, Array]
Shape = tuple[int, ...]

_ADAM_RMS = 0.2  # the usual size of Adam's updates, which lets one learning rate serve both


def build(config: OptimizerConfig) -> Optimizer:
    others = adam.build(config)
    nesterov = optax.trace(config.momentum, nesterov=True)

    def init(params: PyTree) -> PyTree:
        matrices, rest = _split(params)
        return {"momenta": nesterov.init(matrices).trace} | dict(others.dense.init(rest))

    def update(
        updates: PyTree,
        state: PyTree,
        params: PyTree,
        *,
        weight_decay: Array,
        compute: Compute,
        **keywords: object,
    ) -> tuple[PyTree, PyTree]:
        matrices, rest = _split(updates)
        matrices, after = nesterov.update(matrices, optax.TraceState(state["momenta"]))
        matrices = _orthogonalized(compute, matrices)
        matrices = optax.tree.add_scale(matrices, weight_decay, _split(params)[0])
        rest, state = others.dense.update(rest, state, **keywords)
        return matrices | rest, {"momenta": after.trace} | state

    dense = optax.GradientTransformationExtraArgs(init, update)
    return Optimizer(dense, others.table, _flops, _traffic)


def _split(weights: Named) -> tuple[Named, Named]:
    matrices = {name: x for name, x in weights.items() if is_matrix(name)}
    return matrices, {name: x for name, x in weights.items() if name not in matrices}


def _stacks(shapes: Shapes) -> dict[Shape, list[str]]:
    """Groups the weights by their shape as a stack of matrices. An LSTM weight is a matrix for each
    direction, and a filter is one over its whole window."""
    stacks = defaultdict(list)
    for name, shape in shapes.items():
        if is_matrix(name):
            one = 1, math.prod(shape[:-1]), shape[-1]
            stacks[shape if name.startswith("lstm") else one].append(name)
    return stacks


def _orthogonalized(compute: Compute, weights: Named) -> Named:
    results = {}
    for shape, names in _stacks({name: x.shape for name, x in weights.items()}).items():
        stacks = orthogonalize(compute, [weights[name].reshape(shape) for name in names])
        for name, x in zip(names, stacks, strict=True):
            results[name] = _ADAM_RMS * max(shape[1:]) ** 0.5 * x.reshape(weights[name].shape)
    return results


def _flops(shapes: Shapes, devices: int) -> int:
    return sum(
        math.ceil(count * len(names) / devices) * plain_flops(*sorted(sides))
        for (count, *sides), names in _stacks(shapes).items()
    )


def _traffic(shapes: Shapes, devices: int) -> list[int]:
    return [
        operand
        for (count, *sides), names in _stacks(shapes).items()
        for operand in exchanged_bytes(count * len(names), math.prod(sides), devices)
    ]
