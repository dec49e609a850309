"""Reading a padded batch of sentences in both directions, differentiably."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bilm_jax.model.bilm import BiLM, State
from bilm_jax.ops.compute import Compute
from bilm_jax.text.characters import PADDING, marker_ids


def bucketed(size: int, smallest: int) -> int:
    """Rounds up to one of 2, 3, 4, 6, 8, 12 and so on, so that few shapes need compiling."""
    power = 1 << (max(size, smallest) - 1).bit_length()
    return 3 * power // 4 if max(size, smallest) <= 3 * power // 4 else power


def mirrored(x: Float[Array, "time rows dim"], mask: Bool[Array, "time rows"]) -> Array:
    """Reverses each sentence within its own length. Doing so twice restores it."""
    time = jnp.arange(len(mask))[:, None]
    return jnp.take_along_axis(x, jnp.where(mask, mask.sum(axis=0) - 1 - time, time)[..., None], 0)


def sentence_layers(
    model: BiLM, start: State, ids: Int[Array, "batch words chars"], compute: Compute
) -> tuple[Float[Array, "batch layers words dim"], Bool[Array, "batch words"]]:
    """Takes ids from `batch_to_ids`, with padding on either side. Returns what `Model.embed` gives,
    and the words' mask."""
    mask = ids[..., 0] > 0
    words_first = jnp.argsort(~mask, axis=1, stable=True)
    layers = _padded_right(
        model, start, jnp.take_along_axis(ids, words_first[..., None], 1), compute
    )
    places = jnp.maximum(mask.cumsum(axis=1) - 1, 0)
    return jnp.take_along_axis(layers, places[:, None, :, None], 2) * mask[:, None, :, None], mask


def _padded_right(
    model: BiLM, start: State, ids: Int[Array, "batch words chars"], compute: Compute
) -> Float[Array, "batch layers words dim"]:
    ids, (batch, length, width) = ids.swapaxes(0, 1), ids.shape
    mask, dim = ids[..., 0] > 0, model.config.lstm.dim
    characters = jnp.where(ids > 0, ids - 1, PADDING).reshape(-1, width)
    encoded = model.encoder(jnp.asarray(marker_ids(width)), characters, compute=compute)
    words = encoded[2:].reshape(length, batch, dim)
    markers = jnp.broadcast_to(encoded[:2, None, None], (2, 1, batch, dim))
    x = jnp.concatenate([markers, jnp.stack([words, mirrored(words, mask)])], axis=1)
    outputs, _ = model(x, jax.tree.map(lambda s: jnp.repeat(s, batch, axis=1), start), compute)
    halves = [(y[0, 1:], mirrored(y[1, 1:], mask)) for y in outputs]
    layers = jnp.stack([jnp.concatenate(pair, -1) for pair in [(words, words), *halves]])
    return layers.transpose(2, 0, 1, 3)
