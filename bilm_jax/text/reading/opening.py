"""Opens a file of any format as a table."""

import itertools
from collections.abc import Iterator
from typing import IO

from bilm_jax.errors import BilmError
from bilm_jax.text.reader import ReadOptions, all_lines, check_kept, peekable, read_lines
from bilm_jax.text.reading import conll, fasta, objects
from bilm_jax.text.reading.columns import Schema
from bilm_jax.text.reading.delimited import read_delimited
from bilm_jax.text.reading.detect import binary_format, detect
from bilm_jax.text.reading.table import Lines, Origin, Table

_LINE_READERS = {
    "jsonl": objects.read_json_lines,
    "conll": conll.read_conll,
    "conllu": conll.read_conllu,
    "fasta": fasta.read_fasta,
}


def table_of_file(file: IO[bytes], name: str, options: ReadOptions, schema: Schema) -> Table:
    if schema.is_kept and file.seekable():
        _refuse_too_many_lines(file, name, options)
    stream = peekable(file)
    format = options.input_format or binary_format(stream.peek(8))
    if format in ("parquet", "arrow"):
        from bilm_jax.text.reading.arrow import ArrowTable

        return ArrowTable(Origin(name, format, options.skip_bad_rows), file)
    return table_of_lines(read_lines(stream, name, options.encoding), name, options, schema)


def table_of_lines(
    blocks: Iterator[list[str]], name: str, options: ReadOptions, schema: Schema
) -> Table:
    head = next(blocks, [])
    blocks = itertools.chain([head], blocks)
    lines = itertools.chain.from_iterable(blocks)
    layout = detect(name, head, schema, options.input_format)
    origin = Origin(name, layout.format, options.skip_bad_rows)
    if layout.format == "text":
        return Lines(origin, blocks)
    if layout.format == "json":
        return objects.read_json(origin, all_lines(blocks, name))
    if layout.format in _LINE_READERS:
        return _LINE_READERS[layout.format](origin, lines)
    if layout.format in ("parquet", "arrow"):
        raise BilmError(f"{name} holds lines of text, and not {layout.format}.")
    return read_delimited(origin, lines, layout)


def _refuse_too_many_lines(file: IO[bytes], name: str, options: ReadOptions) -> None:
    """Counting lines takes a hundredth of the time and memory of making records of them."""
    stream = peekable(file)
    if not binary_format(stream.peek(8)):
        for count in itertools.accumulate(map(len, read_lines(stream, name, options.encoding))):
            check_kept(name, count, characters=0)
    file.seek(0)
