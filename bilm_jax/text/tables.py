"""Rows of CSV, TSV and JSON Lines."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from bilm_jax.errors import BilmError

DELIMITERS = "\t,;|"
_HEADER_ROWS = 4  # a title may stand above the header


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Without the spaces around each, or empty ones at the end."""


def split_rows(
    lines: Iterable[str], delimiter: str, name: str, quoted_tabs: bool = False
) -> Iterator[Row]:
    """A space stands for any whitespace. Between tabs, a quotation mark is usually text, so quotes
    hold a tab or a line break only if `quoted_tabs`."""
    if delimiter in "\t " and not quoted_tabs:
        for number, line in enumerate(lines, 1):
            cells = line.split() if delimiter == " " else map(_unquoted, line.split("\t"))
            yield _row(number, cells)
        return
    reader, number = csv.reader((x + "\n" for x in lines), delimiter=delimiter, strict=True), 1
    try:
        for cells in reader:
            yield _row(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise BilmError(
            f"{name}, line {number}: its quotes do not close, or a cell is too long ({error})."
        ) from None


def has_quoted_breaks(lines: Sequence[str], delimiter: str) -> bool:
    """Whether the lines are an even table only once quotes may hold line breaks and delimiters, as
    spreadsheets write them. The last row may be cut short."""
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, strict=True)
    rows = []
    try:
        for cells in reader:
            rows.append(cells)
    except csv.Error:
        if reader.line_num < len(lines):
            return False
    widths = {len(cells) for cells in rows if any(cells)}
    has_breaks = any("\n" in cell or "\t" in cell for cells in rows for cell in cells)
    plain_widths = {line.count(delimiter) + 1 for line in lines if line.strip()}
    return has_breaks and len(widths) == 1 and min(widths) > 1 and len(plain_widths) > 1


def loose_cells(line: str, delimiter: str) -> list[str]:
    """The first cells of one line, whatever is wrong with it."""
    cells = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
    return _row(0, line.split() if delimiter == " " else cells).cells


def find_header(
    lines: Sequence[str], delimiters: str, is_header: Callable[[list[str]], bool]
) -> tuple[int, str] | None:
    """Returns the header's line number and its delimiter. `is_header` gets lower-cased cells."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if re.search(r"\w", line))
    for _, (number, line) in zip(range(_HEADER_ROWS), filled, strict=False):
        for delimiter in delimiters:
            if is_header(loose_cells(line.lower(), delimiter)):
                return number, delimiter
    return None


def is_json_lines(first_line: str, name: str) -> bool:
    """Refuses JSON in any other layout, which would otherwise pass for prose."""
    if re.match(r'\s*\{\s*".*\}\s*$', first_line) or re.search(r"\.(jsonl|ndjson)(\.\w+)?$", name):
        return True
    whole = r'\s*(\[\s*\{\s*"|\[[\s\[]*".*"[\s\]]*\],?\s*$|[\[{][\s{]*$)'
    if re.match(r"\s*[\[{]" if re.search(r"(?i)\.json(\.\w+)?$", name) else whole, first_line):
        raise BilmError(
            f"{name} is a JSON document, and only JSON Lines is read: one object a line. For an "
            "array of objects, `jq -c '.[]'` makes that."
        )
    return False


def json_object(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise BilmError(f"{where}: not valid JSON: {problem}.") from None
    if not isinstance(record, dict):
        raise BilmError(f"{where}: not a JSON object. JSON Lines has one on each line.")
    return record


def whole_characters(text: str) -> str:
    """A JSON escape can spell half an emoji, which UTF-8 cannot hold."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def _row(line: int, cells: Iterable[str]) -> Row:
    row = Row(line, [cell.strip() for cell in cells])
    while row.cells and not row.cells[-1]:
        row.cells.pop()
    return row


def _unquoted(cell: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")++)"', cell)
    return quoted[1].replace('""', '"') if quoted and quoted[1] == quoted[1].strip() else cell
