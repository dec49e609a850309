"""Files that are already split into tokens: CoNLL-U, CoNLL and FASTA."""

import itertools
import re
from collections.abc import Iterable, Iterator

from bilm_jax.errors import BilmError
from bilm_jax.text.tables import Row
from bilm_jax.text.tokenizers import Tokens

_SENTENCES_COMPARED = 1000  # at a time, to tell comments from words in bounded memory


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
    for sentence in _sentences(conllu_rows(lines, name)):
        yield Tokens.of([row.cells[1] for row in sentence])


def read_conll(lines: Iterable[str], name: str) -> Iterator[Tokens]:
    """The word is in the first column or, if that counts the words, in the second."""
    stripped = enumerate(map(str.strip, lines), 1)
    rows = (Row(number, x.split("\t" if "\t" in x else None)) for number, x in stripped)
    sentences = _sentences(row for row in rows if row.cells[:1] != ["-DOCSTART-"])
    while block := list(itertools.islice(sentences, _SENTENCES_COMPARED)):
        joined = [row for sentence in block for row in (*sentence, Row(0, []))]
        for sentence in _sentences(without_comments(joined, by_word=True)):
            cells = [row.cells for row in sentence]
            counted = all(len(x) > 2 and x[0] == str(i) for i, x in enumerate(cells, 1))
            yield Tokens.of([x[counted].strip() for x in cells])


def without_comments(rows: list[Row], by_word: bool) -> list[Row]:
    """A comment starts with `#`, and stands before a sentence of words or before all rows of
    sentences. Such a row is kept if it is as wide as another and, where the `#` stands alone, ends
    as another does. In the Penn Treebank, the word `#` also has the tag `#`."""
    doubtful, at_start = set(), True
    for i, (_, cells) in enumerate(rows):
        if at_start and cells and cells[0].startswith("#"):
            doubtful.add(i)
        else:
            at_start = not cells and (at_start or by_word)
    others = [row.cells for i, row in enumerate(rows) if row.cells and i not in doubtful]
    widths, ends = set(map(len, others)), {cells[-1] for cells in others}

    def is_comment(cells: list[str]) -> bool:
        odd_end = cells[0].split()[0] == "#" and cells[-1] not in ends
        if by_word:
            return len(cells) not in widths or (odd_end and cells[-1] != "#")
        return odd_end

    return [row for i, row in enumerate(rows) if i not in doubtful or not is_comment(row.cells)]


def _sentences(rows: Iterable[Row]) -> Iterator[list[Row]]:
    groups = itertools.groupby(rows, lambda row: bool(row.cells))
    return (list(sentence) for has_words, sentence in groups if has_words)
