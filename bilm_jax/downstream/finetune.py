"""`bilm finetune`: from labelled files to a saved task model and its scores."""

import logging
import math
import random
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax

from bilm_jax.downstream.task_batches import Vectors
from bilm_jax.downstream.task_model import MANIFEST, Sentence, TaskModel, sentence_of
from bilm_jax.downstream.task_network import Kind, TaskNetwork, TaskSpec
from bilm_jax.downstream.task_scores import is_bio, scores
from bilm_jax.downstream.task_training import train_epochs
from bilm_jax.errors import BilmError
from bilm_jax.locations import PathLike, locate, new_folder, refuse_existing
from bilm_jax.model.weights import fresh, named_arrays
from bilm_jax.storage.stored_model import StoredModel
from bilm_jax.text.labelled import Example, read_classified, read_tagged
from bilm_jax.text.tokenizers import Tokenizer

_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS = 6, 50, 150
_MOST_EVALUATIONS, _MOST_WORDS = 10, 50_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FinetuneRequest:
    task: Kind
    train: PathLike
    out: PathLike
    valid: PathLike | None = None
    test: PathLike | None = None
    mode: Literal["frozen", "full", "none"] = "frozen"
    mix_output: bool = False
    examples: int | None = None
    epochs: int | None = None
    batch: int = 32
    learning_rate: float = 0.003
    seed: int = 0
    encoding: str = "utf-8"


def finetune(source: StoredModel | None, request: FinetuneRequest) -> dict[str, Any]:
    """The object that `bilm finetune --json` prints. Mode `none` uses only the tokenizer."""
    if source is None and request.mode != "none":
        raise BilmError(f"--mode {request.mode} needs a MODEL. Name one, or pass --mode none.")
    refuse_existing(locate(request.out))
    tokenizer = source.tokenizer if source else Tokenizer()
    parts = _read_parts(request, tokenizer)
    sentences = {
        name: [sentence_of(request.task, tokenizer, example.words) for example in examples]
        for name, examples in parts.items()
    }
    labels = {name: [example.labels for example in examples] for name, examples in parts.items()}
    model = _first_model(source, tokenizer, sentences["train"], labels["train"], request)
    seen = {label for part in labels.values() for own in part for label in own}
    if unseen := sorted(seen - set(model.spec.labels)):
        log.warning(f"Never seen in training, and so always missed: {', '.join(unseen[:10])}")
    metric = "span_f1" if request.task == "tag" and is_bio(seen) else "accuracy"

    def score(model: TaskModel, part: str, vectors: Vectors | None = None) -> dict[str, float]:
        predicted = map(model.labels, model.probabilities(sentences[part], vectors))
        return scores(labels[part], list(predicted), metric == "span_f1")

    with new_folder(request.out, MANIFEST) as folder:
        frozen = "valid" in parts and request.mode == "frozen"
        known = model.vectors(sentences["valid"]) if frozen else None
        epochs = request.epochs or _default_epochs(len(parts["train"]), request.batch)
        trained = train_epochs(
            model,
            sentences["train"],
            labels["train"],
            tune_bilm=request.mode == "full",
            epochs=epochs,
            rows=request.batch,
            rate=request.learning_rate,
            seed=request.seed,
        )
        best: dict[str, Any] = {}
        for epoch, (loss, latest) in enumerate(trained, 1):
            if not math.isfinite(loss):
                raise BilmError(f"The loss of epoch {epoch} is not finite. Lower --learning-rate.")
            if (epochs - epoch) % math.ceil(epochs / _MOST_EVALUATIONS):
                continue
            valid = score(latest, "valid", known) if "valid" in parts else None
            shown = f"  validation {metric} {valid[metric]:.4f}" if valid else ""
            log.info(f"epoch {epoch}/{epochs}  loss {loss:.4f}{shown}")
            if not (valid and best) or valid[metric] >= best["valid"][metric]:
                model, best = latest, {"epoch": epoch, "valid": valid}
        results = {"task": request.task, "mode": request.mode, "metric": metric} | best
        results["test"] = score(model, "test") if "test" in parts else None
        results |= {"mixes": model.mixes(), "examples": len(parts["train"]), "seed": request.seed}
        model.save(folder, results)
    return results


def _default_epochs(examples: int, batch: int) -> int:
    return min(max(_EPOCHS, _FEWEST_STEPS * batch // examples), _MOST_EPOCHS)


def _read_parts(request: FinetuneRequest, tokenizer: Tokenizer) -> dict[str, list[Example]]:
    def read(path: PathLike) -> list[Example]:
        if request.task == "tag":
            return read_tagged(path, request.encoding)
        return read_classified(path, tokenizer, request.encoding)

    paths = {"train": request.train, "valid": request.valid, "test": request.test}
    parts = {name: read(path) for name, path in paths.items() if path is not None}
    if request.examples and request.examples < len(parts["train"]):
        parts["train"] = random.Random(request.seed).sample(parts["train"], request.examples)
    return parts


def _first_model(
    source: StoredModel | None,
    tokenizer: Tokenizer,
    sentences: list[Sentence],
    answers: list[list[str]],
    request: FinetuneRequest,
) -> TaskModel:
    labels = tuple(sorted({label for own in answers for label in own}))
    if len(labels) < 2:
        raise BilmError(
            f"Every example taken from {request.train} has the label {labels[0][:60]!r}, so there "
            "is nothing to learn. Check --task, --examples and the file's columns."
        )
    spec, bilm = TaskSpec(request.task, labels, (), mixes=0, layers=0, dim=0), None
    if source and request.mode != "none":
        lstm, mixes = source.config.lstm, 1 + request.mix_output
        spec = replace(spec, mixes=mixes, layers=lstm.layers + 1, dim=2 * lstm.dim)
        # Tuning would make the recorded perplexity stale.
        history = source.history if request.mode == "frozen" else {}
        bilm = replace(source, history=history, read_softmax=None, read_accumulators=None)
    counts = Counter(token.lower() for sentence in sentences for token in sentence.tokens)
    spec = replace(spec, words=tuple(w for w, n in counts.most_common(_MOST_WORDS) if n > 1))
    weights = jax.jit(lambda key: named_arrays(TaskNetwork(fresh(key), spec)))
    return TaskModel(spec, jax.device_get(weights(jax.random.key(request.seed))), tokenizer, bilm)
