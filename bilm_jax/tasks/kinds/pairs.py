"""`pairs`: one label for two texts, each of which is read in the light of the other."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from bilm_jax.errors import BilmError
from bilm_jax.io.paths import PathLike
from bilm_jax.model.encoder import Affine
from bilm_jax.model.weights import WeightSource
from bilm_jax.tasks.batches import Instance, Sentence
from bilm_jax.tasks.kinds.classify import OneLabel
from bilm_jax.tasks.layers.attention import MATCH_FLAGS, Comparison, with_matches
from bilm_jax.tasks.layers.bilstm import pooled
from bilm_jax.tasks.layers.forward import Forward
from bilm_jax.tasks.layers.text_encoder import TextEncoder
from bilm_jax.tasks.raw_text import as_two_texts, check_tokens
from bilm_jax.tasks.readers import labels as label_rules
from bilm_jax.tasks.readers.columns import LABEL_NAMES, PAIR_NAMES, Columns, place, refuse
from bilm_jax.tasks.readers.layouts import Table, cell_at, read_table
from bilm_jax.tasks.readers.tables import cells_at, tokenized
from bilm_jax.tasks.readers.two_texts import TwoColumns, read_text_lines, unlabelled_pairs
from bilm_jax.tasks.spec import TaskSpec
from bilm_jax.tasks.task import Batch, Reading
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.tables import Row
from bilm_jax.text.tokenizers import Tokenizer

# The last four are SNLI's, Quora's, MRPC's and SICK's.
_LABEL_NAMES = [*LABEL_NAMES[False], "gold_label", "is_duplicate", "quality", "entailment_judgment"]

log = logging.getLogger(__name__)


class Pair(NamedTuple):
    first: list[str]
    second: list[str]
    labels: list[str]


class PairClassifier(nnx.Module):
    def __init__(self, source: WeightSource, spec: TaskSpec) -> None:
        self.encoder = TextEncoder(source, spec, MATCH_FLAGS)
        self.comparison = Comparison(source, self.encoder.dim, spec.cells)
        dim = self.comparison.dim
        self.hidden = Affine(source, "task.hidden", 4 * dim, dim)
        self.output = Affine(source, "task.output", dim, len(spec.labels))

    def __call__(self, batch: Batch, forward: Forward) -> Float[Array, "rows labels"]:
        first, second = ((self.encoder(text, forward), text.mask) for text in batch.texts)
        summaries = [
            pooled(self.comparison(x, mask, other, other_mask, forward), mask)
            for (x, mask), (other, other_mask) in [(first, second), (second, first)]
        ]
        features = forward.dropout(jnp.concatenate(summaries, axis=-1))
        return forward.affine(self.output, jax.nn.relu(forward.affine(self.hidden, features)))


class Pairs(OneLabel[Pair]):
    epochs = 3
    cells = 64
    splitter = "words"

    @classmethod
    def read(cls, paths: Sequence[PathLike], reading: Reading) -> list[list[Pair]]:
        splitter = cls.word_splitter(reading.tokenizer, reading.splitter)
        known = set(reading.known_labels)
        parts = []
        for path in paths:
            parts.append(_read_pairs(path, reading, splitter, known))
            known = known or {pair.labels[0] for pair in parts[0]}
        return parts

    def network(self, source: WeightSource) -> PairClassifier:
        return PairClassifier(source, self.spec)

    def instances(self, example: Pair) -> list[Instance]:
        first = Sentence.of_tokens(example.first)
        second = Sentence.of_tokens(example.second)
        return [Instance(with_matches(first, second))]

    @classmethod
    def read_inputs(cls, text: str, options: ReadOptions) -> Iterator[tuple[str, str]]:
        return unlabelled_pairs(*read_text_lines(text, options.encoding), PAIR_NAMES, options)

    def parse(self, item: object, splitter: Tokenizer, where: str) -> Pair | None:
        first, second = map(splitter.tokenize, as_two_texts(item, where, "first, second"))
        check_tokens(max(first, second, key=len), where)
        return Pair(first, second, []) if first and second else None


def _read_pairs(
    path: PathLike, reading: Reading, splitter: Tokenizer, known: Collection[str]
) -> list[Pair]:
    chosen = Columns.of(False, reading.text_column, reading.label_column)
    texts = TwoColumns(PAIR_NAMES, "--text-column", chosen.text)
    named = chosen.label and not chosen.label.isdecimal()
    label_names = {str(chosen.label).lower()} if named else set(_LABEL_NAMES[:1])

    def is_header(cells: list[str]) -> bool:
        return len(cells) > 2 and (texts.is_header(cells) or not label_names.isdisjoint(cells))

    table = read_table(path, reading.encoding, by_word=False, is_header=is_header)
    width = len(table.header or table.filled_rows()[0].cells)
    if width < 3 or table.delimiter == " ":
        refuse(table, "it does not have two texts and a label", "--task classify reads one text")
    label = _label_place(table, width, chosen.label)
    places = [*texts.find(table, width, label), label]
    if len(set(places)) < 3:
        refuse(table, "one column cannot be two of the texts and the label")

    rows = _labelled_rows(table, label)
    cells = (cells_at(table, row, places, width) for row in rows)
    firsts, seconds, labels = map(list, zip(*cells, strict=True))
    label_rules.refuse_several_labels(table, rows, firsts, labels)
    labels = label_rules.unified(labels, known)
    if labels[0] not in known:
        chosen.refuse_unknown_header(table, firsts, labels)
    if not known:
        label_rules.refuse_regression(table, Counter(labels))
    shown = f"{firsts[0][:100]!r} and {seconds[0][:100]!r}, labelled {labels[0]!r}"
    label_rules.check_and_describe(table, len(rows), shown, Counter(labels), known)
    return [
        Pair(tokenized(table, row, first, splitter), tokenized(table, row, second, splitter), [own])
        for row, first, second, own in zip(rows, firsts, seconds, labels, strict=True)
    ]


def _label_place(table: Table, width: int, given: str | None) -> int:
    """Without a name, the labels are the one of three columns that has the fewest values."""
    if (label := place(table, width, given, _LABEL_NAMES, "--label-column")) is not None:
        return label
    values = [len(set(table.column(i))) for i in range(width)]
    if width > 3 or values.count(min(values)) > 1:
        refuse(table, "it is not clear which column holds the labels")
    return values.index(min(values))


def _labelled_rows(table: Table, label: int) -> list[Row]:
    """Where annotators did not agree, SNLI has the label `-`, and its copy on the Hub has -1."""
    rows = table.filled_rows()
    unlabelled = {"-", "-1"} if "premise" in table.header and "2" in table.column(label) else {"-"}
    kept = [row for row in rows if cell_at(row, label) not in unlabelled]
    if not kept:
        raise BilmError(f"{table.name} has no examples with a label.")
    if len(kept) < len(rows):
        log.info(f"{table.name}: skipping {len(rows) - len(kept):,} pairs with no agreed label")
    return kept


TASK = Pairs
