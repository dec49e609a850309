"""A document with its entities, built up from the brackets of any format."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from bilm_jax.errors import BilmError
from bilm_jax.tasks.raw_text import check_tokens

MAX_DOCUMENT_WORDS = 10_000

Mention = tuple[int, int]
"""The start and the end, in the document's words."""
Bracket = tuple[bool, str, bool]
"""Whether it opens a mention, the mention's entity, and whether it closes one."""


class Document(NamedTuple):
    sentences: list[list[str]]
    entities: list[list[Mention]]


class DocumentBuilder:
    def __init__(self, name: str) -> None:
        self._name = name
        self._sentences: list[list[str]] = [[]]
        self._words: list[str] = []
        self._entities: dict[str, list[Mention]] = {}
        self._unclosed = defaultdict[str, list[tuple[int, int]]](list)

    def add(self, word: str | None, brackets: Iterable[Bracket], line: int) -> None:
        """An empty node has brackets but no word."""
        start = len(self._words)
        if word is not None:
            self._words.append(word)
            self._sentences[-1].append(word)
            check_tokens(self._words, f"{self._name}, line {line}", MAX_DOCUMENT_WORDS)
        for opens, entity, closes in brackets:
            mentions = self._entities.setdefault(entity, [])
            if opens:
                self._unclosed[entity].append((start, line))
            if closes and not self._unclosed[entity]:
                raise BilmError(f"{self._name}, line {line}: no mention of {entity} is open.")
            if closes:
                first, _ = self._unclosed[entity].pop()
                mentions.append((first, len(self._words)))

    def end_sentence(self) -> None:
        self._sentences.append([])

    def finish(self) -> list[Document]:
        """One document, or none if there was no word. As in the reference scorer, a mention that is
        marked twice belongs to its first entity. One that has only empty nodes is left out."""
        for entity, unclosed in self._unclosed.items():
            for _, line in unclosed:
                raise BilmError(f"{self._name}, line {line}: the mention of {entity} never closes.")
        seen: set[Mention] = set()
        entities = []
        for mentions in self._entities.values():
            if own := {(start, end) for start, end in mentions if start < end} - seen:
                entities.append(sorted(own))
                seen |= own
        sentences = [sentence for sentence in self._sentences if sentence]
        return [Document(sentences, entities)] if sentences else []
