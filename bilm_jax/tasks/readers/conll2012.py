"""Semantic roles and coreference in CoNLL-2012's columns, and roles in PropBank's.

Both begin with the document, the part or sentence, the word's number, the word, its tag, its parse,
its lemma and its roleset. CoNLL-2012 goes on with a sense, a speaker and a named entity. Then comes
a column for each predicate and, in CoNLL-2012, one for coreference.
"""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from bilm_jax.errors import BilmError
from bilm_jax.tasks.raw_text import check_tokens
from bilm_jax.tasks.readers.documents import Document, DocumentBuilder
from bilm_jax.tasks.schemes import WordSpan
from bilm_jax.tasks.scorers.roles import PREDICATE
from bilm_jax.text.tables import Row

_WORD = 3
_PROPBANK_COLUMNS = 8
_CONLL_COLUMNS = 11

log = logging.getLogger(__name__)


class Propositions(NamedTuple):
    words: list[str]
    predicates: list[tuple[int, int]]
    """The start and the end of each, in words."""
    phrases: list[list[WordSpan]]
    """For each predicate, its arguments and itself."""


def read_propositions(lines: Iterable[str], name: str) -> list[Propositions]:
    sentences = []
    headless = []
    for rows in _sentences(_rows(lines)):
        sentence = Propositions([_word(row, name) for row in rows], [], [])
        check_tokens(sentence.words, f"{name}, line {rows[0].line}")
        for column in _predicate_columns(rows, name):
            phrases = bracketed_phrases(rows, column, name)
            if own := [x for x in phrases if x.label == PREDICATE]:
                sentence.predicates.append((own[0].start, own[0].end))
                sentence.phrases.append(phrases)
            else:
                headless.append(rows[0].line)
        sentences.append(sentence)
    if headless:
        log.warning(
            f"{name}: {len(headless):,} columns of roles mark no predicate with (V*), and are left "
            f"out. The first is at line {headless[0]}."
        )
    return sentences


def bracketed_phrases(rows: Sequence[Row], column: int, name: str) -> list[WordSpan]:
    """Reads `(ARG0*`, `*` and `*)`. The phrases are in the order in which they open."""
    phrases: list[WordSpan] = []
    unclosed = []
    for position, (line, cells) in enumerate(rows):
        cell = re.fullmatch(r"((?:\([^()*]+)*)\*((?:[^()*]*\))*)", cells[column])
        if not cell:
            problem = f"column {column + 1} must mark roles as (ARG0*, * or *)"
            raise BilmError(f"{name}, line {line}: {problem}, but has {cells[column][:40]!r}.")
        for label in cell[1].split("(")[1:]:
            unclosed.append(len(phrases))
            phrases.append(WordSpan(position, position, label))
        for _ in range(cell[2].count(")")):
            if not unclosed:
                raise BilmError(f"{name}, line {line}: column {column + 1} closes no open role.")
            closed = unclosed.pop()
            phrases[closed] = phrases[closed]._replace(end=position + 1)
    if unclosed:
        line = rows[phrases[unclosed[0]].start].line
        raise BilmError(f"{name}, line {line}: the role in column {column + 1} never closes.")
    return phrases


def read_conll_documents(lines: Iterable[str], name: str) -> list[Document]:
    """A document ends at `#begin document` or `#end document`."""
    documents = []
    for is_edge, rows in itertools.groupby(_rows(lines), _is_document_edge):
        if is_edge:
            continue
        builder = DocumentBuilder(name)
        for sentence in _sentences(rows):
            for row in sentence:
                _add_word(builder, row, name)
            builder.end_sentence()
        documents += builder.finish()
    return documents


def _add_word(builder: DocumentBuilder, row: Row, name: str) -> None:
    word = _word(row, name)
    # Where a word starts or ends no mention, LitBank leaves the last column empty.
    cell = row.cells[-1] if len(row.cells) > _WORD + 1 else "-"
    if not re.fullmatch(r"[-_*]|((\(\d+\)?|\d+\))\|?)++", cell):
        problem = "the last column must mark mentions as (1, 1), (1) or -"
        raise BilmError(f"{name}, line {row.line}: {problem}, but has {cell[:40]!r}.")
    brackets = re.findall(r"(\(?)(\d+)(\)?)", cell)
    builder.add(word, [(bool(left), x, bool(right)) for left, x, right in brackets], row.line)


def _rows(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        line = line.strip()
        # Between tabs, a word may have a space in it.
        cells = line.split("\t") if line.count("\t") > _WORD else line.split()
        yield Row(number, [cell.strip() for cell in cells])


def _is_document_edge(row: Row) -> bool:
    return re.match(r"#\s*(begin|end) document", " ".join(row.cells[:3])) is not None


def _sentences(rows: Iterable[Row]) -> Iterator[list[Row]]:
    def is_word(row: Row) -> bool:
        return bool(row.cells) and not row.cells[0].startswith("#")

    return (list(sentence) for has_words, sentence in itertools.groupby(rows, is_word) if has_words)


def _word(row: Row, name: str) -> str:
    where = f"{name}, line {row.line}"
    if len(row.cells) <= _WORD or not row.cells[_WORD - 1].isdecimal() or not row.cells[_WORD]:
        raise BilmError(
            f"{where}: expected CoNLL-2012's columns, of which the third is the word's number and "
            f"the fourth the word: {' '.join(row.cells)[:80]!r}"
        )
    if row.cells[_WORD] == "[WORD]":
        raise BilmError(f"{where}: this is a skeleton, with no words. Fill them in first.")
    return row.cells[_WORD]


def _predicate_columns(rows: list[Row], name: str) -> range:
    first = rows[0]
    width = len(first.cells)
    for row in rows:
        if len(row.cells) != width or width < _PROPBANK_COLUMNS:
            expected = max(width, _PROPBANK_COLUMNS)
            raise BilmError(
                f"{name}, line {row.line}: expected {expected} columns, as in PropBank or "
                f"CoNLL-2012, but found {len(row.cells)}."
            )
    if width > _CONLL_COLUMNS and "*" not in first.cells[_PROPBANK_COLUMNS]:
        return range(_CONLL_COLUMNS, width - 1)
    return range(_PROPBANK_COLUMNS, width)
