"""`finetune`: from labelled files to a saved task model and its scores."""

import logging
import math
import random
from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Literal, get_args

import jax

from bilm_jax.errors import BilmError, require_choice, require_positive
from bilm_jax.formats.stored_model import History, StoredModel
from bilm_jax.io.folders import new_folder, refuse_existing
from bilm_jax.io.paths import PathLike, locate
from bilm_jax.model.weights import fresh, named_arrays
from bilm_jax.runs.opening import open_model
from bilm_jax.tasks.batches import Vectors
from bilm_jax.tasks.epochs import TrainingOptions, train_epochs
from bilm_jax.tasks.labelled import Example, read_classified, read_tagged
from bilm_jax.tasks.network import Kind, TaskNetwork, TaskSpec
from bilm_jax.tasks.scores import Scores, is_bio, scores
from bilm_jax.tasks.task_model import MANIFEST, Mix, Sentence, TaskModel, sentence_of
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.tokenizers import Tokenizer

_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS = 6, 50, 150
_MOST_EVALUATIONS, _MOST_WORDS = 10, 50_000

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
    """The score that chose the epoch: `span_f1` for BIO tags, otherwise `accuracy`."""
    epoch: int
    """The epoch whose model was kept."""
    valid: Scores | None
    """`accuracy` and, for BIO tags, `precision`, `recall` and `span_f1`."""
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
) -> FinetuneResult:
    """Trains a classifier or a tagger on labelled files, and writes it to the new folder `out`.

    `model` and `step` are as for `load`. The other arguments are the flags of `bilm finetune`.

    >>> result = bilm_jax.finetune("exports/mini", task="tag", train="train.conll", out="tagger")
    """
    require_choice("task", task, get_args(Kind))
    require_choice("mode", mode, get_args(Mode))
    require_positive(examples=examples, epochs=epochs, batch=batch, learning_rate=learning_rate)
    if model is None and mode != "none":
        raise BilmError(f"--mode {mode} needs a MODEL. Name one, or pass --mode none.")
    refuse_existing(locate(out))
    source = None if model is None else open_model(model, step)
    tokenizer = source.tokenizer if source else Tokenizer()
    paths = {"train": train, "valid": valid, "test": test}
    parts = {k: _read(task, path, tokenizer, encoding) for k, path in paths.items() if path}
    if examples and examples < len(parts["train"]):
        parts["train"] = random.Random(seed).sample(parts["train"], examples)
    sentences = {k: [sentence_of(task, tokenizer, x.words) for x in v] for k, v in parts.items()}
    labels = {name: [example.labels for example in part] for name, part in parts.items()}

    spec = _spec(task, sentences["train"], labels["train"], train)
    best = _untrained(spec, tokenizer, _bilm_for(mode, source), 1 + mix_output, seed)
    seen = {label for part in labels.values() for own in part for label in own}
    if unseen := sorted(seen - set(spec.labels)):
        log.warning(f"Never seen in training, and so always missed: {', '.join(unseen[:10])}")
    metric = "span_f1" if task == "tag" and is_bio(seen) else "accuracy"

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
        figures = best_epoch, best_scores, score(best, "test"), best.mixes(), len(parts["train"])
        result = FinetuneResult(task, mode, metric, *figures, seed)
        best.save(folder, asdict(result))
    return result


def _default_epochs(examples: int, batch: int) -> int:
    return min(max(_EPOCHS, _FEWEST_STEPS * batch // examples), _MOST_EPOCHS)


def _read(task: Kind, path: PathLike, tokenizer: Tokenizer, encoding: str) -> list[Example]:
    if task == "tag":
        return read_tagged(path, ReadOptions(encoding).encoding)
    return read_classified(path, tokenizer, ReadOptions(encoding).encoding)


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
