"""Training a task model, and the biLM under it if that is not frozen."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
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
from bilm_jax.tasks import crf, lora, ulmfit
from bilm_jax.tasks.batches import NO_LABEL, Characters, Context, buckets, padded, word_ids
from bilm_jax.tasks.labelled import Example
from bilm_jax.tasks.network import TaskNetwork, TaskSpec
from bilm_jax.tasks.task_model import Sentence, TaskModel


class TrainingOptions(NamedTuple):
    tune_bilm: bool
    epochs: int
    rows: int
    rate: float
    seed: int


class Progress(NamedTuple):
    epoch: int
    """The number that are done."""
    model: TaskModel
    optimizer: list[PyTree]


class _Program(NamedTuple):
    spec: TaskSpec
    compute: Compute
    bilm: ModelConfig | None
    """Only while the biLM or its adapters are being tuned."""


class _Batch(NamedTuple):
    word_ids: np.ndarray
    context: np.ndarray | None
    start: State | None
    """Of a biLM that is being tuned, whose input `context` then is."""
    targets: np.ndarray
    key: PRNGKeyArray


def first_progress(model: TaskModel, options: TrainingOptions) -> Progress:
    return Progress(0, model, ulmfit.start(_groups(model)[: None if options.tune_bilm else 1]))


def train_epochs(
    progress: Progress, examples: Sequence[Example], options: TrainingOptions
) -> Iterator[tuple[float, Progress]]:
    """After each epoch, yields its mean loss and the model so far."""
    (first, model, states), (tune_bilm, epochs, rows, rate, seed) = progress, options
    spec, sentences, states = model.spec, model.sentences(examples), list(states)
    tokens = [sentence.tokens for sentence in sentences]
    targets = [_targets(spec, x, y.labels) for x, y in zip(sentences, examples, strict=True)]
    groups, compute = jax.device_put(_groups(model)), compute_for(jax.local_devices()[0], "float32")
    fixed_context, key = cache(partial(model.context, sentences)), jax.random.key(seed)

    for epoch in range(first, epochs):
        thawed = min(epoch + 1, len(states))  # each epoch unfreezes one more group
        context: Context
        if model.loaded and (thawed > 1 or spec.rank):
            config, start = model.loaded.stored.config, model.loaded.reader.start_state("warm")
            context = Characters(tokens, config.encoder.max_characters)
        else:
            config, start, context = None, None, fixed_context()
        program, random = _Program(spec, compute, config), np.random.default_rng([seed, epoch])
        batches, losses = buckets(list(map(len, tokens)), rows, random.permutation(len(tokens))), []
        for step, i in enumerate(random.permutation(len(batches)), epoch * len(batches)):
            bucket, peak = batches[i], rate * ulmfit.slanted_triangle(step, epochs * len(batches))
            length = bucket.length if spec.kind == "tag" else 1
            batch = _Batch(
                word_ids(spec, tokens, bucket),
                context.of(bucket) if context else None,
                start,
                padded([targets[i] for i in bucket.members], bucket.rows, length, NO_LABEL),
                jax.random.fold_in(key, step),
            )
            frozen = groups[thawed:] if config else []
            groups[:thawed], states[:thawed], loss = _step(
                program, groups[:thawed], states[:thawed], frozen, batch, peak
            )
            losses.append(loss)
        model = replace(model, weights=jax.device_get(groups[0]))
        if tune_bilm and model.bilm:
            tuned = replace(model.bilm, weights=jax.device_get(_merged(groups[1:])))
            model = replace(model, bilm=tuned)
        yield float(np.mean(jax.device_get(losses))), Progress(epoch + 1, model, list(states))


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
        weights, context = _merged(groups + frozen), jax.device_put(batch.context)
        source, targets = stored(lora.adapted(weights, weights)), jnp.asarray(batch.targets)
        if program.bilm and batch.start:
            bilm = BiLM(source, program.bilm)
            context, _ = sentence_layers(bilm, batch.start, context, program.compute)
        network = TaskNetwork(source, program.spec)
        logits = network(jnp.asarray(batch.word_ids), context, program.compute, batch.key)
        if program.spec.crf:
            losses = crf.negative_log_likelihood(logits, targets, weights[crf.TRANSITIONS])
            return losses.sum() / (targets != NO_LABEL).sum()
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(targets, 0))
        return losses.mean(where=targets != NO_LABEL)

    loss, gradients = jax.value_and_grad(objective)(groups)
    return *ulmfit.update(gradients, groups, states, rate), loss


def _groups(model: TaskModel) -> list[PyTree]:
    """The task's own weights with any adapters, and then the biLM's layers from the top."""
    bilm = model.bilm
    return [
        model.weights,
        *(ulmfit.top_down(bilm.weights, bilm.config.lstm.layers) if bilm else ()),
    ]


def _merged(groups: Sequence[PyTree]) -> PyTree:
    return {name: x for group in groups for name, x in group.items()}


def _targets(spec: TaskSpec, sentence: Sentence, labels: Sequence[str]) -> np.ndarray:
    targets = np.full(sentence.outputs[-1] + 1, NO_LABEL, np.int32)
    targets[sentence.outputs] = [spec.labels.index(label) for label in labels]
    return targets
