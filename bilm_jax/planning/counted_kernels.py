"""A step's larger kernels, counted from its shapes, for when no GPU compiler gives them.

The bytes of each follow the program that XLA compiles for an H100.
"""

from collections.abc import Iterator

import jax.numpy as jnp

from bilm_jax.formats.stored_model import count_parameters, dense_shapes, softmax_shapes
from bilm_jax.ops.compute import Compute
from bilm_jax.optim import build_optimizer
from bilm_jax.planning.arithmetic import bytes_with_state, updated_weights
from bilm_jax.planning.kernels import Kernel
from bilm_jax.training.step.shape import BatchShape

_SMALL_LAUNCHES = 200  # sorting ids, drawing masks, and updating the small weights


def counted_kernels(shape: BatchShape, compute: Compute) -> list[Kernel]:
    passes = shape.config.cluster.microbatches
    gradient = [x._replace(launches=passes * x.launches) for x in gradient_kernels(shape, compute)]
    return gradient + update_kernels(shape, compute)


def gradient_kernels(shape: BatchShape, compute: Compute) -> list[Kernel]:
    """Those of one microbatch, forward and backward."""
    size = jnp.dtype(compute.dtype).itemsize
    casts = Kernel("casting the weights", count_parameters(shape.config.model) * (4 + 3 * size))
    small = Kernel("small kernels", 0, launches=_SMALL_LAUNCHES)
    return [casts, *_encoder(shape, size), *_lstm(shape, size), *_softmax(shape, size), small]


def update_kernels(shape: BatchShape, compute: Compute) -> list[Kernel]:
    model = shape.config.model
    optimizer = build_optimizer(shape.config.optimizer)
    own_weights = updated_weights(shape)
    per_weight = bytes_with_state(optimizer.dense, dense_shapes(model)) / count_parameters(model)
    words = shape.capacity.served
    table = bytes_with_state(optimizer.table, softmax_shapes(model, words))
    gradient_size = jnp.dtype(compute.dtype).itemsize
    kernels = [
        Kernel("dense update", own_weights * 2 * (per_weight + gradient_size)),
        Kernel("softmax update", 4 * table + 12 * words * model.lstm.dim),
    ]
    if flops := optimizer.flops(dense_shapes(model), shape.devices):
        kernels += [Kernel("optimiser's matmuls", 0, flops), Kernel("its copies", 16 * own_weights)]
    return kernels


def _matmul(name: str, sides: tuple[int, int, int], size: int, batch: int = 1) -> Kernel:
    m, k, n = sides
    return Kernel(name, batch * size * (m * k + k * n + m * n), 2.0 * batch * m * k * n)


def _encoder(shape: BatchShape, size: int) -> Iterator[Kernel]:
    config = shape.config.model.encoder
    channels = config.channels
    words = sum(bucket.words for bucket in shape.buckets)
    windows = sum(bucket.words * bucket.columns for bucket in shape.buckets)
    convolution = windows, config.widest * config.character_dim, channels
    yield _matmul("convolution", convolution, size)._replace(launches=3)
    yield Kernel("max-pooling", (windows + 3 * words) * channels * size, launches=2)
    highway = _matmul("highway matmul", (words, channels, channels), size)
    yield highway._replace(launches=6 * config.highways)
    yield Kernel("highway gates", words * channels * 12 * size, launches=config.highways)
    projection = words, channels, shape.config.model.lstm.dim
    yield _matmul("encoder projection", projection, size)._replace(launches=3)


def _lstm(shape: BatchShape, size: int) -> Iterator[Kernel]:
    config = shape.config.model.lstm
    rows = shape.microbatch_rows
    time = shape.config.train.unroll
    positions = config.layers * time
    cells = 2 * rows * config.cells
    matrices = {"gates": (2 * config.dim, 4 * config.cells)}
    if config.projects:
        matrices["projection"] = config.cells, config.dim
    for name, (inputs, outputs) in matrices.items():
        in_time = _matmul(f"LSTM {name}", (rows, inputs, outputs), size, batch=2)
        yield in_time._replace(launches=2 * positions)
        gradient = _matmul(f"LSTM {name} gradient", (inputs, time * rows, outputs), size, batch=2)
        yield gradient._replace(launches=config.layers)
    yield Kernel("cell update", cells * (8 + 5 * size), launches=positions)
    yield Kernel("cell gradient", cells * (4 + 11 * size), launches=positions)
    yield Kernel("joining positions", time * cells * 10 * size, launches=config.layers)
    yield Kernel("clipping and dropout", 2 * rows * config.dim * 32, launches=2 * positions)


def _softmax(shape: BatchShape, size: int) -> Iterator[Kernel]:
    dim = shape.config.model.lstm.dim
    negatives = shape.config.softmax.negatives or shape.vocabulary
    draws = 2 * shape.microbatch_rows // shape.draw_rows
    targets = shape.draw_rows * shape.config.train.unroll
    yield _matmul("softmax", (targets, dim, negatives), size, batch=draws)._replace(launches=3)
    yield Kernel("logits", draws * targets * negatives * size, launches=3)
    yield Kernel("gathering and scattering words", draws * (targets + negatives) * dim * 16)
