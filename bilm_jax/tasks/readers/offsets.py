"""Raw text whose spans are character offsets, as doccano, Prodigy and spaCy write JSON Lines."""

import itertools
import logging
from typing import Any

from bilm_jax.errors import BilmError
from bilm_jax.tasks.raw_text import SplitText, check_tokens, split_text
from bilm_jax.tasks.readers.columns import TEXT_NAMES, Columns
from bilm_jax.tasks.schemes import WordSpan, bio_tags
from bilm_jax.text.tables import whole_characters
from bilm_jax.text.tokenizers import Tokenizer

_SPAN_FIELDS = ["label", "labels", "entities", "spans", "ents"]
_SPAN_KEYS = [("start", "end", "label"), ("start_offset", "end_offset", "label")]

log = logging.getLogger(__name__)


class OffsetRecords:
    """Rewrites each such record as words and BIO tags, and leaves any other as it is."""

    def __init__(self, columns: Columns, splitter: Tokenizer) -> None:
        self._text = (columns.text or "text").lower()
        self._label = columns.label.lower() if columns.label else None
        self._splitter = splitter
        self._cut_words: list[str] = []
        self.found = False

    def __call__(self, record: dict[str, Any], where: str) -> dict[str, Any]:
        fields = self._span_fields(record)
        if not fields:
            return record
        if len(fields) > 1:
            names = " or ".join(map(repr, fields))
            raise BilmError(f"{where}: the spans could be {names}. --label-column chooses.")
        self.found = True
        text = whole_characters(record[self._text])
        marked = sorted(_span(item, text, where) for item in record[fields[0]])
        for before, after in itertools.pairwise(marked):
            if after[0] < before[1]:
                raise BilmError(
                    f"{where}: the spans {list(before)} and {list(after)} overlap, which would "
                    "give a word several labels. For that, build a model on bilm_jax.Elmo."
                )
        split = self._split(text, {edge for start, end, _ in marked for edge in (start, end)})
        check_tokens(split.words, where)
        spans = []
        for start, end, label in marked:
            words = split.words_within(start, end)
            spans.append(WordSpan(words[0], words[-1] + 1, label))
        return {self._text: split.words, self._label or "tag": bio_tags(spans, len(split.words))}

    def warn_of_cut_words(self, name: str) -> None:
        if self._cut_words:
            log.warning(
                f"{name}: {len(self._cut_words):,} words, such as {self._cut_words[0]!r}, were cut "
                "where a span starts or ends. `predict` leaves such words whole. Check the offsets."
            )

    def _span_fields(self, record: dict[str, Any]) -> list[str]:
        has_words = any(_is_list_of(record.get(name), str) for name in TEXT_NAMES[True])
        if not isinstance(record.get(self._text), str) or (has_words and not self._label):
            return []
        names = [self._label] if self._label else _SPAN_FIELDS
        fields = [name for name in names if _is_list_of(record.get(name), list, dict)]
        return [name for name in fields if record[name]] or fields[:1]

    def _split(self, text: str, edges: set[int]) -> SplitText:
        whole = split_text(text, self._splitter)
        words = []
        offsets = []
        for word, (start, end) in zip(whole.words, whole.offsets, strict=True):
            inner = [edge for edge in range(start + 1, end) if edge in edges]
            parts = list(itertools.pairwise([start, *inner, end]))
            offsets += parts
            if inner:
                self._cut_words.append(word)
                words += [text[first:last] for first, last in parts]
            else:
                words.append(word)
        return SplitText(text, words, offsets)


def _is_list_of(value: object, *kinds: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kinds) for item in value)


def _span(item: Any, text: str, where: str) -> tuple[int, int, str]:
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
    raise BilmError(f"{where}: the span {item!r:.80} {problem}.")
