"""`finetune`: from labelled files to a saved task model and its scores."""

import logging
import math
import random
import re
from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Literal, get_args

import jax

from bilm_jax.errors import BilmError, require_at_most, require_choice, require_positive
from bilm_jax.formats.stored_model import History, StoredModel
from bilm_jax.io.folders import new_folder, refuse_existing
from bilm_jax.io.paths import PathLike, locate
from bilm_jax.model.weights import fresh, named_arrays
from bilm_jax.runs.opening import WordTokenizer, open_model
from bilm_jax.tasks import crf, lora
from bilm_jax.tasks.columns import Columns
from bilm_jax.tasks.epochs import TrainingOptions, first_progress, train_epochs
from bilm_jax.tasks.labelled import Example, read_labelled
from bilm_jax.tasks.network import Kind, TaskNetwork, TaskSpec
from bilm_jax.tasks.resuming import Best, Checkpoint
from bilm_jax.tasks.scores import Scores, is_span_tag, marks_spans
from bilm_jax.tasks.task_model import MANIFEST, Mix, TaskModel, sentence_of
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.tokenizers import Tokenizer

_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS = 6, 50, 150
_MOST_EVALUATIONS, _MOST_WORDS = 10, 50_000
_LIMIT = 10_000  # on epochs, and on a batch

log = logging.getLogger(__name__)


Mode = Literal["frozen", "lora", "full", "none"]


@dataclass(frozen=True)
class FinetuneResult:
    """What `finetune` chose and measured."""

    task: Kind
    """`classify` or `tag`."""
    mode: Mode
    """`frozen`, `lora`, `full` or `none`."""
    metric: str
    """The score that chose the epoch: `span_f1` for tags that mark spans, otherwise `accuracy`."""
    epoch: int
    """The epoch whose model was kept."""
    valid: Scores | None
    """`accuracy` and, for spans, `precision`, `recall` and `span_f1`."""
    test: Scores | None
    """The same scores, on the test file."""
    mixes: list[Mix]
    """Each scalar mix's layer `weights` and its scale `gamma`."""
    examples: int
    """The number of training examples."""
    seed: int
    test_by_type: dict[str, Scores] | None = None
    """The test file's scores for each type of span, or each label."""


def finetune(
    model: PathLike | None,
    *,
    task: Kind,
    train: PathLike,
    out: PathLike,
    valid: PathLike | None = None,
    test: PathLike | None = None,
    step: int | str | None = None,
    options: PathLike | None = None,
    tokenizer: WordTokenizer | None = None,
    mode: Mode = "frozen",
    mix_output: bool = False,
    examples: int | None = None,
    epochs: int | None = None,
    batch: int = 32,
    learning_rate: float = 0.003,
    seed: int = 0,
    encoding: str = "utf-8",
    text_column: str | int | None = None,
    label_column: str | int | None = None,
) -> FinetuneResult:
    """Trains a classifier or a tagger on labelled files, and writes it to the new folder `out`.

    `model`, `step`, `options` and `tokenizer` are as for `load`. The other arguments are the flags
    of `bilm finetune`. After an interruption, the same call goes on from the last whole epoch.

    >>> result = bilm_jax.finetune("exports/mini", task="tag", train="train.conll", out="tagger")
    """
    require_choice("task", task, get_args(Kind))
    require_choice("mode", mode, get_args(Mode))
    require_choice("tokenizer", tokenizer, (None, *get_args(WordTokenizer)))
    require_positive(examples=examples, epochs=epochs, batch=batch, learning_rate=learning_rate)
    require_at_most(_LIMIT, epochs=epochs, batch=batch)
    if model is None and mode != "none":
        raise BilmError(f"--mode {mode} needs a MODEL. Name one, or pass --mode none.")
    refuse_existing(locate(out))
    source = None if model is None else open_model(model, step, options, tokenizer)
    splitter = source.tokenizer if source else Tokenizer(tokenizer or "whitespace")
    paths = {k: x for k, x in {"train": train, "valid": valid, "test": test}.items() if x}
    columns = Columns.of(task == "tag", text_column, label_column)
    read = read_labelled(list(paths.values()), columns, splitter, ReadOptions(encoding).encoding)
    parts = dict(zip(paths, read, strict=True))
    if examples and examples < len(parts["train"]):
        parts["train"] = random.Random(seed).sample(parts["train"], examples)

    spec = _spec(task, splitter, parts["train"], train)
    seen = {label for part in parts.values() for example in part for label in example.labels}
    if unseen := sorted(seen - set(spec.labels)):
        log.warning(f"Never seen in training, and so always missed: {', '.join(unseen[:10])}")
    metric, bilm = _metric(task, seen), _bilm_for(mode, source)
    spec = replace(spec, crf=metric == "span_f1", spelling=bilm is None)
    if bilm:
        lstm, rank = bilm.config.lstm, lora.RANK if mode == "lora" else 0
        spec = replace(
            spec, mixes=1 + mix_output, layers=lstm.layers + 1, dim=2 * lstm.dim, rank=rank
        )
    epochs = epochs or _default_epochs(len(parts["train"]), batch)
    training = TrainingOptions(mode == "full", epochs, batch, learning_rate, seed)
    start = first_progress(_untrained(spec, splitter, bilm, parts["train"], seed), training)
    checkpoint = Checkpoint(
        out, start, [training, parts["train"], parts.get("valid")], mode == "full"
    )

    with new_folder(out, MANIFEST) as folder:
        best = _best_epoch(checkpoint, parts["train"], parts.get("valid"), training, metric)
        if mode == "full" and bilm:
            _warn_of_frozen_layers(best.epoch, bilm.config.lstm.layers)
        tested = best.model.assess(parts["test"], spec.crf) if test else None
        overall, by_type = tested or (None, None)
        figures = best.epoch, best.scores, overall, best.model.mixes(), len(parts["train"])
        result = FinetuneResult(task, mode, metric, *figures, seed, by_type)
        best.model.save(folder, asdict(result))
    checkpoint.remove()
    return result


def _best_epoch(
    checkpoint: Checkpoint,
    train: list[Example],
    valid: list[Example] | None,
    options: TrainingOptions,
    metric: str,
) -> Best:
    start, best = checkpoint.restore()
    model, epochs = start.model, options.epochs
    changes = options.tune_bilm or model.spec.rank
    context = model.context(model.sentences(valid)) if valid and not changes else None
    for loss, latest in train_epochs(start, train, options):
        if not math.isfinite(loss):
            raise BilmError(
                f"The loss of epoch {latest.epoch} is not finite. Lower --learning-rate."
            )
        if (epochs - latest.epoch) % math.ceil(epochs / _MOST_EVALUATIONS) == 0:
            now = latest.model.assess(valid, model.spec.crf, context).overall if valid else None
            shown = f"  validation {metric} {now[metric]:.4f}" if now else ""
            log.info(f"epoch {latest.epoch}/{epochs}  loss {loss:.4f}{shown}")
            if not (now and best.scores) or now[metric] >= best.scores[metric]:
                best = Best(latest.epoch, latest.model, now)
        checkpoint.save(latest, best)
    return best


def _default_epochs(examples: int, batch: int) -> int:
    return min(max(_EPOCHS, _FEWEST_STEPS * batch // examples), _MOST_EPOCHS)


def _metric(task: Kind, labels: set[str]) -> str:
    if task == "tag" and marks_spans(labels):
        return "span_f1"
    if task == "tag" and any(re.match(r"[BI]-", label) for label in labels):
        odd = ", ".join(sorted(label for label in labels if not is_span_tag(label))[:10])
        log.warning(f"Scoring by token accuracy, and not span F1, since these mark no span: {odd}")
    return "accuracy"


def _warn_of_frozen_layers(epoch: int, layers: int) -> None:
    if epoch <= layers + 1:
        tuned = f"only the top {epoch - 1} of its {layers + 1} layers" if epoch > 1 else "nothing"
        log.warning(
            f"--mode full unfreezes one layer of the biLM with each epoch after the first, so the "
            f"model of epoch {epoch} has tuned {tuned}. Tuning all takes {layers + 2} epochs."
        )


def _spec(task: Kind, tokenizer: Tokenizer, train: list[Example], origin: PathLike) -> TaskSpec:
    labels = tuple(sorted({label for example in train for label in example.labels}))
    if len(labels) < 2:
        raise BilmError(
            f"Every example taken from {origin} has the label {labels[0][:60]!r}, so there "
            "is nothing to learn. Check --task, --examples and the file's columns."
        )
    sentences = (sentence_of(task, tokenizer, example.words) for example in train)
    counts = Counter(token.lower() for sentence in sentences for token in sentence.tokens)
    words = tuple(word for word, count in counts.most_common(_MOST_WORDS) if count > 1)
    return TaskSpec(task, labels, words, mixes=0, layers=0, dim=0)


def _bilm_for(mode: Mode, source: StoredModel | None) -> StoredModel | None:
    if source is None or mode == "none":
        return None
    history = History() if mode == "full" else source.history  # tuning would make it untrue
    return replace(source, history=history, read_softmax=None, read_accumulators=None)


def _untrained(
    spec: TaskSpec, tokenizer: Tokenizer, bilm: StoredModel | None, train: list[Example], seed: int
) -> TaskModel:
    initialize = jax.jit(lambda key: named_arrays(TaskNetwork(fresh(key), spec)))
    weights = jax.device_get(initialize(jax.random.key(seed)))
    if spec.crf:
        weights[crf.TRANSITIONS] = crf.initial_transitions(spec.labels, (x.labels for x in train))
    if bilm and spec.rank:
        weights |= lora.initial_adapters(bilm.config, spec.rank, seed)
    return TaskModel(spec, weights, tokenizer, bilm)
