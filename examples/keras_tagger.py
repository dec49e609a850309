"""A noun tagger on frozen ELMo, in Keras 3: python examples/keras_tagger.py MODEL

The biLM's layers are computed once, as NumPy arrays. Keras learns their mix, on any back end.
"""

import os
import sys

import numpy as np

import bilm_jax

os.environ.setdefault("KERAS_BACKEND", "jax")  # Keras reads this when it is imported
import keras

SENTENCES = [["we", "bank", "online"], ["the", "bank", "closed", "today"]]
IS_NOUN = [[0, 0, 0], [0, 1, 0, 1]]
PADDING_TAG = -1


class ScalarMix(keras.Layer):
    """From (batch, words, layers, dim) to `gamma * sum(softmax(scalars) * layers)`."""

    def build(self, shape: tuple[int, ...]) -> None:
        penalty = keras.regularizers.L2(1e-3)
        self.scalars = self.add_weight((shape[-2],), "zeros", regularizer=penalty)
        self.gamma = self.add_weight((), "ones")

    def call(self, layers: keras.KerasTensor) -> keras.KerasTensor:
        weights = keras.ops.softmax(self.scalars)
        return self.gamma * keras.ops.einsum("bwld,l->bwd", layers, weights)


bilm = bilm_jax.load(sys.argv[1])
by_word = [np.swapaxes(layers, 0, 1) for layers in bilm.embed(SENTENCES)]
inputs = keras.utils.pad_sequences(by_word, dtype="float32", padding="post")
tags = keras.utils.pad_sequences(IS_NOUN, padding="post", value=PADDING_TAG)

keras.utils.set_random_seed(0)
mix = ScalarMix()
tagger = keras.Sequential([mix, keras.layers.Dropout(0.1), keras.layers.Dense(2)])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=PADDING_TAG)
tagger.compile(keras.optimizers.Adam(0.05), loss)
history = tagger.fit(inputs, tags, epochs=100, verbose=0).history
for i, value in enumerate(history["loss"]):
    print(f"step {i}: loss {value:.3f}")
print("layer weights:", keras.ops.softmax(mix.scalars))
