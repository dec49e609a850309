"""A labelled file in any of its layouts, as one kind of table."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from bilm_jax.errors import BilmError
from bilm_jax.io.paths import PathLike, locate
from bilm_jax.text import tables
from bilm_jax.text.reader import (
    MAX_KEPT_CHARACTERS,
    MAX_KEPT_LINES,
    peekable,
    read_lines,
    read_whole,
)
from bilm_jax.text.tables import Row
from bilm_jax.text.token_files import conllu_rows, without_comments
from bilm_jax.text.tokenizers import Tokens

CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]

_SAMPLE_LINES = 200

IsHeader = Callable[[list[str]], bool]
Rewrite = Callable[[dict[str, Any], str], dict[str, Any]]
"""Takes a JSON record, with its keys in lower case, and where it is."""


class Table(NamedTuple):
    name: str
    header: list[str]
    """In lower case. It is empty if the file has none."""
    rows: list[Row]
    """An empty row ends a sentence. A cell that was a JSON list is `Tokens`."""
    delimiter: str

    def filled_rows(self) -> list[Row]:
        if not (rows := [row for row in self.rows if row.cells]):
            raise BilmError(f"{self.name} has no examples.")
        return rows

    def column(self, place: int) -> list[str]:
        return [cell_at(row, place) for row in self.rows if row.cells]

    def column_name(self, place: int) -> str:
        return f"'{self.header[place]}'" if self.header else str(place + 1)

    def where(self, row: Row) -> str:
        return f"{self.name}, line {row.line}"

    def malformed(self, row: Row, problem: str) -> BilmError:
        shown = self.delimiter.join(row.cells)[:80]
        return BilmError(f"{self.where(row)}: {problem}: {shown!r}")


def cell_at(row: Row, place: int) -> str:
    """A row has no empty cells at its end."""
    return row.cells[place] if place < len(row.cells) else ""


def read_table(
    path: PathLike,
    encoding: str,
    by_word: bool,
    is_header: IsHeader,
    rewrite: Rewrite | None = None,
) -> Table:
    """`by_word` says that a row is a word, and not a sentence."""
    name = str(path)
    if re.search(r"\.jsonl(\.\w+)?$", name):
        # With their parse trees, which we drop, SNLI and MultiNLI are too large to read whole.
        with locate(path).open("rb") as file:
            lines = itertools.chain.from_iterable(read_lines(peekable(file), name, encoding))
            return _json_table(lines, name, by_word, rewrite)
    return table_of(read_whole(path, encoding), name, by_word, is_header, rewrite)


def table_of(
    lines: list[str], name: str, by_word: bool, is_header: IsHeader, rewrite: Rewrite | None = None
) -> Table:
    first = next((line for line in lines if line.strip() and not line.startswith("#")), "")
    if tables.is_json_lines(first, name):
        return _json_table(lines, name, by_word, rewrite)
    if by_word and re.match(r"[\d.-]+(\t.*?){9}", first[:10_000]):
        return Table(name, CONLLU, list(conllu_rows(lines, name)), "\t")
    start, delimiter = tables.find_header(lines, tables.DELIMITERS, is_header) or (0, "")
    # A sentence may have any words in it, so between spaces a header is the first line at most.
    if not start and (by_word or len(first.split()) == 2) and is_header(first.lower().split()):
        start = lines.index(first) + 1
        delimiter = " "
    header = tables.loose_cells(lines[start - 1].lower(), delimiter) if start else []
    lines = [""] * start + lines[start:]
    delimiter = delimiter or _delimiter(lines, by_word)
    rows = list(tables.split_rows(lines, delimiter, name))
    if delimiter == "\t" and not by_word and _has_quoted_breaks(rows, lines):
        rows = list(tables.split_rows(lines, delimiter, name, quoted_tabs=True))
    for _, cells in rows:  # files joined with `cat` repeat their header
        if cells[:1] == ["-DOCSTART-"] or [cell.lower() for cell in cells] == header:
            cells.clear()
    return Table(name, header, without_comments(rows, by_word), delimiter)


def _delimiter(lines: list[str], by_word: bool) -> str:
    filled = (line for line in lines if line.strip() and not line.startswith("# "))
    sample = list(itertools.islice(filled, _SAMPLE_LINES))
    if sum("\t" in line.strip() for line in sample) >= len(sample) / 2:
        return "\t"
    for delimiter in tables.DELIMITERS:
        if not by_word and tables.has_quoted_breaks(sample, delimiter):
            return delimiter
    for delimiter in tables.DELIMITERS[1:]:
        rows = [cells for line in sample if (cells := tables.loose_cells(line, delimiter))]
        if sum(len(cells) > 1 for cells in rows) > 0.7 * len(rows):
            # Sentences have commas too, so an outer column must repeat as well as first words do.
            distinct = min(len({cells[side] for cells in rows}) for side in (0, -1))
            if distinct <= len({line.split()[0] for line in sample}):
                return delimiter
    return " "


def _has_quoted_breaks(rows: list[Row], lines: list[str]) -> bool:
    is_uneven = len({len(row.cells) for row in rows if row.cells}) > 1
    return is_uneven and tables.has_quoted_breaks(lines, "\t")


def _json_table(lines: Iterable[str], name: str, by_word: bool, rewrite: Rewrite | None) -> Table:
    """For words, the columns are the fields that hold lists."""
    table = Table(name, [], [], ",")
    characters = 0
    for number, record in _records(lines, name):
        if rewrite:
            record = rewrite(record, f"{name}, line {number}")
        if by_word:
            record = {key: x for key, x in record.items() if isinstance(x, list)}
        if not table.header:
            table.header.extend(record)
        if by_word:
            words = itertools.zip_longest(*(record.get(key, [None]) for key in table.header))
            rows = [*(list(map(_cell, word)) for word in words), []]
        else:
            rows = [[_cell(record.get(key)) for key in table.header]]
        table.rows.extend(Row(number, cells) for cells in rows)
        characters += sum(len(cell) for cells in rows for cell in cells)
        if characters > MAX_KEPT_CHARACTERS:
            raise BilmError(f"{name} is over the limit of {MAX_KEPT_CHARACTERS:,} characters.")
    return table


def _records(lines: Iterable[str], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        if number > MAX_KEPT_LINES:
            raise BilmError(f"{name} is over the limit of {MAX_KEPT_LINES:,} lines.")
        if line.strip() and (record := tables.json_object(line, f"{name}, line {number}")):
            yield number, {k.lower(): x for k, x in record.items() if not _is_parse_tree(k)}


def _is_parse_tree(field: str) -> bool:
    return field.startswith("sentence") and field.endswith("_parse")


def _cell(value: object) -> str:
    if isinstance(value, list):
        return Tokens.of([cell for cell in map(_scalar, value) if cell])
    return _scalar(value)


def _scalar(value: object) -> str:
    if isinstance(value, str):
        return tables.whole_characters(value).strip()
    return json.dumps(value) if isinstance(value, int | float) else ""
