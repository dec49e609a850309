"""Raw text whose spans are character offsets, as doccano, Prodigy and spaCy write JSON Lines."""

import itertools
from typing import Any

from bilm_jax.tasks.raw_text import as_text, check_tokens, is_list, split_text
from bilm_jax.tasks.schemes import WordSpan, bio_tags
from bilm_jax.text.reading.columns import Names, each_alone
from bilm_jax.text.reading.table import BadRowError, Record
from bilm_jax.text.tokenizers import Tokenizer

SPAN_NAMES = each_alone("label labels entities spans ents")

_SPAN_KEYS = [("start", "end", "label"), ("start_offset", "end_offset", "label")]


def tag_by_offsets(
    record: Record, columns: Names, splitter: Tokenizer
) -> tuple[list[str], list[str], list[WordSpan]]:
    """Returns the words as `predict` would split them, their BIO tags, and the inexact spans."""
    text = split_text(as_text(record.text(columns[0])), splitter)
    check_tokens(text.words)
    items = record.fields.get(columns[1])  # Prodigy leaves the field out where there is no span
    if not text.words or not (items is None or is_list(items)):
        raise BadRowError(f"expected a text in '{columns[0]}', and a list in '{columns[1]}'")
    marked = sorted(_span(item, text.text) for item in ([] if items is None else items))
    for before, after in itertools.pairwise(marked):
        if after[0] < before[1]:
            raise BadRowError(
                f"the spans {list(before)} and {list(after)} overlap, which would give a word "
                "several labels. For that, build a model on bilm_jax.Elmo"
            )
    spans = []
    inexact = []
    for start, end, label in marked:
        words = text.words_within(start, end)
        spans.append(WordSpan(words[0], words[-1] + 1, label))
        if text.offsets[words[0]][0] < start or end < text.offsets[words[-1]][1]:
            inexact.append(spans[-1])
    return text.words, bio_tags(spans, len(text.words)), inexact


def _span(item: Any, text: str) -> tuple[int, int, str]:
    parts = item
    if isinstance(item, dict):
        keys = next((keys for keys in _SPAN_KEYS if set(keys) <= item.keys()), ())
        parts = [item[key] for key in keys]
    match parts:
        case [int(start), int(end), str(label)] if label.strip():
            if 0 <= start < end <= len(text) and text[start:end].strip():
                return start, end, label.strip()
            problem = f"marks no word among the text's {len(text):,} characters"
        case _:
            problem = "is not a start, an end and a label"
    raise BadRowError(f"the span {item!r:.80} {problem}")
