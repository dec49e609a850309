"""From a file's name and its start to its format. No other module guesses at one."""

import contextlib
import csv
import itertools
import re

from bilm_jax.errors import BilmError
from bilm_jax.text.reader import Format
from bilm_jax.text.reading.columns import Schema
from bilm_jax.text.reading.delimited import Layout, csv_rows, filled, usual_width
from bilm_jax.text.reading.table import SAMPLE_RECORDS

_SUFFIXES: dict[Format, str] = {
    "csv": r"\.csv",
    "tsv": r"\.tsv",
    "jsonl": r"\.(jsonl|jsonlines|ndjson)",
    "json": r"\.json",
    "conllu": r"\.conllu",
    "conll": r"[._]conll",
    "fasta": r"\.(fasta|fas|fa|faa|fna|ffn|frn|fsa|mpfa)",
}
_DELIMITERS = "\t,;|"
_HEADER_LINES = 4  # a title may stand above the header
_COMMON_NAMES = {"id", "idx", "index", "text", "sentence", "label", "word", "token", "tag", "count"}
_SAMPLE_WIDTH = 10_000  # characters of each line
_MOST = 0.6  # of the lines, so that a few bad rows do not change the format


def binary_format(head: bytes) -> Format | None:
    if head.startswith(b"PAR1") and not head[4:8].decode("latin-1").isprintable():
        return "parquet"
    return "arrow" if head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")) else None


def detect(name: str, head: list[str], schema: Schema, chosen: Format | None) -> Layout:
    """`head` is the file's first block of lines, and `chosen` is `--input-format`."""
    lines = list(itertools.islice(filter(str.strip, head), SAMPLE_RECORDS))
    format = chosen or _by_name_or_content(name, lines)
    if not lines:
        return Layout("text")
    if format not in (None, "csv", "tsv", "conll") or chosen == "conll":
        return Layout(format or "text")
    layout = _with_header(head, schema, format) or _without_header(name, head, schema, format)
    if layout.delimiter == "\t" or (chosen == "tsv" and layout.format == "csv"):
        is_quoted = chosen == "csv" or (not chosen and _has_quoted_breaks(head, layout))
        return layout._replace(format="csv" if is_quoted else "tsv", delimiter="\t")
    return layout


def _by_name_or_content(name: str, lines: list[str]) -> Format | None:
    ends = (
        x for x, end in _SUFFIXES.items() if re.search(rf"(?i){end}(\.(gz|bz2|xz|zst))?$", name)
    )
    named = next(ends, None)
    if named == "jsonl" and re.match(r"\s*\[\s*\{", "".join(lines[:2])):
        return "json"
    if named in ("jsonl", "conllu", "fasta", "csv") or not lines:
        return named
    if re.match(r'\s*\{\s*".*\}\s*$', lines[0]):
        return "jsonl"
    start = "\n".join(line[:_SAMPLE_WIDTH] for line in lines[:3])
    if re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:|\s*\[[\s\[]*".*"[\s\]]*[\],]\s*(\n|$)', start):
        return "json"
    if _is_fasta(lines):
        return "fasta"
    words = [line[:_SAMPLE_WIDTH].strip() for line in lines[:50] if not line.startswith("#")]
    if words and re.fullmatch(r"[\d.-]+(\t[^\t]*){9}", words[0]) and "\t_" in "".join(words):
        return "conllu"
    has_tags = _most(r"\s(O|[BIESLU]-\S+)$", words) and re.search(r"\s[BIS]-", str(words))
    has_documents = re.match(r"-DOCSTART-|#\s*begin document", lines[0])
    return "conll" if has_tags or has_documents else named


def _is_fasta(lines: list[str]) -> bool:
    """At least one line of letters must be too long for a word, so that a quoted reply is prose."""
    if not lines[0].lstrip().startswith((">", ";")):
        return False
    sequences = [line.strip() for line in lines if not line.lstrip().startswith((">", ";"))]
    are_letters = all(re.fullmatch(r"[A-Za-z*.-]+", line) for line in sequences)
    return are_letters and any(re.search(r"[A-Z]{10}|[A-Za-z]{30}", line) for line in sequences)


def _with_header(head: list[str], schema: Schema, format: Format | None) -> Layout | None:
    """A header has two names that are known, or one that the command is sure to want."""
    usual = {name for role in schema.roles for names in role.usual for name in names}
    chosen = {x.lower() for role in schema.roles for x in (*role.given_names, *role.stored)}
    chosen = {name for name in chosen if not name.isdecimal()}
    wanted = set(chosen)
    if not schema.by_word:  # or else any name may be a word
        wanted |= {"label"} if schema.label else usual
    if not schema.label:
        wanted.add("text")
    known = _COMMON_NAMES | usual | chosen
    is_table = format in ("csv", "tsv")
    candidates = (
        (i, line[:_SAMPLE_WIDTH]) for i, line in enumerate(head) if re.search(r"\w", line)
    )
    for rank, (above, line) in enumerate(itertools.islice(candidates, _HEADER_LINES)):
        # Where the file may be prose, the next line must look like a row too.
        below = next(filter(str.strip, head[above + 1 : above + _HEADER_LINES]), line)
        delimiters = [
            x for x in _DELIMITERS if is_table or schema.label or x in below or '"' in below
        ]
        rows = {x: _cells(line.lower(), x) for x in delimiters if x in line}
        if is_table and not rank:  # there may be only one column
            rows.setdefault("\t" if format == "tsv" else ",", _cells(line.lower(), ","))
        for delimiter, cells in rows.items():
            is_prose = not is_table and (rank or f"{delimiter} " in line or len(cells) < 2)
            names = chosen if any(map(str.isdecimal, cells)) else wanted
            if len(known.intersection(cells)) > 1 or (names.intersection(cells) and not is_prose):
                return Layout("csv", delimiter, above, has_header=True)
    return None


def _without_header(name: str, head: list[str], schema: Schema, format: Format | None) -> Layout:
    def is_title(line: str) -> bool:
        return not line.strip() or (line.startswith("# ") and "\t" not in line)

    lines = [
        line[:_SAMPLE_WIDTH]
        for line in itertools.islice(itertools.filterfalse(is_title, head), SAMPLE_RECORDS)
    ]
    if not lines:
        return Layout("text")
    has_labels = schema.label or (schema.row_pattern and _most(schema.row_pattern, lines))
    is_numbered = any(x.isdecimal() for x in schema.texts.given_names)
    has_tabs = sum("\t" in line.strip() for line in lines) >= len(lines) / 2
    if format == "conll":
        delimiter = " "
    elif has_labels or is_numbered or format:
        delimiter = "\t" if has_tabs else _delimiter(lines, format)
    elif has_tabs and (len(schema.texts.usual[0]) > 1 or _has_even_tabs(lines)):
        delimiter = "\t"
    else:
        return Layout("text")

    if format == "conll" or (schema.by_word and has_labels and delimiter in "\t "):
        return Layout("conll")
    # Where output answers input line by line, every line is a row.
    title_lines = len(list(itertools.takewhile(is_title, head))) if schema.label else 0
    if delimiter != " ":
        return Layout("csv", delimiter, title_lines)
    if schema.label:
        return Layout(_label_side(name, lines, schema), " ", title_lines)
    if format:  # it has one column
        return Layout(format, "\t" if format == "tsv" else ",")
    if has_labels:
        raise BilmError(
            f"{name} begins {lines[0][:80]!r}, and its lines may have labels, as in training. Pass "
            "--input-format label-first or label-last if so, and --input-format text if not."
        )
    return Layout("text")


def _delimiter(lines: list[str], format: Format | None) -> str:
    """Sentences have commas too. So the delimiter is the one that divides most rows evenly and
    leaves an outer column whose values repeat the most, as labels do."""
    values = {}
    for delimiter in _DELIMITERS:
        rows = [row for row in _loose_rows(lines, delimiter) if row]
        if sum(len(row) > 1 for row in rows) > _MOST * len(rows):
            values[delimiter] = min(len({row[side] for row in rows}) for side in (0, -1))
    if not format:
        values[" "] = len({line.split()[0] for line in lines if line.strip()})
    return min(values, key=values.__getitem__, default=" ")


def _label_side(name: str, lines: list[str], schema: Schema) -> Format:
    """Between spaces, the label is column 1 or 2, and the text is the other."""
    given = [role.given or "".join(role.stored) for role in schema.roles]
    if given[0] == "1" or given[1] == "2":
        return "label-last"
    firsts, lasts = ({line.split()[side] for line in lines if line.strip()} for side in (0, -1))
    if not any(given) and 1 < len(lasts) < len(firsts) and all(re.search(r"\w", x) for x in lasts):
        raise BilmError(
            f"{name} begins {lines[0][:80]!r}, and the label may be a line's first word or its "
            "last. Pass --label-column 1 for the first, or 2 for the last."
        )
    return "label-first"


def _has_even_tabs(lines: list[str]) -> bool:
    counts = {line.count("\t") if "\t" in line.strip() else 0 for line in lines}
    return len(lines) > 1 and len(counts) == 1


def _has_quoted_breaks(head: list[str], layout: Layout) -> bool:
    """Whether the rows are even only once quotes may hold tabs and line breaks."""
    lines = head[layout.title_lines :]
    if len({line.count("\t") for line in lines if line.strip()}) < 2:
        return False
    reader = csv_rows(lines, "\t", strict=True)
    rows: list[list[str]] = []
    try:
        rows.extend(cells for cells in reader if any(cells))
    except csv.Error:
        if reader.line_num < len(lines):  # the last row may go on in the next block
            return False
    has_breaks = any("\n" in cell or "\t" in cell for cells in rows for cell in cells)
    return has_breaks and min(map(len, rows)) >= max(2, usual_width(rows))


def _most(pattern: str, lines: list[str]) -> bool:
    """One line is no evidence, unless it has a tab."""
    matches = sum(re.search(pattern, line.strip()) is not None for line in lines)
    return matches > _MOST * len(lines) and (matches > 1 or "\t" in lines[0])


def _cells(line: str, delimiter: str) -> list[str]:
    return next(iter(_loose_rows([line], delimiter)), [])


def _loose_rows(lines: list[str], delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with contextlib.suppress(csv.Error):  # the rows above a broken one still tell the layout
        for cells in csv_rows(lines, delimiter, strict=False):
            rows.append(filled([cell.strip() for cell in cells]))
    return rows
