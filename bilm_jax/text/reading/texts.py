"""A table's texts, for the commands that read one text from each record."""

import itertools
from collections.abc import Iterator

from bilm_jax.text.reading.columns import Role, each_alone
from bilm_jax.text.reading.table import SAMPLE_RECORDS, Lines, Record, Table
from bilm_jax.text.tokenizers import with_id

_ID = Role("", each_alone("id"))


def find_text_column(table: Table, role: Role) -> str:
    """A name is for the tables among the sources, so it does not apply to plain text or CoNLL."""
    if table.text_column and not (role.given or "").isdecimal():
        return table.text_column
    if found := role.find(table):
        return found[0]
    remedy = f"Name the text's column with {role.flag}"
    if not table.has_header:
        remedy += ", by its number if there is no header. For plain text, pass --input-format text"
    table.refuse(f"it has no column '{role.usual[0][0]}'", remedy)


def read_texts(table: Table, role: Role) -> Iterator[list[str]]:
    """Yields blocks of texts. A blank or skipped record is an empty text, and keeps its place."""
    column = find_text_column(table, role) if table.columns else ""
    if isinstance(table, Lines):
        yield from table.blocks
        return
    ids = () if table.format == "conllu" else _ID.find(table) or ()

    def read(record: Record) -> str:
        text = record.text(column)
        return with_id(text, record.fields.get(ids[0])) if ids else text

    texts = table.convert(table.records([column, *ids]), read)
    while block := list(itertools.islice(texts, SAMPLE_RECORDS)):
        yield ["" if text is None else text for text in block]
