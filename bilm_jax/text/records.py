"""A file's texts: its lines, its sentences of tokens, or one field of its JSON Lines or CSV."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO

from bilm_jax.errors import BilmError
from bilm_jax.text import fasta, tables
from bilm_jax.text.reader import ReadOptions, read_lines
from bilm_jax.text.token_files import READERS
from bilm_jax.text.tokenizers import Tokens

_RECORDS_AT_ONCE, _SAMPLE_LINES = 1_000, 200


def read_records(file: IO[bytes], name: str, options: ReadOptions) -> Iterator[list[str]]:
    """Yields blocks of texts."""
    blocks = read_lines(file, name, options.encoding)
    head, field = next(blocks, []), options.text_field
    blocks = itertools.chain([head], blocks)
    lines = itertools.chain.from_iterable(blocks)
    texts: Iterator[str]
    if suffix := re.search(rf"\.({'|'.join(READERS)})(\.(gz|bz2|xz|zst))?$", name.lower()):
        texts = READERS[suffix[1]](lines, name)
    elif fasta.is_fasta(head[:_SAMPLE_LINES]):
        texts = fasta.read_fasta(lines, name)
    elif tables.is_json_lines(next(filter(str.strip, head), ""), name):
        texts = _json_field(lines, name, field)
    elif layout := _table_layout(head[:_SAMPLE_LINES], name, field):
        header, delimiter = layout
        quoted_tabs = tables.has_quoted_breaks(head[header:], "\t")
        texts = _column(lines, name, field, header, delimiter, quoted_tabs)
    else:
        return blocks
    return iter(lambda: list(itertools.islice(texts, _RECORDS_AT_ONCE)), [])


def _json_field(lines: Iterable[str], name: str, field: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        where = f"{name}, line {number}"
        record = tables.json_object(line, where) if line.strip() else {field: ""}
        if isinstance(text := record.get(field), str):
            yield tables.whole_characters(text)
        elif isinstance(text, list) and all(isinstance(token, str) for token in text):
            yield Tokens.of(list(map(tables.whole_characters, text)))
        else:
            raise BilmError(
                f"{where}: no text in the field '{field}'. Its fields are: "
                f"{', '.join(record)[:200]}. Name the field with --text-field."
            )


def _table_layout(head: list[str], name: str, field: str) -> tuple[int, str] | None:
    """Returns the header's line, or 0 if there is none, and the delimiter."""
    if not (suffix := re.search(r"(?i)\.([ct])sv(\.\w+)?$", name)):
        # Under any other name, only a first line of bare column names makes a table.
        if not re.fullmatch(r'[\w"#.-]*([\t,;|][\w"#.-]*)+', "".join(head[:1])[:10_000]):
            return None
        head = head[:1]
    for width in (2, 1) if suffix else (2,):

        def is_header(cells: list[str], width: int = width) -> bool:
            return len(cells) >= width and field.lower() in cells

        delimiters = ("\t" if suffix and suffix[1] in "tT" else ",") + tables.DELIMITERS
        if not field.isdecimal() and (header := tables.find_header(head, delimiters, is_header)):
            return header
    filled = list(filter(str.strip, head)) if suffix else []
    for delimiter in tables.DELIMITERS:
        divides_most = sum(delimiter in line for line in filled) > 0.7 * len(filled)
        if divides_most or tables.has_quoted_breaks(filled, delimiter):
            if re.fullmatch(r"[1-9]\d{0,3}", field):
                return 0, delimiter
            raise BilmError(
                f"{name} is a table with no column '{field}'; it begins {filled[0][:80]!r}. Give "
                "--text-field the column's name, or its number if there is no header. If it is "
                "plain text, rename it."
            )
    return None


def _column(
    lines: Iterator[str], name: str, field: str, header: int, delimiter: str, quoted_tabs: bool
) -> Iterator[str]:
    above = list(itertools.islice(lines, header))
    names = tables.loose_cells(above[-1].lower(), delimiter) if header else []
    column = names.index(field.lower()) if header else int(field) - 1
    rows = tables.split_rows(itertools.chain([""] * header, lines), delimiter, name, quoted_tabs)
    width = len(names)
    for number, cells in itertools.islice(rows, header, None):
        width = width or len(cells)
        if len(cells) > width or 0 < width <= column:
            raise BilmError(
                f"{name}, line {number}: expected the text in column {column + 1} of {width}, but "
                f"the row has {len(cells)}. A text with the delimiter in it needs quotes."
            )
        yield "".join(cells[column : column + 1])
