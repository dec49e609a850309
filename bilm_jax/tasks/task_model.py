"""A trained task model: predicting with it, and its folder."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float
from typing_extensions import TypedDict

from bilm_jax.errors import BilmError
from bilm_jax.formats.fetching import local_copy
from bilm_jax.formats.native import load_arrays, read_native, save_arrays, write_native
from bilm_jax.formats.stored_model import Arrays, StoredModel, check_finite, check_shapes
from bilm_jax.inference.model import Model, check_length
from bilm_jax.inference.words import as_tokens
from bilm_jax.io.integrity import verified
from bilm_jax.io.manifests import read_manifest, write_manifest
from bilm_jax.io.paths import PathLike, sha256
from bilm_jax.model.weights import fresh, named_arrays, stored
from bilm_jax.ops.compute import Compute, compute_for
from bilm_jax.tasks import crf, lora
from bilm_jax.tasks.batches import Characters, Context, Vectors, buckets, word_ids
from bilm_jax.tasks.columns import Columns
from bilm_jax.tasks.labelled import Example, read_labelled
from bilm_jax.tasks.network import SPELLING, Kind, TaskNetwork, TaskSpec
from bilm_jax.tasks.scores import Assessment, assess, marks_spans
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.tokenizers import MODEL_FILE, Tokenizer, TokenizerEntry

MANIFEST, WEIGHTS_FILE = "task.json", "task.safetensors"
_ROWS, _LINES_AT_ONCE = 32, 4096


class _Manifest(TypedDict):
    network: TaskSpec
    tokenizer: TokenizerEntry
    sha256: dict[str, str]


class Classified(NamedTuple):
    """A classifier's prediction. A blank line has no label."""

    label: str | None
    probabilities: dict[str, float]


class Tagged(NamedTuple):
    """A tagger's prediction."""

    tokens: list[str]
    tags: list[str]


@dataclass(frozen=True)
class Mix:
    weights: list[float]
    gamma: float


class Sentence(NamedTuple):
    tokens: list[str]
    outputs: np.ndarray
    """Which of the network's outputs count: each word's first piece, or the sentence's one."""


def sentence_of(kind: Kind, tokenizer: Tokenizer, words: list[str]) -> Sentence:
    if kind == "classify":
        return Sentence(words, np.zeros(1, int))
    return Sentence(*as_tokens(tokenizer, words))


@dataclass(frozen=True)
class TaskModel:
    """A classifier or a tagger, as `load_task` returns it."""

    spec: TaskSpec
    weights: Arrays
    tokenizer: Tokenizer
    bilm: StoredModel | None

    @cached_property
    def loaded(self) -> Model | None:
        bilm = self.bilm
        return (
            Model(replace(bilm, weights=lora.adapted(bilm.weights, self.weights))) if bilm else None
        )

    def sentences(self, examples: Sequence[Example]) -> list[Sentence]:
        return [sentence_of(self.spec.kind, self.tokenizer, x.words) for x in examples]

    def context(self, sentences: Sequence[Sentence]) -> Context:
        tokens = [sentence.tokens for sentence in sentences]
        if self.loaded:
            return Vectors(self.loaded, tokens)
        return Characters(tokens, SPELLING.max_characters) if self.spec.spelling else None

    def probabilities(
        self, sentences: Sequence[Sentence], context: Context = None
    ) -> list[Float[np.ndarray, "outputs labels"]]:
        """No sentence may be empty."""
        tokens = [s.tokens for s in sentences]
        results: dict[int, np.ndarray] = {}
        context, weights = context or self.context(sentences), jax.device_put(self.weights)
        compute = compute_for(jax.local_devices()[0], "float32")
        for bucket in buckets(list(map(len, tokens)), _ROWS, range(len(tokens))):
            ids = word_ids(self.spec, tokens, bucket)
            own = context.of(bucket) if context else None
            rows = np.asarray(_probabilities(self.spec, compute, weights, ids, own))
            results |= {i: rows[row, sentences[i].outputs] for row, i in enumerate(bucket.members)}
        return [results[i] for i in range(len(sentences))]

    def labels(self, probabilities: np.ndarray) -> list[str]:
        if self.spec.crf:
            scores = np.log(probabilities.clip(1e-37))
            chosen = crf.best_tags(scores, self.weights[crf.TRANSITIONS])
        else:
            chosen = probabilities.argmax(axis=1).tolist()
        return [self.spec.labels[i] for i in chosen]

    def evaluate(
        self,
        file: PathLike,
        *,
        encoding: str = "utf-8",
        text_column: str | int | None = None,
        label_column: str | int | None = None,
    ) -> Assessment:
        """Scores the model on a labelled file, which is read as `finetune` reads it."""
        columns = Columns.of(self.spec.kind == "tag", text_column, label_column)
        (examples,) = read_labelled([file], columns, self.tokenizer, ReadOptions(encoding).encoding)
        if (labels := {label for x in examples for label in x.labels}).isdisjoint(self.spec.labels):
            raise BilmError(f"{file} has none of the model's labels. See --label-column.")
        by_span = self.spec.kind == "tag" and marks_spans([*labels, *self.spec.labels])
        return self.assess(examples, by_span)

    def assess(
        self, examples: Sequence[Example], by_span: bool, context: Context = None
    ) -> Assessment:
        predicted = map(self.labels, self.probabilities(self.sentences(examples), context))
        return assess([x.labels for x in examples], list(predicted), by_span)

    def predict(self, lines: Iterable[str]) -> Iterator[Classified | Tagged]:
        """Labels each line of raw text in turn, which the model's own tokenizer splits.

        >>> (tagged,) = bilm_jax.load_task("tagger").predict(["The bank closed."])
        """
        if isinstance(lines, str | bytes | os.PathLike):
            raise BilmError("predict takes a list of sentences, each of which is one string.")
        return self._predictions(itertools.starmap(self._split, enumerate(lines, 1)))

    def _predictions(self, lines: Iterator[list[str]]) -> Iterator[Classified | Tagged]:
        while block := list(itertools.islice(lines, _LINES_AT_ONCE)):
            sentences = [sentence_of(self.spec.kind, self.tokenizer, x) for x in block if x]
            results = iter(self.probabilities(sentences) if sentences else ())
            for words in block:
                chances = next(results) if words else np.empty((0, len(self.spec.labels)))
                if self.spec.kind == "tag":
                    yield Tagged(words, self.labels(chances))
                else:
                    by_label = dict(zip(self.spec.labels, chances.ravel().tolist(), strict=False))
                    yield Classified(self.labels(chances)[0] if words else None, by_label)

    def _split(self, number: int, line: str) -> list[str]:
        if not isinstance(line, str):
            raise BilmError(f"Line {number} is a {type(line).__name__}, where a string belongs.")
        whole_words = self.spec.kind == "tag" and self.tokenizer.kind == "sentencepiece"
        words = line.split() if whole_words else self.tokenizer.tokenize(line)
        check_length(len(words), f"Line {number}")
        return words

    def mixes(self) -> list[Mix]:
        mixes = TaskNetwork(stored(self.weights), self.spec).mixes
        return [Mix(m.weights().tolist(), float(m.gamma[...])) for m in mixes]

    def save(self, folder: Path, results: dict[str, object]) -> None:
        """With a biLM, the folder is also its native export."""
        if self.bilm:
            write_native(self.bilm, folder)
        self.tokenizer.save(folder)
        save_arrays(self.weights, folder / WEIGHTS_FILE)
        own = [name for name in (WEIGHTS_FILE, MODEL_FILE) if (folder / name).exists()]
        content = {
            "results": results,
            "tokenizer": self.tokenizer.entry,
            "sha256": {name: sha256(folder / name) for name in own},
            "network": asdict(self.spec),
        }
        write_manifest(folder / MANIFEST, "task model", content)


def load_task(path: PathLike) -> TaskModel:
    """Opens a folder that `finetune` wrote."""
    folder = local_copy(path)
    if not (folder / MANIFEST).is_file():
        raise BilmError(f"{path} is not a task model: it has no {MANIFEST}. See `bilm finetune`.")
    manifest = read_manifest(folder / MANIFEST, "task model", _Manifest)
    spec, checksums = manifest["network"], manifest["sha256"]
    weights = load_arrays(verified(folder / WEIGHTS_FILE, checksums.get(WEIGHTS_FILE)))
    blank = jax.eval_shape(lambda: named_arrays(TaskNetwork(fresh(jax.random.key(0)), spec)))
    bilm = read_native(folder) if spec.mixes else None
    if bilm and spec.rank:
        blank |= lora.initial_adapters(bilm.config, spec.rank, 0)
    mismatch = f"{folder / MANIFEST} does not match {WEIGHTS_FILE}"
    check_shapes(weights, {name: x.shape for name, x in blank.items()}, mismatch)
    check_finite(weights, folder / WEIGHTS_FILE)
    if manifest["tokenizer"]["kind"] == "sentencepiece":
        verified(folder / MODEL_FILE, checksums.get(MODEL_FILE))
    tokenizer = Tokenizer.load(folder, manifest["tokenizer"])
    return TaskModel(spec, weights, tokenizer, bilm)


@partial(jax.jit, static_argnums=(0, 1))
def _probabilities(
    spec: TaskSpec, compute: Compute, weights: dict[str, Array], ids: Array, context: Array | None
) -> Array:
    return jax.nn.softmax(TaskNetwork(stored(weights), spec)(ids, context, compute))
