"""From lines to sentences of tokens."""

import itertools
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NotRequired, Self

from etils import epath
from typing_extensions import TypedDict

from bilm_jax.errors import DamagedError
from bilm_jax.io.paths import PathLike
from bilm_jax.text.sentence_breaks import SentenceRules, split_sentences

if TYPE_CHECKING:
    from sentencepiece import SentencePieceProcessor

Kind = Literal["whitespace", "words", "sentencepiece"]
MODEL_FILE = "tokenizer.model"
WORD_MARK = "\u2581"

_LOCALE = "en"  # Unicode's rules for words are the same for every script
_RUNS = frozenset("-.`'")


class Text(str):
    """A record's text, with the record's `id`."""

    id: str | int | None = None


class Tokens(Text):
    """A sentence that came already split. As a string, it is its tokens with spaces between."""

    tokens: list[str]

    @classmethod
    def of(cls, tokens: list[str]) -> Self:
        sentence = cls(" ".join(tokens))
        sentence.tokens = tokens
        return sentence


def with_id(text: str, id: object) -> str:
    if id is None:
        return text
    named = text if isinstance(text, Text) else Text(text)
    named.id = id if isinstance(id, str | int) else str(id)
    return named


def id_of(text: str) -> str | int | None:
    return text.id if isinstance(text, Text) else None


class TokenizerEntry(TypedDict):
    """A tokenizer's settings, as manifests store them."""

    kind: Kind
    nfc: bool
    split_sentences: bool
    sentence_rules: NotRequired[SentenceRules]


@dataclass(frozen=True)
class Tokenizer:
    kind: Kind = "whitespace"
    nfc: bool = False
    split_sentences: bool = False
    pieces: bytes | None = field(default=None, repr=False)
    """The serialised SentencePiece model."""
    sentence_rules: SentenceRules = "icu"
    """The default is what a stored tokenizer means if it names none."""

    def tokenize(self, sentence: str) -> list[str]:
        if isinstance(sentence, Tokens) and self.kind != "sentencepiece":
            return [unicodedata.normalize("NFC", x) if self.nfc else x for x in sentence.tokens]
        words = (unicodedata.normalize("NFC", sentence) if self.nfc else sentence).split()
        if self.kind == "whitespace":
            return words
        if self.kind == "words":
            return _break_words(" ".join(words)).split()
        return " ".join(self.processor.encode(" ".join(words), out_type=str)).split()

    def tokenize_words(self, words: list[str]) -> list[str]:
        """Returns each word's tokens, joined by spaces. Unless the kind is `sentencepiece`, a
        sentence's tokens are those of its words, so a text's distinct words are enough."""
        odd = [word for word in words if not (word.isascii() and word.isalpha())]  # or never split
        text = "\n".join(odd)
        text = unicodedata.normalize("NFC", text) if self.nfc else text
        spaced = (_break_words(text) if self.kind == "words" else text).split("\n")
        changed = dict(zip(odd, spaced, strict=False))
        return [changed.get(word, word) for word in words]

    def sentences(self, records: Iterable[str]) -> list[str]:
        """The records' lines or, if this tokenizer splits them, their sentences."""
        lines = []
        for record in records:
            if "\n" in record or "\r" in record:
                lines += re.split(r"\r\n?|\n", record.removesuffix("\n").removesuffix("\r"))
            else:
                lines.append(record)
        if not self.split_sentences or not lines:
            return lines
        # Making a breaker takes as long as splitting a hundred lines, so one takes them all.
        text = "\n".join(" ".join(line.split()) for line in lines)
        parts = split_sentences(text + "\n", self.sentence_rules)
        return "".join(x if x.endswith("\n") else x + "\n" for x in parts).split("\n")[:-1]

    @cached_property
    def processor(self) -> "SentencePieceProcessor":
        import sentencepiece

        try:
            processor = sentencepiece.SentencePieceProcessor(model_proto=self.pieces)
            processor.encode("a")
        except (RuntimeError, ValueError) as error:
            raise DamagedError(f"The SentencePiece model is damaged: {error}") from None
        return processor

    @property
    def entry(self) -> TokenizerEntry:
        entry = TokenizerEntry(kind=self.kind, nfc=self.nfc, split_sentences=self.split_sentences)
        if self.sentence_rules != "icu":
            entry["sentence_rules"] = self.sentence_rules
        return entry

    def save(self, folder: PathLike) -> None:
        if self.pieces is not None:
            (epath.Path(folder) / MODEL_FILE).write_bytes(self.pieces)

    @classmethod
    def load(cls, folder: PathLike, entry: TokenizerEntry) -> Self:
        if entry["kind"] != "sentencepiece":
            return cls(**entry)
        path = epath.Path(folder) / MODEL_FILE
        if not path.exists():
            raise DamagedError(f"{path} is missing. Restore it from a copy.")
        return cls(**entry, pieces=path.read_bytes())


def _break_words(text: str) -> str:
    from icu4py.breakers import WordBreaker

    # ICU breaks between all marks. Those typed as a run, like -- and ..., stay one.
    segments = itertools.groupby(WordBreaker(text, _LOCALE))
    return " ".join(("" if s in _RUNS else " ").join(run) for s, run in segments)
