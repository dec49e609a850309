"""Training a task model, and the biLM under it if that is not frozen."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from bilm_jax.config.schema import ModelConfig
from bilm_jax.errors import BilmError
from bilm_jax.model.bilm import BiLM, State
from bilm_jax.model.padded import sentence_layers
from bilm_jax.model.weights import stored
from bilm_jax.ops.compute import Compute, compute_for
from bilm_jax.tasks import lora, ulmfit
from bilm_jax.tasks.batches import NO_LABEL, Instance, padded
from bilm_jax.tasks.embedder import Characters, Embedder
from bilm_jax.tasks.layers.forward import Forward
from bilm_jax.tasks.layers.text_encoder import Text, scalar_mixes
from bilm_jax.tasks.resuming import Best, Checkpoint, Progress
from bilm_jax.tasks.task import Batch, Task
from bilm_jax.tasks.task_model import TaskModel

_FEWEST_STEPS = 150
_MOST_EPOCHS = 50
_MOST_EVALUATIONS = 10
_BLOWN_UP = 5  # times the loss of the untrained model

log = logging.getLogger(__name__)


class TrainingOptions(NamedTuple):
    tune_bilm: bool
    epochs: int | None
    rows: int
    rate: float
    mix_l2: float
    seed: int


class _Program(NamedTuple):
    task: Task
    compute: Compute
    mix_l2: float
    bilm: ModelConfig | None
    """Only while the biLM or its adapters are being tuned."""


class _Inputs(NamedTuple):
    batch: Batch
    targets: np.ndarray
    start: State | None
    """Of a biLM that is being tuned. The batch then has characters in place of its vectors."""
    dropout_seed: np.uint32


def first_progress(model: TaskModel, options: TrainingOptions) -> Progress:
    groups = _groups(model)
    return Progress(0, model, ulmfit.start(groups if options.tune_bilm else groups[:1]), None)


def fit(
    checkpoint: Checkpoint, train: Sequence[Any], valid: Sequence[Any], options: TrainingOptions
) -> Best:
    """Goes on from the checkpoint. Returns the best epoch or, with nothing `valid`, the last."""
    start, best = checkpoint.restore()
    model = start.model
    metric = model.task.metric
    instances, targets = _training_set(model.task, train, options.rows)
    epochs = options.epochs or _default_epochs(model.task, instances, options.rows)
    bilm_changes = options.tune_bilm or model.spec.rank
    embedder = None
    if valid and not bilm_changes:
        embedder = model.embedder([x for example in valid for x in model.task.instances(example)])

    for loss, latest in _train_epochs(start, instances, targets, epochs, options):
        _refuse_blown_up(loss, latest)
        if (epochs - latest.epoch) % math.ceil(epochs / _MOST_EVALUATIONS) == 0:
            now = latest.model.assess(valid, embedder) if valid else None
            shown = f"  validation {metric} {now.overall[metric]:.4f}" if now else ""
            log.info(f"epoch {latest.epoch}/{epochs}  loss {loss:.4f}{shown}")
            if not (now and best.valid) or now.overall[metric] >= best.valid.overall[metric]:
                best = Best(latest.epoch, latest.model, now)
        checkpoint.save(latest, best)
    return best


def _training_set(
    task: Task, examples: Sequence[Any], rows: int
) -> tuple[list[Instance], list[np.ndarray]]:
    instances = []
    targets = []
    for example in examples:
        for part in task.training_parts(example, rows):
            own = task.instances(part)
            instances += own
            targets += task.targets(part, own)
    return instances, targets


def _default_epochs(task: Task, instances: list[Instance], rows: int) -> int:
    batches = task.buckets(instances, rows, range(len(instances)))
    full_steps = sum(len(bucket.members) / bucket.rows for bucket in batches)
    return min(max(task.epochs, int(_FEWEST_STEPS / full_steps)), _MOST_EPOCHS)


def _refuse_blown_up(loss: float, progress: Progress) -> None:
    remedy = "Lower --learning-rate."
    if not math.isfinite(loss):
        raise BilmError(f"The loss of epoch {progress.epoch} is not finite. {remedy}")
    first = progress.first_loss or 0.0
    if loss > _BLOWN_UP * max(first, 1.0):  # one batch's loss may be small by chance
        raise BilmError(
            f"The loss blew up, from {first:.3g} at the first step to {loss:.3g} in epoch "
            f"{progress.epoch}. {remedy}"
        )


def _train_epochs(
    progress: Progress,
    instances: list[Instance],
    targets: list[np.ndarray],
    epochs: int,
    options: TrainingOptions,
) -> Iterator[tuple[float, Progress]]:
    """After each epoch, yields its mean loss and the model so far."""
    model = progress.model
    task = model.task
    first_loss = progress.first_loss
    states = list(progress.optimizer)
    groups = jax.device_put(_groups(model))
    compute = compute_for(jax.local_devices()[0], "float32")
    frozen_embedder = cache(partial(model.embedder, instances))

    for epoch in range(progress.epoch, epochs):
        thawed = min(epoch + 1, len(states))  # each epoch unfreezes one more group
        tuned = model.loaded if thawed > 1 or task.spec.rank else None
        config = tuned.stored.config if tuned else None
        start = tuned.reader.start_state("warm") if tuned else None
        if config:
            embedder = Embedder(task.spec, Characters(config.encoder.max_characters))
        else:
            embedder = frozen_embedder()
        program = _Program(task, compute, options.mix_l2, config)
        frozen = groups[thawed:] if tuned else []

        random = np.random.default_rng([options.seed, epoch])
        batches = task.buckets(instances, options.rows, random.permutation(len(instances)))
        losses = []
        for step, i in enumerate(random.permutation(len(batches)), epoch * len(batches)):
            bucket = batches[i]
            own = [targets[member] for member in bucket.members]
            inputs = _Inputs(
                task.batch(instances, bucket, embedder),
                padded(own, bucket.rows, bucket.lengths[0], NO_LABEL),
                start,
                np.uint32(random.integers(2**32)),
            )
            rate = options.rate * ulmfit.slanted_triangle(step, epochs * len(batches))
            loss, gradients = _gradients(program, groups[:thawed], frozen, inputs)
            groups[:thawed], states[:thawed] = _update(
                gradients, groups[:thawed], states[:thawed], rate
            )
            losses.append(loss)

        if first_loss is None:
            first_loss = float(losses[0])
        model = _with_weights(model, groups, options.tune_bilm)
        mean = float(np.mean(jax.device_get(losses)))
        yield mean, Progress(epoch + 1, model, list(states), first_loss)


@partial(jax.jit, static_argnums=0)
def _gradients(
    program: _Program, groups: list[PyTree], frozen: list[PyTree], inputs: _Inputs
) -> tuple[Array, list[PyTree]]:
    task = program.task

    def objective(groups: list[PyTree]) -> Array:
        weights = _merged(groups + frozen)
        source = stored(lora.adapted(weights, weights))
        batch = inputs.batch
        if program.bilm and inputs.start:
            embed = partial(_embedded, program, BiLM(source, program.bilm), inputs.start)
            batch = batch._replace(texts=tuple(map(embed, batch.texts)))
        outputs = task.network(source)(batch, Forward(program.compute, inputs.dropout_seed))
        penalty = sum(mix.penalty() for mix in scalar_mixes(source, task.spec, program.mix_l2))
        return task.loss(outputs, jnp.asarray(inputs.targets), weights) + penalty

    return jax.value_and_grad(objective)(groups)


# Apart from the gradients, the update is compiled once, and not for each shape of batch.
_update = jax.jit(ulmfit.update)


def _embedded(program: _Program, bilm: BiLM, start: State, text: Text) -> Text:
    layers, _ = sentence_layers(bilm, start, jnp.asarray(text.context), program.compute)
    return text._replace(context=layers[:, -program.task.spec.layers :])


def _groups(model: TaskModel) -> list[PyTree]:
    """The task's own weights with any adapters, and then the biLM's layers from the top."""
    if not model.bilm:
        return [model.weights]
    return [model.weights, *ulmfit.top_down(model.bilm.weights, model.bilm.config.lstm.layers)]


def _with_weights(model: TaskModel, groups: list[PyTree], tune_bilm: bool) -> TaskModel:
    bilm = model.bilm
    if tune_bilm and bilm:
        bilm = replace(bilm, weights=jax.device_get(_merged(groups[1:])))
    return replace(model, weights=jax.device_get(groups[0]), bilm=bilm)


def _merged(groups: Sequence[PyTree]) -> PyTree:
    return {name: x for group in groups for name, x in group.items()}
