"""CSV, TSV, and lines that begin or end with a label."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from bilm_jax.errors import BilmError
from bilm_jax.text.reader import MAX_LINE_CHARACTERS, Format
from bilm_jax.text.reading.table import SAMPLE_RECORDS, BadRowError, Origin, Record, Table

log = logging.getLogger(__name__)


class Layout(NamedTuple):
    format: Format
    """In `csv`, quotes may hold the delimiter or a line break. In `tsv`, a row is a line."""
    delimiter: str = " "
    title_lines: int = 0
    has_header: bool = False


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_delimited(origin: Origin, lines: Iterator[str], layout: Layout) -> Table:
    if title := " ".join(itertools.islice(lines, layout.title_lines)).strip():
        log.info(f"{origin.name}: leaving out the title {title[:80]!r}")
    rows = _rows(lines, layout, origin.name)
    header = filled(next(rows).cells) if layout.has_header else []
    first = list(itertools.islice(rows, SAMPLE_RECORDS))
    text_column = {"label-first": "2", "label-last": "1"}.get(layout.format)
    width = 2 if text_column else len(header) or usual_width(row.cells for row in first)
    # A column whose name is missing or repeated is known by its number.
    uses = Counter(name.lower() for name in header)
    names = enumerate(header or [""] * width, 1)
    columns = [name if name and uses[name.lower()] == 1 else str(i) for i, name in names]
    records = _records(itertools.chain(first, rows), columns, header, layout.delimiter)
    return Table(origin, records, columns, has_header=layout.has_header, text_column=text_column)


def filled(cells: list[str]) -> list[str]:
    """Without the empty cells at the end, which spreadsheets add."""
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def usual_width(rows: Iterable[list[str]]) -> int:
    widths = Counter(len(filled(cells)) for cells in rows if any(cells))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def split_tabs(line: str) -> list[str]:
    """Between tabs a quotation mark is text, unless a pair of them holds the whole cell."""
    return [unquoted(cell.strip()) for cell in line.split("\t")]


def unquoted(cell: str) -> str:
    quoted = cell.startswith('"') and re.fullmatch(r'"((?:[^"]|"")++)"', cell)
    return quoted[1].replace('""', '"') if quoted and quoted[1] == quoted[1].strip() else cell


def csv_rows(lines: Iterable[str], delimiter: str, *, strict: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))  # it has no other switch
    ended = (line + "\n" for line in lines)
    return csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _rows(lines: Iterator[str], layout: Layout, name: str) -> Iterator[Row]:
    number = first = layout.title_lines + 1
    if layout.format != "csv":
        split = {
            "tsv": split_tabs,
            "label-first": lambda line: line.strip().split(maxsplit=1),
            "label-last": lambda line: line.strip().rsplit(maxsplit=1),
        }[layout.format]
        yield from itertools.starmap(Row, enumerate(map(split, lines), first))
        return
    reader = csv_rows(lines, layout.delimiter, strict=True)
    try:
        for cells in reader:
            yield Row(number, [cell.strip() for cell in cells])
            number = first + reader.line_num
    except csv.Error as error:
        # Nobody can tell where such a row ends, so it cannot be skipped.
        raise BilmError(
            f"{name}, line {number}: its quotes do not close, or a cell is too long ({error})."
        ) from None


def _records(
    rows: Iterable[Row], columns: list[str], header: list[str], delimiter: str
) -> Iterator[Record]:
    width = len(columns)
    header = [name.lower() for name in header]
    for line, cells in rows:
        # Files that were joined with `cat` repeat their header.
        if header and all(a.lower() == b for a, b in zip([*cells, ""], header, strict=False)):
            continue
        if header[-2:] == ["label1", "gold_label"]:  # GLUE's SNLI has more labels on some rows
            del cells[width - 1 : -1]
        record = Record(line, dict(zip(columns, cells, strict=False)) if any(cells) else {})
        if any(cells[width:]) or (record.fields and len(cells) < width):
            remedy = ". A text with that in it needs quotes" if len(cells) > width else ""
            record.problem = BadRowError(
                f"expected {width} columns divided by {delimiter!r}, but found {len(cells)}: "
                f"{delimiter.join(cells)[:80]!r}{remedy}"
            )
        yield record
