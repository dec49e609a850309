"""Training a task model, and the biLM under it if that is not frozen."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from bilm_jax.cluster.mesh import compute_for
from bilm_jax.config.schema import ModelConfig
from bilm_jax.downstream import ulmfit
from bilm_jax.downstream.padded import sentence_layers
from bilm_jax.downstream.task_batches import NO_LABEL, Bucket, buckets, padded, word_ids
from bilm_jax.downstream.task_model import Sentence, TaskModel
from bilm_jax.downstream.task_network import TaskNetwork, TaskSpec
from bilm_jax.model.bilm import BiLM, State
from bilm_jax.model.compute import Compute
from bilm_jax.model.weights import stored
from bilm_jax.text.sentence_lists import batch_to_ids


def train_epochs(
    model: TaskModel,
    sentences: Sequence[Sentence],
    labels: Sequence[Sequence[str]],
    *,
    tune_bilm: bool,
    epochs: int,
    rows: int,
    rate: float,
    seed: int,
) -> Iterator[tuple[float, TaskModel]]:
    """After each epoch, its mean loss and the model so far."""
    spec, tokens = model.spec, [sentence.tokens for sentence in sentences]
    targets = [_targets(spec, *pair) for pair in zip(sentences, labels, strict=True)]
    random, key, steps = np.random.default_rng(seed), jax.random.key(seed), itertools.count()
    vectors, compute = model.vectors(sentences), compute_for(jax.local_devices()[0], "float32")
    groups: list[Any] = [model.weights]
    if tuned := model.bilm if tune_bilm else None:
        groups += ulmfit.top_down(tuned.weights, tuned.config.lstm.layers)
    states = ulmfit.start(groups)

    for epoch in range(epochs):
        # Until a layer of the biLM is unfrozen, its vectors are those computed before.
        config = tuned.config if tuned and epoch else None
        start = model.engine.network.start_state("warm") if model.engine and config else None
        active = len(groups) if config else 1
        batches, losses = buckets(list(map(len, tokens)), rows, random.permutation(len(tokens))), []
        for bucket in map(batches.__getitem__, random.permutation(len(batches))):
            peak = rate * ulmfit.slanted_triangle(step := next(steps), epochs * len(batches))
            inputs = (
                _characters(config, tokens, bucket) if config else vectors and vectors.of(bucket)
            )
            length = bucket.length if spec.kind == "tag" else 1
            wanted = padded([targets[i] for i in bucket.members], bucket.rows, length, NO_LABEL)
            batch = word_ids(spec, tokens, bucket), inputs, wanted
            rates = np.array(ulmfit.layer_rates(peak, active, epoch), np.float32)
            groups[:active], states[:active], loss = _step(
                spec,
                config,
                compute,
                groups[:active],
                states[:active],
                start,
                batch,
                rates,
                key,
                step,
            )
            losses.append(loss)
        weights, *layers = jax.device_get(groups)
        bilm = replace(tuned, weights=_merged(layers)) if tuned else model.bilm
        model = replace(model, weights=weights, bilm=bilm)
        yield float(np.mean(jax.device_get(losses))), model


@partial(jax.jit, static_argnums=(0, 1, 2))
def _step(
    spec: TaskSpec,
    config: ModelConfig | None,
    compute: Compute,
    groups: list[Any],
    states: list[Any],
    start: State,
    batch: tuple[Array, Any, Array],
    rates: Array,
    key: PRNGKeyArray,
    step: Array,
) -> tuple[list[Any], list[Any], Array]:
    """With a `config` the inputs are character ids, and otherwise the biLM's vectors, if any."""
    ids, inputs, targets = batch

    def objective(groups: list[Any]) -> Array:
        source = stored(_merged(groups))
        layers = (
            sentence_layers(BiLM(source, config), start, inputs, compute)[0] if config else inputs
        )
        logits = TaskNetwork(source, spec)(ids, layers, compute, jax.random.fold_in(key, step))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(targets, 0))
        return losses.mean(where=targets != NO_LABEL)

    loss, gradients = jax.value_and_grad(objective)(groups)
    return *ulmfit.update(gradients, groups, states, rates), loss


def _merged(groups: Sequence[Any]) -> dict[str, Any]:
    return {name: x for group in groups for name, x in group.items()}


def _targets(spec: TaskSpec, sentence: Sentence, labels: Sequence[str]) -> np.ndarray:
    targets = np.full(sentence.outputs[-1] + 1, NO_LABEL, np.int32)
    targets[sentence.outputs] = [spec.labels.index(label) for label in labels]
    return targets


def _characters(config: ModelConfig, tokens: Sequence[list[str]], bucket: Bucket) -> np.ndarray:
    ids = batch_to_ids([tokens[i] for i in bucket.members], config.encoder.max_characters)
    return padded(list(ids), bucket.rows, bucket.length)
