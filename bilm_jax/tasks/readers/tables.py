"""Tables of tagged words, and of classified texts."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from bilm_jax.errors import BilmError
from bilm_jax.io.paths import PathLike
from bilm_jax.tasks.raw_text import check_tokens
from bilm_jax.tasks.readers import labels as label_rules
from bilm_jax.tasks.readers.columns import Columns
from bilm_jax.tasks.readers.layouts import CONLLU, Table, cell_at, read_table
from bilm_jax.tasks.readers.offsets import OffsetRecords
from bilm_jax.text.tables import Row
from bilm_jax.text.tokenizers import Tokenizer

_SENTENCE_COLUMN = r"sent(ence)?[ _-]?(id|idx|index|no|num|number|#)?"


class Example(NamedTuple):
    words: list[str]
    labels: list[str]
    """One for each word, or one for the text."""


class SplitExample(Example):
    """Tagged words that the file held as raw text with character offsets."""


def read_labelled(
    paths: Sequence[PathLike],
    columns: Columns,
    tokenizer: Tokenizer,
    encoding: str = "utf-8",
    known: Collection[str] = (),
    tag_names: Sequence[str] = (),
) -> list[list[Example]]:
    """Reads a task's files, whose raw text `tokenizer` splits.

    Unless labels are `known`, the first file is for training. It settles the columns for any other
    that has no header.
    """
    parts = []
    settled: dict[int, tuple[int, int]] = {}
    for path in paths:
        offsets = OffsetRecords(columns, tokenizer)
        rewrite = offsets if columns.by_word else None
        table = read_table(path, encoding, columns.by_word, columns.is_header, rewrite)
        offsets.warn_of_cut_words(table.name)
        rows = table.filled_rows()
        texts, labels = _texts_and_labels(table, rows, columns, settled)
        if not columns.by_word:
            label_rules.refuse_several_labels(table, rows, texts, labels)
        if tag_names:
            labels = label_rules.named_tags(table, rows, labels, tag_names)
        labels = label_rules.unified(labels, known)
        if labels[0] not in known:
            columns.refuse_unknown_header(table, texts, labels)

        counts = Counter(labels)
        if columns.by_word:
            kind = SplitExample if offsets.found else Example
            examples = _sentences(table, texts, labels, kind)
        else:
            examples = _classified(table, texts, labels, tokenizer)
        if not known and not columns.by_word:
            label_rules.refuse_regression(table, counts)
        words, own = (" ".join(part)[:100] for part in examples[0])
        first = f"{words!r}, labelled {own!r}"
        label_rules.check_and_describe(table, len(examples), first, counts, known)
        parts.append(examples)
        known = known or set(labels)
    return parts


def cells_at(table: Table, row: Row, places: Sequence[int], width: int) -> list[str]:
    """Refuses a row that is too wide, or that has nothing in one of those columns."""
    cells = [cell_at(row, place) for place in places]
    if len(table.header) == width >= len(row.cells) and not all(cells):
        raise table.malformed(row, f"{table.column_name(places[cells.index('')])} is empty")
    if not all(cells) or len(row.cells) > width or (len(row.cells) < width and not table.header):
        *texts, label = (str(place + 1) for place in places)
        raise table.malformed(
            row,
            f"expected a text in column {' and '.join(texts)} and a label in column {label}, of "
            f"{width} divided by {table.delimiter!r} (a text with that in it needs quotes)",
        )
    return cells


def _texts_and_labels(
    table: Table, rows: list[Row], columns: Columns, settled: dict[int, tuple[int, int]]
) -> tuple[list[str], list[str]]:
    """`settled` has the columns that earlier files of each width used, and gains this file's."""
    is_prose = table.delimiter == " " and not columns.by_word
    width = 2 if is_prose else max(2, len(table.header or rows[0].cells))
    if table.header or width not in settled:
        places = columns.find(table, width)
        settled.setdefault(width, places)
        columns.warn_of_rivals(table, width, places)
    else:
        places = settled[width]
    if is_prose:  # the label is the first or the last word of a line, and the text is the rest
        cut = -1 if places[1] else 1
        rows = [Row(x.line, [" ".join(x.cells[:cut]), " ".join(x.cells[cut:])]) for x in rows]
    pairs = [cells_at(table, row, places, width) for row in rows]
    return [text for text, _ in pairs], [label for _, label in pairs]


def tokenized(table: Table, row: Row, text: str, tokenizer: Tokenizer) -> list[str]:
    tokens = tokenizer.tokenize(text)
    if not tokens:
        raise table.malformed(row, "the text has no token")
    check_tokens(tokens, table.where(row))
    return tokens


def _classified(
    table: Table, texts: list[str], labels: list[str], tokenizer: Tokenizer
) -> list[Example]:
    return [
        Example(tokenized(table, row, text, tokenizer), [label])
        for row, text, label in zip(table.filled_rows(), texts, labels, strict=True)
    ]


def _sentences(
    table: Table, words: list[str], tags: list[str], kind: type[Example]
) -> list[Example]:
    """A sentence ends at an empty row, or where a column of sentence numbers has a new one."""
    ids = [i for i, name in enumerate(table.header) if re.fullmatch(_SENTENCE_COLUMN, name)]
    examples = [kind([], [])]
    tagged = zip(words, tags, strict=True)
    current = ""
    for row in table.rows:
        number = (cell_at(row, ids[0]) if ids else "") or current
        if examples[-1].words and (not row.cells or number != current):
            examples.append(kind([], []))
        if row.cells:
            word, tag = next(tagged)
            examples[-1].words.append(word)
            examples[-1].labels.append(tag)
            check_tokens(examples[-1].words, table.where(row))
        current = number
    width = len(table.header or table.filled_rows()[0].cells)
    if len(examples) == 1 and width > 2 and not ids and table.header[:2] != CONLLU[:2]:
        raise BilmError(
            f"{table.name} does not say where sentences end. Put an empty row after each, or name "
            "the column of their numbers `sentence` in a header."
        )
    return [example for example in examples if example.words]
