"""The passage behind the `warm` state.

Everyone's stored vectors depend on these exact words. Version 1 must never change; another
passage would need another name.
"""

from bilm_jax.text.tokenizers import Tokenizer

PASSAGE_VERSION = 1
_SENTENCES = (
    "The city council met on Tuesday to discuss a plan for two new schools .",
    "Many people who live in the area said they had been waiting for years .",
    "It is not yet clear how much the work will cost , or when it will begin .",
)


def warm_passage(tokenizer: Tokenizer) -> list[list[str]]:
    """The passage is already split into words; only a model of pieces needs it split again."""
    split = tokenizer.tokenize if tokenizer.kind == "sentencepiece" else str.split
    return [split(sentence) for sentence in _SENTENCES]
