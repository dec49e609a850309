"""Sentences as Python callers pass them."""

from collections.abc import Iterable, Iterator, Sequence

from bilm_jax.errors import BilmError

_REMEDY = "Pass a list of token lists, such as [['the', 'cat'], ['yes']]; model.tokenize makes one."


def checked_sentences(sentences: Iterable[Sequence[str]]) -> Iterator[list[str]]:
    """A string is a sequence too, and would silently be read as one word for each character."""
    if isinstance(sentences, str | bytes):
        raise BilmError(f"Got a string where a list of token lists belongs. {_REMEDY}")
    return (_tokens(i, sentence) for i, sentence in enumerate(sentences))


def _tokens(index: int, sentence: Sequence[str]) -> list[str]:
    if isinstance(sentence, str | bytes) or not isinstance(sentence, Iterable):
        kind = "a string" if isinstance(sentence, str | bytes) else repr(sentence)
        raise BilmError(f"Sentence {index} is {kind}, where a list of tokens belongs. {_REMEDY}")
    tokens = list(sentence)
    for token in tokens:
        if not isinstance(token, str):
            raise BilmError(f"Sentence {index} has the token {token!r}, which is not a string.")
    return tokens
