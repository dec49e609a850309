"""From a word's characters to one vector: convolutions, highways and a projection."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.nn.initializers import constant
from jaxtyping import Array, Float, Integer

from bilm_jax.config.schema import EncoderConfig
from bilm_jax.model.weights import WeightSource, normal, parameter, uniform
from bilm_jax.ops.compute import Compute, linear
from bilm_jax.ops.highway import highway
from bilm_jax.ops.lookup import look_up
from bilm_jax.ops.pooling import max_over_windows
from bilm_jax.text.characters import CHARACTERS, PADDING

CharacterIds = Integer[Array, "_words _chars"]


class Affine(nnx.Module):
    def __init__(
        self, source: WeightSource, name: str, inputs: int, outputs: int, bias: float = 0.0
    ) -> None:
        self.kernel = parameter(source, f"{name}.kernel", (inputs, outputs), normal(inputs))
        self.bias = parameter(source, f"{name}.bias", (outputs,), constant(bias))

    def __call__(self, x: Float[Array, "words i"], compute: Compute) -> Float[Array, "words o"]:
        return linear(compute, x, self.kernel[...]) + self.bias[...]


class Highway(nnx.Module):
    def __init__(self, source: WeightSource, name: str, size: int) -> None:
        self.gate = Affine(source, f"{name}.gate", size, size, bias=-2.0)
        self.transform = Affine(source, f"{name}.transform", size, size)

    def __call__(self, x: Float[Array, "words c"], compute: Compute) -> Float[Array, "words c"]:
        if compute.accelerator:
            kernels = self.gate.kernel[...], self.transform.kernel[...]
            return highway(compute, x, kernels, (self.gate.bias[...], self.transform.bias[...]))
        gate = jax.nn.sigmoid(self.gate(x, compute))
        return gate * jax.nn.relu(self.transform(x, compute)) + (1 - gate) * x


class CharacterCNN(nnx.Module):
    """Character embeddings, convolutions of several widths, and max-pooling over the word."""

    def __init__(self, source: WeightSource, config: EncoderConfig) -> None:
        self.config, dim = config, config.character_dim
        self.characters = parameter(source, "encoder.characters", (CHARACTERS, dim), uniform(1.0))
        self.filters = nnx.List[nnx.Dict]()
        for i, (width, channels) in enumerate(config.filters):
            name = f"encoder.filter{i}"
            initializer = uniform(0.05) if config.activation == "relu" else normal(width * dim)
            kernel = parameter(source, f"{name}.kernel", (width, dim, channels), initializer)
            bias = parameter(source, f"{name}.bias", (channels,), constant(0))
            self.filters.append(nnx.Dict(kernel=kernel, bias=bias))

    def __call__(self, *buckets: CharacterIds, compute: Compute) -> Float[Array, "words channels"]:
        kernel = self._joint_kernel()
        x = jnp.concatenate([self._pool(ids, kernel, compute) for ids in buckets])
        x += jnp.concatenate([f["bias"][...] for f in self.filters])
        return jax.nn.relu(x) if self.config.activation == "relu" else jnp.tanh(x)

    def _joint_kernel(self) -> Float[Array, "window channels"]:
        """All filters as one matrix, the narrower ones extended with zeros."""
        kernels = [f["kernel"][...] for f in self.filters]
        padded = [jnp.pad(k, ((0, self.config.widest - len(k)), (0, 0), (0, 0))) for k in kernels]
        return jnp.concatenate(padded, axis=-1).reshape(-1, self.config.channels)

    def _pool(self, ids: CharacterIds, kernel: Array, compute: Compute) -> Array:
        config, columns = self.config, ids.shape[1]
        ids = ids.T.astype(jnp.int32)
        needed = jnp.minimum((ids != PADDING).sum(axis=0).max() + 1, columns)
        ids = jnp.pad(ids, ((0, config.widest - 1), (0, 0)), constant_values=PADDING)
        characters = self.characters[...]
        embedded = look_up(compute, characters, ids) if compute.accelerator else characters[ids]
        windows = jnp.concatenate([embedded[i : i + columns] for i in range(config.widest)], -1)
        widths, channels = np.array(config.filters).T
        valid = np.repeat(config.max_characters - widths + 1, channels)
        return max_over_windows(compute, windows, kernel, jnp.asarray(valid), needed)


class Encoder(nnx.Module):
    def __init__(self, source: WeightSource, config: EncoderConfig, dim: int) -> None:
        self.config, self.dim, channels = config, dim, config.channels
        self.cnn = CharacterCNN(source, config)
        self.highways = nnx.List(
            Highway(source, f"encoder.highway{i}", channels) for i in range(config.highways)
        )
        self.projection = nnx.data(
            Affine(source, "encoder.projection", channels, dim) if channels != dim else None
        )

    def __call__(self, *buckets: CharacterIds, compute: Compute) -> Float[Array, "words dim"]:
        """Encodes the words of all buckets, in order. Cutting a bucket's padding off changes
        nothing, as long as each of its words keeps its first padding character."""
        x = self.cnn(*buckets, compute=compute)
        for layer in self.highways:
            x = layer(x, compute)
        return x if self.projection is None else self.projection(x, compute)
