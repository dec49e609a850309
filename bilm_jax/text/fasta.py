"""FASTA files, whose sequences are sentences of residues."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence

from bilm_jax.errors import BilmError
from bilm_jax.text.tokenizers import Tokens

SUFFIXES = ("fasta", "fas", "fa", "faa", "fna", "ffn", "frn", "fsa", "mpfa")
_GAPS = str.maketrans("", "", "-.")

log = logging.getLogger(__name__)


def is_fasta(head: Sequence[str]) -> bool:
    """Whether a file's first lines are headers that are each followed by unbroken letters. At
    least one line of those must be too long for a word, so that a quoted reply stays prose."""
    lines = [line.strip() for line in head if line.strip() and not line.startswith(";")]
    sequences = [line for line in lines if not line.startswith(">")]
    return (
        bool(lines and lines[0].startswith(">"))
        and all(re.fullmatch(r"[A-Za-z*.-]+", line) for line in sequences)
        and any(re.search(r"[A-Z]{10}|[A-Za-z]{30}", line) for line in sequences)
    )


def read_fasta(lines: Iterable[str], name: str) -> Iterator[Tokens]:
    """A residue is a token, in upper case. An alignment's gaps and a final stop, `*`, are not
    residues. A sequence's id is the first word of its header."""
    has_warned = False
    for header, written in _sequences(lines, name):
        residues = written.upper().translate(_GAPS).rstrip("*")
        if residues != written and not has_warned:
            log.warning(
                f"{name}: sequences are read in upper case, without gaps (- and .) and without a "
                f"final *. The first that this changes is {header[:60]!r}."
            )
            has_warned = True
        yield Tokens.of(list(residues), "".join(header.split()[:1]))


def _sequences(lines: Iterable[str], name: str) -> Iterator[tuple[str, str]]:
    header = None
    pieces: list[str] = []
    for number, line in enumerate(itertools.chain(map(str.strip, lines), ">"), 1):
        if line.startswith(">"):
            if header is not None:
                yield header, "".join(pieces)
            header = line[1:]
            pieces = []
        elif line and not line.startswith(";"):
            if header is None:
                raise BilmError(f"{name}, line {number}: in FASTA, a line with > comes first.")
            pieces += line.split()
