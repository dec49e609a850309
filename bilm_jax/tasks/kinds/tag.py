"""`tag`: a label for each word."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PyTree

from bilm_jax.formats.stored_model import Arrays
from bilm_jax.inference.model import check_length
from bilm_jax.io.paths import PathLike
from bilm_jax.model.weights import WeightSource
from bilm_jax.tasks.batches import Instance, Sentence
from bilm_jax.tasks.layers.forward import Forward
from bilm_jax.tasks.layers.tagging import TagScores, TagSet, WordScores
from bilm_jax.tasks.layers.text_encoder import TextEncoder
from bilm_jax.tasks.predictions import Tagged
from bilm_jax.tasks.raw_text import SplitText, as_text, split_text
from bilm_jax.tasks.readers.columns import Columns
from bilm_jax.tasks.readers.labels import label_set
from bilm_jax.tasks.readers.tables import Example, SplitExample, read_labelled
from bilm_jax.tasks.schemes import is_span_tag, marks_spans, scheme_of
from bilm_jax.tasks.scorers.counts import Assessment, Counts
from bilm_jax.tasks.scorers.labels import count_labels, score_labels
from bilm_jax.tasks.spec import TaskSpec
from bilm_jax.tasks.task import Batch, Outputs, Reading, Run, Task
from bilm_jax.text.tokenizers import Tokenizer

log = logging.getLogger(__name__)


class Tagger(nnx.Module):
    def __init__(self, source: WeightSource, spec: TaskSpec) -> None:
        self.encoder = TextEncoder(source, spec)
        self.scores = TagScores(source, spec, self.encoder.dim)

    def __call__(self, batch: Batch, forward: Forward) -> Float[Array, "rows time labels"]:
        return self.scores(self.encoder(batch.texts[0], forward), forward)


class Tag(Task[Example, SplitText, Tagged]):
    reading_flags = "text_column", "label_column", "tag_names"

    @classmethod
    def read(cls, paths: Sequence[PathLike], reading: Reading) -> list[list[Example]]:
        columns = Columns.of(True, reading.text_column, reading.label_column)
        splitter = cls.word_splitter(reading.tokenizer, reading.splitter or "words")
        return read_labelled(
            paths, columns, splitter, reading.encoding, reading.known_labels, reading.tag_names
        )

    @classmethod
    def specify(cls, spec: TaskSpec, train: Sequence[Example]) -> TaskSpec:
        labels = label_set(example.labels for example in train)
        scheme = scheme_of(Counter(tag for example in train for tag in example.labels))
        if scheme == "io":
            log.info("The tags have no B- or I-, so each run of one tag is scored as a span.")
        if not scheme:
            _warn_of_hidden_spans(labels)
        if isinstance(train[0], SplitExample):  # `predict` must split text as `read` did
            spec = replace(spec, splitter=spec.splitter or "words")
        return replace(spec, labels=labels, scheme=scheme, crf=scheme is not None)

    @cached_property
    def tag_set(self) -> TagSet:
        # Formats 1 and 2 store no scheme, and knew only this one.
        earlier = "prefix" if marks_spans(self.spec.labels) else None
        return TagSet(self.spec, self.spec.scheme or earlier)  # type: ignore[arg-type]

    def network(self, source: WeightSource) -> Tagger:
        return Tagger(source, self.spec)

    def initial_weights(self, train: Sequence[Example]) -> Arrays:
        return self.tag_set.initial_weights(example.labels for example in train)

    def instances(self, example: Example) -> list[Instance]:
        return [Instance((Sentence.of_words(example.words, self.tokenizer),))]

    def targets(self, example: Example, instances: list[Instance]) -> list[np.ndarray]:
        return [self.tag_set.targets(example.labels, instances[0].texts[0])]

    def loss(self, outputs: Array, targets: Array, weights: PyTree) -> Float[Array, ""]:
        return self.tag_set.loss(outputs, targets, weights)

    def decode(self, example: Example, outputs: Outputs, weights: Arrays) -> Example:
        scores = self._word_scores(example.words, outputs)
        return Example(example.words, self.tag_set.best_tags(scores, weights))

    def _word_scores(self, words: list[str], outputs: Outputs) -> WordScores:
        return outputs[0][Sentence.of_words(words, self.tokenizer).starts]

    @property
    def metric(self) -> str:
        return "span_f1" if self.tag_set.scheme else "accuracy"

    def count(self, truth: Example, predicted: Example) -> Counts:
        return count_labels(truth.labels, predicted.labels, self.tag_set.scheme)

    def score(self, counts: Counts) -> Assessment:
        return score_labels(counts, by_span=self.tag_set.scheme is not None)

    def parse(self, item: object, splitter: Tokenizer, where: str) -> SplitText:
        text = split_text(as_text(item, where), splitter)
        check_length(len(text.words), where)
        return text

    def predict(self, inputs: list[SplitText], run: Run[Example], weights: Arrays) -> list[Tagged]:
        outputs = iter(run([Example(text.words, []) for text in inputs if text.words]))
        return [
            self._tagged(text, next(outputs), weights) if text.words else Tagged([], [])
            for text in inputs
        ]

    def _tagged(self, text: SplitText, outputs: Outputs, weights: Arrays) -> Tagged:
        scores = self._word_scores(text.words, outputs)
        tagged = Tagged(text.words, self.tag_set.best_tags(scores, weights))
        tagged.spans = self.tag_set.spans(text, tagged.tags, scores, weights)
        return tagged

    def as_text(self, prediction: Tagged) -> str:
        return "".join(f"{token}\t{tag}\n" for token, tag in zip(*prediction, strict=True))

    def as_json(self, prediction: Tagged) -> dict[str, Any]:
        return prediction._asdict() | {"spans": [asdict(span) for span in prediction.spans]}


def _warn_of_hidden_spans(labels: Sequence[str]) -> None:
    by_token = "Scoring by token accuracy, and not span F1"
    if all(re.fullmatch(r"-?\d+(\.0+)?", label) for label in labels):
        log.warning(
            f"{by_token}, since the tags are integers. If they stand for tags that mark spans, "
            "name them in order, as in --tag-names O,B-PER,I-PER."
        )
    elif any(re.match(r"[BI]-", label) for label in labels):
        odd = ", ".join([label for label in labels if not is_span_tag(label)][:10])
        log.warning(f"{by_token}, since these mark no span: {odd}")
    elif "O" in labels or any(re.search(r"-[BI]$", label) for label in labels):
        log.warning(f"{by_token}. If the tags mark spans, write them as B-TYPE and I-TYPE.")


TASK = Tag
