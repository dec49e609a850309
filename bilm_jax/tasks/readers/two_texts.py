"""Tables with two texts in each row."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bilm_jax.errors import BilmError
from bilm_jax.tasks.readers.columns import is_prose, place, refuse
from bilm_jax.tasks.readers.layouts import Table, cell_at, table_of
from bilm_jax.text.reader import ReadOptions, peekable, read_lines, read_whole


class TwoColumns(NamedTuple):
    usual: Sequence[tuple[str, str]]
    """The pairs of names that need no flag."""
    flag: str
    given: str | None
    """Two names or numbers, with a comma between them."""

    def chosen(self) -> list[str]:
        names = [name.strip().lower() for name in self.given.split(",")] if self.given else []
        if names and (len(set(names)) != 2 or len(names) != 2 or not all(names)):
            raise BilmError(f"{self.flag} must name two columns, as in {self.flag} first,second.")
        return names

    def is_header(self, cells: list[str]) -> bool:
        named = {name for name in self.chosen() if not name.isdecimal()}
        if named:
            return named <= set(cells)
        return any(set(pair) <= set(cells) for pair in self.usual)

    def find(self, table: Table, width: int, label: int | None = None) -> list[int]:
        """Without names that settle it, the texts are the only two columns that can be."""
        if chosen := self.chosen():
            found = [place(table, width, name, [], self.flag) for name in chosen]
            return [column for column in found if column is not None]
        for pair in self.usual:
            if set(pair) <= set(table.header):
                return [table.header.index(name) for name in pair]
        others = [column for column in range(width) if column != label]
        if len(others) > 2:
            others = [column for column in others if is_prose(table, column)]
        if len(others) != 2:
            remedy = f"Name them, as in {self.flag} first,second"
            refuse(table, "it is not clear which two columns hold the texts", remedy)
        return others


def read_text_lines(text: str, encoding: str) -> tuple[list[str], str]:
    """All lines of a file or, for `-`, of standard input, and its name."""
    if text != "-":
        return read_whole(text, encoding), text
    name = "standard input"
    return list(
        itertools.chain.from_iterable(read_lines(peekable(sys.stdin.buffer), name, encoding))
    ), name


def unlabelled_pairs(
    lines: list[str], name: str, usual: Sequence[tuple[str, str]], options: ReadOptions
) -> Iterator[tuple[str, str]]:
    """From a table with a header, JSON Lines, or lines that a tab divides."""
    given = None if options.text_field == ReadOptions.text_field else options.text_field
    columns = TwoColumns(usual, "--text-field", given)
    table = table_of(lines, name, by_word=False, is_header=columns.is_header)
    rows = [row for row in table.rows if row.cells]
    if not rows:
        return
    if not table.header and table.delimiter != "\t":
        names = " and ".join(map(repr, usual[0]))
        remedy = f"Put a tab between them, or add a header with {names}"
        refuse(table, "each line must have two texts", remedy)
    width = len(table.header) or max(len(row.cells) for row in rows)
    first, second = columns.find(table, width)
    for row in rows:
        if len(row.cells) > width or (len(row.cells) < width and not table.header):
            raise table.malformed(row, f"expected {width} columns")
        yield cell_at(row, first), cell_at(row, second)
