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
from bilm_jax.runs.opening import open_model
from bilm_jax.tasks.batches import Vectors
from bilm_jax.tasks.columns import Columns
from bilm_jax.tasks.epochs import TrainingOptions, train_epochs
from bilm_jax.tasks.labelled import read_labelled
from bilm_jax.tasks.network import Kind, TaskNetwork, TaskSpec
from bilm_jax.tasks.scores import Scores, is_span_tag, marks_spans, scores
from bilm_jax.tasks.task_model import MANIFEST, Mix, Sentence, TaskModel, sentence_of
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.tokenizers import Tokenizer

_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS = 6, 50, 150
_MOST_EVALUATIONS, _MOST_WORDS = 10, 50_000
_LIMIT = 10_000  # on epochs, and on a batch

log = logging.getLogger(__name__)


Mode = Literal["frozen", "full", "none"]


@dataclass(frozen=True)
class FinetuneResult:
    """What `finetune` chose and measured."""

    task: Kind
    """`classify` or `tag`."""
    mode: Mode
    """`frozen`, `full` or `none`."""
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


def finetune(
    model: PathLike | None,
    *,
    task: Kind,
    train: PathLike,
    out: PathLike,
    valid: PathLike | None = None,
    test: PathLike | None = None,
    step: int | str | None = None,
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

    `model` and `step` are as for `load`. The other arguments are the flags of `bilm finetune`.

    >>> result = bilm_jax.finetune("exports/mini", task="tag", train="train.conll", out="tagger")
    """
    require_choice("task", task, get_args(Kind))
    require_choice("mode", mode, get_args(Mode))
    require_positive(examples=examples, epochs=epochs, batch=batch, learning_rate=learning_rate)
    require_at_most(_LIMIT, epochs=epochs, batch=batch)
    if model is None and mode != "none":
        raise BilmError(f"--mode {mode} needs a MODEL. Name one, or pass --mode none.")
    refuse_existing(locate(out))
    source = None if model is None else open_model(model, step)
    tokenizer = source.tokenizer if source else Tokenizer()
    paths = {k: x for k, x in {"train": train, "valid": valid, "test": test}.items() if x}
    columns = Columns(
        task == "tag", *(x if x is None else str(x) for x in (text_column, label_column))
    )
    read = read_labelled(list(paths.values()), columns, tokenizer, ReadOptions(encoding).encoding)
    parts = dict(zip(paths, read, strict=True))
    if examples and examples < len(parts["train"]):
        parts["train"] = random.Random(seed).sample(parts["train"], examples)
    sentences = {k: [sentence_of(task, tokenizer, x.words) for x in v] for k, v in parts.items()}
    labels = {name: [example.labels for example in part] for name, part in parts.items()}

    spec = _spec(task, sentences["train"], labels["train"], train)
    best = _untrained(spec, tokenizer, _bilm_for(mode, source), 1 + mix_output, seed)
    seen = {label for part in labels.values() for own in part for label in own}
    if unseen := sorted(seen - set(spec.labels)):
        log.warning(f"Never seen in training, and so always missed: {', '.join(unseen[:10])}")
    metric = _metric(task, seen)

    def score(model: TaskModel, part: str, vectors: Vectors | None = None) -> Scores | None:
        if part not in parts:
            return None
        predicted = map(model.labels, model.probabilities(sentences[part], vectors))
        return scores(labels[part], list(predicted), metric == "span_f1")

    with new_folder(out, MANIFEST) as folder:
        known = best.vectors(sentences["valid"]) if valid and mode == "frozen" else None
        epochs, best_epoch, best_scores = (
            epochs or _default_epochs(len(parts["train"]), batch),
            0,
            None,
        )
        options = TrainingOptions(mode == "full", epochs, batch, learning_rate, seed)
        trained = train_epochs(best, sentences["train"], labels["train"], options)
        for epoch, (loss, latest) in enumerate(trained, 1):
            if not math.isfinite(loss):
                raise BilmError(f"The loss of epoch {epoch} is not finite. Lower --learning-rate.")
            if (epochs - epoch) % math.ceil(epochs / _MOST_EVALUATIONS):
                continue
            now = score(latest, "valid", known)
            shown = f"  validation {metric} {now[metric]:.4f}" if now else ""
            log.info(f"epoch {epoch}/{epochs}  loss {loss:.4f}{shown}")
            if not (now and best_scores) or now[metric] >= best_scores[metric]:
                best, best_epoch, best_scores = latest, epoch, now
        if mode == "full" and best.bilm:
            _warn_of_frozen_layers(best_epoch, best.bilm.config.lstm.layers)
        figures = best_epoch, best_scores, score(best, "test"), best.mixes(), len(parts["train"])
        result = FinetuneResult(task, mode, metric, *figures, seed)
        best.save(folder, asdict(result))
    return result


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


def _spec(
    task: Kind, sentences: list[Sentence], answers: list[list[str]], origin: PathLike
) -> TaskSpec:
    labels = tuple(sorted({label for own in answers for label in own}))
    if len(labels) < 2:
        raise BilmError(
            f"Every example taken from {origin} has the label {labels[0][:60]!r}, so there "
            "is nothing to learn. Check --task, --examples and the file's columns."
        )
    counts = Counter(token.lower() for sentence in sentences for token in sentence.tokens)
    words = tuple(word for word, count in counts.most_common(_MOST_WORDS) if count > 1)
    return TaskSpec(task, labels, words, mixes=0, layers=0, dim=0)


def _bilm_for(mode: Mode, source: StoredModel | None) -> StoredModel | None:
    if source is None or mode == "none":
        return None
    history = source.history if mode == "frozen" else History()  # tuning would make it untrue
    return replace(source, history=history, read_softmax=None, read_accumulators=None)


def _untrained(
    spec: TaskSpec, tokenizer: Tokenizer, bilm: StoredModel | None, mixes: int, seed: int
) -> TaskModel:
    if bilm:
        lstm = bilm.config.lstm
        spec = replace(spec, mixes=mixes, layers=lstm.layers + 1, dim=2 * lstm.dim)
    weights = jax.jit(lambda key: named_arrays(TaskNetwork(fresh(key), spec)))
    return TaskModel(spec, jax.device_get(weights(jax.random.key(seed))), tokenizer, bilm)
