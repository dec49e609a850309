"""CorefUD: CoNLL-U whose last column marks mentions with `Entity=`."""

import re
from collections.abc import Iterable

from bilm_jax.errors import BilmError
from bilm_jax.tasks.readers.documents import Bracket, Document, DocumentBuilder

_BRACKET = r"(\(?)([^()]+)(\)?)"


def is_conllu(lines: Iterable[str]) -> bool:
    first = next((line for line in lines if line.strip() and not line.startswith("#")), "")
    return re.match(r"\d+([-.]\d+)?\t", first) is not None and first.strip().count("\t") == 9


def read_corefud(lines: Iterable[str], name: str) -> list[Document]:
    """A document starts at `# newdoc`."""
    documents = []
    builder = DocumentBuilder(name)
    for number, line in enumerate(map(str.strip, lines), 1):
        if re.match(r"#\s*newdoc\b", line):
            documents += builder.finish()
            builder = DocumentBuilder(name)
        elif not line:
            builder.end_sentence()
        elif not line.startswith("#"):
            _add_node(builder, line.split("\t"), number, f"{name}, line {number}")
    return documents + builder.finish()


def _add_node(builder: DocumentBuilder, cells: list[str], line: int, where: str) -> None:
    if len(cells) != 10 or not re.fullmatch(r"\d+([-.]\d+)?", cells[0]) or not cells[1].strip():
        raise BilmError(f"{where}: expected CoNLL-U's ten columns, divided by tabs.")
    is_word = cells[0].isdecimal()  # and neither a multiword range nor an empty node
    builder.add(cells[1].strip() if is_word else None, _brackets(cells[9], where), line)


def _brackets(misc: str, where: str) -> list[Bracket]:
    """A discontinuous mention, whose parts are numbered as in `e1[1/2]`, is its first part."""
    value = re.search(r"(?:^|\|)Entity=([^|]*)", misc)
    brackets = []
    for left, attributes, right in re.findall(_BRACKET, value[1] if value else ""):
        if not left and not right:
            raise BilmError(f"{where}: Entity= must have brackets, as in (e1-person or e1).")
        entity, _, part = attributes.partition("-")[0].partition("[")
        if not part or part.startswith("1/"):
            brackets.append((bool(left), entity, bool(right)))
    return brackets
