"""A labelled file in any of its layouts, as one kind of table."""

import itertools
import json
import re
from collections.abc import Callable
from typing import NamedTuple

from bilm_jax.errors import BilmError
from bilm_jax.io.paths import PathLike
from bilm_jax.text import tables
from bilm_jax.text.reader import read_whole
from bilm_jax.text.tables import Row
from bilm_jax.text.token_files import conllu_rows, without_comments

_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]


class Table(NamedTuple):
    name: str
    header: list[str]
    """In lower case. It is empty if the file has none."""
    rows: list[Row]
    """An empty row ends a sentence."""
    delimiter: str

    def malformed(self, row: Row, problem: str) -> BilmError:
        shown = self.delimiter.join(row.cells)[:80]
        return BilmError(f"{self.name}, line {row.line}: {problem}: {shown!r}")


def read_table(
    path: PathLike, encoding: str, by_word: bool, is_header: Callable[[list[str]], bool]
) -> Table:
    """`by_word` says that a row is a word, and not a sentence."""
    lines, name = read_whole(path, encoding), str(path)
    first = next((line for line in lines if line.strip() and not line.startswith("#")), "")
    if tables.is_json_lines(first, name):
        return _json_table(lines, name, by_word)
    if by_word and re.match(r"[\d.-]+(\t.*?){9}", first[:10_000]):
        return Table(name, _CONLLU, list(conllu_rows(lines, name)), "\t")
    start, delimiter = tables.find_header(lines, tables.DELIMITERS, is_header) or (0, "")
    # A sentence may have any words in it, so between spaces a header is the first line at most.
    if not start and (by_word or len(first.split()) == 2) and is_header(first.lower().split()):
        start, delimiter = lines.index(first) + 1, " "
    header = tables.loose_cells(lines[start - 1].lower(), delimiter) if start else []
    lines[:start], delimiter = [""] * start, delimiter or _delimiter(lines)
    rows = list(tables.split_rows(lines, delimiter, name))
    if delimiter == "\t" and not by_word and len(_widths(rows)) > 1:
        # A spreadsheet writes a text with a tab or a line break in it between quotes.
        try:
            quoted = list(tables.split_rows(lines, delimiter, name, quoted_tabs=True))
        except BilmError:
            quoted = rows
        rows = quoted if len(_widths(quoted)) == 1 else rows
    for _, cells in rows:  # files joined with `cat` repeat their header
        if cells[:1] == ["-DOCSTART-"] or [cell.lower() for cell in cells] == header:
            cells.clear()
    return Table(name, header, without_comments(rows, by_word), delimiter)


def _delimiter(lines: list[str]) -> str:
    sample = list(itertools.islice((x for x in lines if x.strip() and x[:2] != "# "), 200))
    if sum("\t" in line.strip() for line in sample) >= len(sample) / 2:
        return "\t"
    for delimiter in tables.DELIMITERS[1:]:
        rows = [cells for line in sample if (cells := tables.loose_cells(line, delimiter))]
        if sum(len(cells) > 1 for cells in rows) > 0.7 * len(rows):
            # Sentences have commas too, so an outer column must repeat as well as first words do.
            distinct = min(len({cells[side] for cells in rows}) for side in (0, -1))
            if distinct <= len({line.split()[0] for line in sample}):
                return delimiter
    return " "


def _widths(rows: list[Row]) -> set[int]:
    return {len(row.cells) for row in rows} - {0}


def _json_table(lines: list[str], name: str, by_word: bool) -> Table:
    """For words, the columns are the fields that hold lists."""

    def cell(x: object) -> str:
        text = x if isinstance(x, str) else json.dumps(x) if isinstance(x, int | float) else ""
        return tables.whole_characters(text).strip()

    table = Table(name, [], [], ",")
    for number, line in enumerate(lines, 1):
        record = tables.json_object(line, f"{name}, line {number}") if line.strip() else {}
        fields = {k.lower(): x for k, x in record.items() if isinstance(x, list) or not by_word}
        table.header.extend(() if table.header else fields)
        if record and by_word:
            words = itertools.zip_longest(*(fields.get(key, [None]) for key in table.header))
            rows = [*(list(map(cell, word)) for word in words), []]
        else:
            rows = [[cell(fields.get(key)) for key in table.header if record]]
        table.rows.extend(Row(number, cells) for cells in rows)
    return table
