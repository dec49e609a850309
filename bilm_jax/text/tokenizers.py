"""From lines to sentences of tokens."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from etils import epath

from bilm_jax.errors import DamagedError
from bilm_jax.io.paths import PathLike

if TYPE_CHECKING:
    from sentencepiece import SentencePieceProcessor

Kind = Literal["whitespace", "words", "sentencepiece"]
MODEL_FILE = "tokenizer.model"
WORD_MARK = "\u2581"

# Unicode's rules are the same for every script; this locale adds that "Mr." ends no sentence.
_LOCALE = "en@ss=standard"
_RUNS = frozenset("-.`'")


@dataclass(frozen=True)
class Tokenizer:
    kind: Kind = "whitespace"
    nfc: bool = False
    split_sentences: bool = False
    pieces: bytes | None = field(default=None, repr=False)
    """The serialised SentencePiece model."""

    def tokenize(self, sentence: str) -> list[str]:
        words = (unicodedata.normalize("NFC", sentence) if self.nfc else sentence).split()
        if self.kind == "whitespace":
            return words
        if self.kind == "words":
            from icu4py.breakers import WordBreaker

            # ICU breaks between all marks. Those typed as a run, like -- and ..., stay one.
            segments = itertools.groupby(WordBreaker(" ".join(words), _LOCALE))
            return " ".join(("" if s in _RUNS else " ").join(run) for s, run in segments).split()
        return " ".join(self.processor.encode(" ".join(words), out_type=str)).split()

    def sentences(self, records: Iterable[str]) -> Iterator[str]:
        """A record's lines or, if this tokenizer splits them, their sentences."""
        for record in records:
            lines = [record]
            if "\n" in record or "\r" in record:
                lines = re.split(r"\r\n?|\n", record.removesuffix("\n").removesuffix("\r"))
            for line in lines:
                if self.split_sentences and line.strip():
                    from icu4py.breakers import SentenceBreaker

                    yield from SentenceBreaker(" ".join(line.split()), _LOCALE)
                else:
                    yield line

    @cached_property
    def processor(self) -> "SentencePieceProcessor":
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_proto=self.pieces)

    @property
    def entry(self) -> dict[str, str | bool]:
        """The tokenizer's settings, as manifests store them."""
        return {"kind": self.kind, "nfc": self.nfc, "split_sentences": self.split_sentences}

    def save(self, folder: PathLike) -> None:
        if self.pieces is not None:
            (epath.Path(folder) / MODEL_FILE).write_bytes(self.pieces)

    @classmethod
    def load(cls, folder: PathLike, entry: Mapping[str, Any]) -> Self:
        if entry["kind"] != "sentencepiece":
            return cls(**entry)
        path = epath.Path(folder) / MODEL_FILE
        if not path.exists():
            raise DamagedError(f"{path} is missing. Restore it from a copy.")
        return cls(**entry, pieces=path.read_bytes())
