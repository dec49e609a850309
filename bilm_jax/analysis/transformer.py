"""A model of the `transformers` library, with its word pieces pooled into words."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from bilm_jax.analysis.subjects import Subject
from bilm_jax.errors import BilmError
from bilm_jax.text.tokenizers import Tokenizer

_MOST_PIECES = 512  # a longer sentence is read in parts
_SORTED_TOGETHER, _ROWS = 256, 16


def transformer_subject(name: str, words: Tokenizer) -> Subject:
    """Of a model that has an encoder and a decoder, only the encoder is used."""
    try:
        # GPT-2 spells a word with the space before it.
        pieces = AutoTokenizer.from_pretrained(name, add_prefix_space=True, trust_remote_code=False)
        model = AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise BilmError(f"transformers:{name} could not be loaded: {error}") from None
    pieces.pad_token, pieces.padding_side = pieces.pad_token or pieces.eos_token, "right"

    def subject(network: Any) -> Subject:
        encoder = network.get_encoder() if network.config.is_encoder_decoder else network
        embed = partial(_embed, encoder.eval(), pieces)
        return Subject(words, embed, embed, untrained)

    def untrained(seed: int) -> Subject:
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return subject(AutoModel.from_config(model.config))

    return subject(model)


def _embed(network: Any, pieces: Any, sentences: Iterable[Sequence[str]]) -> Iterator[np.ndarray]:
    remaining = map(list, sentences)
    while block := list(itertools.islice(remaining, _SORTED_TOGETHER)):
        order = np.argsort([len(words) for words in block], kind="stable")
        results: dict[int, np.ndarray] = {}
        for rows in np.split(order, range(_ROWS, len(order), _ROWS)):
            results |= dict(
                zip(rows, _pooled(network, pieces, [block[i] for i in rows]), strict=True)
            )
        yield from (results[i] for i in range(len(block)))


@torch.inference_mode()
def _pooled(network: Any, pieces: Any, batch: list[list[str]]) -> Iterator[np.ndarray]:
    """A word has the mean of its pieces, or zeros if the tokenizer drops it altogether."""
    longest = min(_MOST_PIECES, getattr(network.config, "max_position_embeddings", _MOST_PIECES))
    cutting = {"truncation": True, "max_length": longest, "return_overflowing_tokens": True}
    parts = pieces(batch, is_split_into_words=True, padding=True, return_tensors="pt", **cutting)
    inputs = {name: parts[name] for name in ("input_ids", "attention_mask")}
    states = torch.stack(network(**inputs, output_hidden_states=True).hidden_states).numpy()
    word_ids = np.array([parts.word_ids(i) for i in range(states.shape[1])], float)  # NaN for none
    for i, words in enumerate(batch):
        own = parts["overflow_to_sample_mapping"].numpy() == i
        member = (word_ids[own].ravel() == np.arange(len(words))[:, None]).astype(np.float32)
        shares = member / np.maximum(member.sum(axis=1, keepdims=True), 1)
        yield shares @ states[:, own].reshape(len(states), -1, states.shape[-1])
