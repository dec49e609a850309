"""A step's memory and traffic, counted from its shapes, for when it cannot be compiled."""

import math
from collections import Counter
from dataclasses import astuple, dataclass

import jax
import optax

from bilm_jax.formats.stored_model import count_parameters, dense_shapes, softmax_shapes
from bilm_jax.ops.compute import Compute
from bilm_jax.optim import build_optimizer
from bilm_jax.parallel.dense import layer_of, sharded_axis, wire_dtype
from bilm_jax.planning.hlo import Collective, bytes_sent
from bilm_jax.training.step.shape import BatchShape


@dataclass(frozen=True)
class Memory:
    """Bytes on one chip."""

    weights: int
    table: int
    activations: int

    @property
    def total(self) -> int:
        return sum(astuple(self))

    @property
    def advice(self) -> str:
        return max(
            (self.activations, "Raise cluster.microbatches, which leaves the result as it is."),
            (self.table, "Use more chips, or prepare the corpus with a lower --max-vocab."),
            (self.weights, "Lower model.lstm.cells or model.lstm.dim: a step gathers them whole."),
        )[1]


def updated_weights(shape: BatchShape) -> float:
    """The number of dense weights that each chip keeps and updates."""
    model, chips = shape.config.model, shape.devices
    return sum(
        math.prod(x) / (1 if sharded_axis(x, count_parameters(model), chips) is None else chips)
        for x in dense_shapes(model).values()
    )


def count_memory(shape: BatchShape, compute: Compute) -> Memory:
    config, half = shape.config, _size(compute.dtype)
    lstm, encoder, dense = config.model.lstm, config.model.encoder, count_parameters(config.model)
    positions = 2 * shape.microbatch_rows * config.train.unroll
    optimizer, shard = build_optimizer(config.optimizer), -(-shape.vocabulary // shape.devices)
    negatives = config.softmax.negatives or shape.vocabulary
    recurrent = positions * lstm.layers * lstm.cells * (5 * half + 4)
    fetched = 2 * shape.rows * (config.train.unroll + negatives // shape.draw_rows)
    softmax = 2 * half * positions * negatives + 8 * fetched * lstm.dim
    words = sum(bucket.words for bucket in shape.buckets)
    own_fraction = updated_weights(shape) / dense
    own = own_fraction * bytes_with_state(optimizer.dense, dense_shapes(config.model))
    return Memory(
        weights=round(own) + dense * (4 + half),
        table=bytes_with_state(optimizer.table, softmax_shapes(config.model, shard)),
        activations=recurrent + softmax + 16 * words * encoder.channels * (1 + encoder.highways),
    )


def count_collectives(shape: BatchShape, compute: Compute) -> list[Collective]:
    """Those of a step's usual round, merged as XLA merges them, with no compute beside them."""
    model, chips = shape.config.model, shape.devices
    words, row = chips * shape.capacity.message, model.lstm.dim * _size(compute.dtype) + 4
    operands = Counter(
        {("all-to-all", "out"): words * (row + 4), ("all-to-all", "back"): words * row}
    )
    for name, sizes in dense_shapes(model).items():
        size = math.prod(sizes) * _size(wire_dtype(name, compute.dtype))
        if sharded_axis(sizes, count_parameters(model), chips) is None:
            operands["all-reduce", ""] += size
        else:
            operands["all-gather", layer_of(name)] += size // chips
            operands["reduce-scatter", layer_of(name)] += size
    optimizer = build_optimizer(shape.config.optimizer)
    for index, size in enumerate(optimizer.traffic(dense_shapes(model), chips)):
        operands["all-to-all", f"optimizer {index}"] = size
    return [
        Collective(kind, 0, False, True, bytes_sent(kind, size, chips))
        for (kind, _), size in operands.items()
        if chips > 1
    ]


def _size(dtype: str) -> int:
    return jax.numpy.dtype(dtype).itemsize


def bytes_with_state(
    optimizer: optax.GradientTransformation, shapes: dict[str, tuple[int, ...]]
) -> int:
    """Returns the bytes of some weights and of their optimiser state."""
    weights = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    arrays = jax.tree.leaves((weights, jax.eval_shape(optimizer.init, weights)))
    return sum(x.size * x.dtype.itemsize for x in arrays)
