"""Files that are already split into tokens: CoNLL-U, CoNLL and FASTA."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from bilm_jax.errors import BilmError
from bilm_jax.text.tables import Row
from bilm_jax.text.tokenizers import Tokens


def conllu_rows(lines: Iterable[str], name: str) -> Iterator[Row]:
    """Yields each word's ten cells, and an empty row for a blank line. Comments, multiword ranges
    and empty nodes are left out."""
    for number, line in enumerate(lines, 1):
        cells = line.strip().split("\t") if line.strip() else []
        if line.startswith("#"):
            continue
        if cells and (len(cells) != 10 or not re.fullmatch(r"\d+([-.]\d+)?", cells[0])):
            raise BilmError(
                f"{name}, line {number}: expected CoNLL-U's ten columns, divided by tabs: "
                f"{line[:80]!r}"
            )
        if not cells or cells[0].isdecimal():
            yield Row(number, cells)


def read_conllu(lines: Iterable[str], name: str) -> Iterator[Tokens]:
    for is_sentence, rows in itertools.groupby(conllu_rows(lines, name), lambda x: bool(x.cells)):
        if is_sentence:
            yield Tokens.of([row.cells[1] for row in rows])


def read_conll(lines: Iterable[str], name: str) -> Iterator[Tokens]:
    """The word is in the first column or, if that counts the words, in the second."""
    for _, sentence in itertools.groupby(map(str.strip, lines), bool):
        rows = [x.split("\t" if "\t" in x else None) for x in sentence if x]
        while rows and rows[0][0].split()[0] in ("#", "-DOCSTART-") and not _is_hash_sign(rows):
            del rows[0]
        counted = all(len(row) > 2 and row[0] == str(i) for i, row in enumerate(rows, 1))
        if rows:
            yield Tokens.of([row[counted].strip() for row in rows])


def read_fasta(lines: Iterable[str], name: str) -> Iterator[Tokens]:
    """A residue is a token. A sequence's id is the first word of its header."""
    header, residues = None, list[str]()
    for number, line in enumerate(itertools.chain(lines, ">"), 1):
        if line.startswith(">"):
            if header is not None:
                yield Tokens.of(residues, "".join(header.split()[:1]))
            header, residues = line[1:], []
        elif line.strip() and not line.startswith(";"):
            if header is None:
                raise BilmError(f"{name}, line {number}: in FASTA, a line with > comes first.")
            residues += "".join(line.split())


READERS: dict[str, Callable[[Iterable[str], str], Iterator[Tokens]]] = {
    "conllu": read_conllu,
    "conll": read_conll,
    "fasta": read_fasta,
    "fa": read_fasta,
}


def _is_hash_sign(rows: list[list[str]]) -> bool:
    """Whether the first row is the word `#` with a tag, and not a comment."""
    first = rows[0]
    is_tag = len(first) == 1 or first[-1] == "#" or first[-1][:2].isupper()
    return first[0] == "#" and len(first) == len(rows[-1]) and is_tag
