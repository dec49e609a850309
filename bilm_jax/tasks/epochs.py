"""Training a task model, and the biLM under it if that is not frozen."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from bilm_jax.config.schema import ModelConfig
from bilm_jax.model.bilm import BiLM, State
from bilm_jax.model.padded import sentence_layers
from bilm_jax.model.weights import stored
from bilm_jax.ops.compute import Compute, compute_for
from bilm_jax.tasks import ulmfit
from bilm_jax.tasks.batches import NO_LABEL, Bucket, buckets, padded, word_ids
from bilm_jax.tasks.network import TaskNetwork, TaskSpec
from bilm_jax.tasks.task_model import Sentence, TaskModel
from bilm_jax.text.sentence_lists import padded_ids


class TrainingOptions(NamedTuple):
    tune_bilm: bool
    epochs: int
    rows: int
    rate: float
    seed: int


class _Program(NamedTuple):
    spec: TaskSpec
    compute: Compute
    bilm: ModelConfig | None
    """Only while some of the biLM is being tuned."""


class _Batch(NamedTuple):
    word_ids: np.ndarray
    vectors: np.ndarray | None
    """The output of a frozen biLM."""
    characters: tuple[State, np.ndarray] | None
    """The start state and the input of a biLM that is being tuned."""
    targets: np.ndarray
    key: PRNGKeyArray


def train_epochs(
    model: TaskModel,
    sentences: Sequence[Sentence],
    labels: Sequence[Sequence[str]],
    options: TrainingOptions,
) -> Iterator[tuple[float, TaskModel]]:
    """After each epoch, yields its mean loss and the model so far."""
    tune_bilm, epochs, rows, rate, seed = options
    spec, tokens = model.spec, [sentence.tokens for sentence in sentences]
    targets = [_targets(spec, *pair) for pair in zip(sentences, labels, strict=True)]
    random, key, steps = np.random.default_rng(seed), jax.random.key(seed), itertools.count()
    vectors, compute = model.vectors(sentences), compute_for(jax.local_devices()[0], "float32")
    groups: list[PyTree] = [model.weights]
    if tuned := model.bilm if tune_bilm else None:
        groups += ulmfit.top_down(tuned.weights, tuned.config.lstm.layers)
    groups, states = jax.device_put(groups), ulmfit.start(groups)

    for epoch in range(epochs):
        # Each epoch unfreezes one more group. In the first, the biLM's vectors are those above.
        thawed = min(epoch + 1, len(groups))
        program = _Program(spec, compute, tuned.config if tuned and epoch else None)
        start = model.loaded.reader.start_state("warm") if model.loaded and program.bilm else None
        batches, losses = buckets(list(map(len, tokens)), rows, random.permutation(len(tokens))), []
        for bucket in map(batches.__getitem__, random.permutation(len(batches))):
            peak = rate * ulmfit.slanted_triangle(step := next(steps), epochs * len(batches))
            length = bucket.length if spec.kind == "tag" else 1
            batch = _Batch(
                word_ids(spec, tokens, bucket),
                vectors.of(bucket) if vectors and not program.bilm else None,
                (start, _characters(program.bilm, tokens, bucket))
                if start and program.bilm
                else None,
                padded([targets[i] for i in bucket.members], bucket.rows, length, NO_LABEL),
                jax.random.fold_in(key, step),
            )
            frozen = groups[thawed:] if program.bilm else []
            groups[:thawed], states[:thawed], loss = _step(
                program, groups[:thawed], states[:thawed], frozen, batch, peak
            )
            losses.append(loss)
        weights, *layers = jax.device_get(groups)
        bilm = replace(tuned, weights=_merged(layers)) if tuned else model.bilm
        model = replace(model, weights=weights, bilm=bilm)
        yield float(np.mean(jax.device_get(losses))), model


@partial(jax.jit, static_argnums=0)
def _step(
    program: _Program,
    groups: list[PyTree],
    states: list[PyTree],
    frozen: list[PyTree],
    batch: _Batch,
    rate: float,
) -> tuple[list[PyTree], list[PyTree], Array]:
    def objective(groups: list[PyTree]) -> Array:
        source, layers = stored(_merged(groups + frozen)), jax.device_put(batch.vectors)
        if program.bilm and batch.characters:
            bilm, (start, characters) = BiLM(source, program.bilm), batch.characters
            layers, _ = sentence_layers(bilm, start, jnp.asarray(characters), program.compute)
        network = TaskNetwork(source, program.spec)
        logits = network(jnp.asarray(batch.word_ids), layers, program.compute, batch.key)
        wanted = jnp.maximum(batch.targets, 0)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, wanted)
        return losses.mean(where=batch.targets != NO_LABEL)

    loss, gradients = jax.value_and_grad(objective)(groups)
    return *ulmfit.update(gradients, groups, states, rate), loss


def _merged(groups: Sequence[PyTree]) -> PyTree:
    return {name: x for group in groups for name, x in group.items()}


def _targets(spec: TaskSpec, sentence: Sentence, labels: Sequence[str]) -> np.ndarray:
    targets = np.full(sentence.outputs[-1] + 1, NO_LABEL, np.int32)
    targets[sentence.outputs] = [spec.labels.index(label) for label in labels]
    return targets


def _characters(config: ModelConfig, tokens: Sequence[list[str]], bucket: Bucket) -> np.ndarray:
    ids = padded_ids([tokens[i] for i in bucket.members], config.encoder.max_characters)
    return padded(list(ids), bucket.rows, bucket.length)
