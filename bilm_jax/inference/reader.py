"""Running a biLM over text of any length, a window at a time, in a few fixed shapes."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from bilm_jax.corpus.sentences import Sentences
from bilm_jax.inference.lanes import Lanes, padded_rows
from bilm_jax.inference.word_cache import WordCache
from bilm_jax.model.bilm import BiLM, State, zero_state
from bilm_jax.ops.compute import Compute
from bilm_jax.ops.lstm.scan import Restarts
from bilm_jax.text.characters import Spellings
from bilm_jax.text.passage import warm_passage
from bilm_jax.text.tokenizers import Tokenizer

StatePolicy = Literal["carried", "warm", "zero"]

_WINDOW = 32
_SPAN = 8 * _WINDOW  # the words of this many positions are encoded together


class Window(NamedTuple):
    """The real positions of one window, in no particular order."""

    layers: list[Float[np.ndarray, "direction words dim"]]
    """The encoder's output, then each LSTM layer's."""
    targets: np.ndarray
    sentence: np.ndarray
    place: np.ndarray
    state: State


class WindowReader:
    def __init__(
        self, model: BiLM, compute: Compute, tokenizer: Tokenizer, reached: State | None = None
    ) -> None:
        """`reached` is one row of a state that training reached. A model that was trained with
        carried state saw zeros only once, and may never recover from them."""
        self.config, self._model, self.compute = model.config, model, compute
        self._words, self._tokenizer = WordCache(model.encoder, compute), tokenizer
        self._zeros, self._reached = jax.device_get((zero_state(self.config.lstm, 1), reached))

    def start_state(self, policy: StatePolicy) -> State:
        """Returns the state of one row before each sentence or, if carried, before the first."""
        from_zeros = policy == "zero" or (policy == "carried" and self._reached is None)
        return self._zeros if from_zeros else self._warm

    @cached_property
    def _warm(self) -> State:
        return self.state_after(warm_passage(self._tokenizer))

    def state_after(self, sentences: Sequence[Sequence[str]]) -> State:
        """Returns the state after the last word. A closing marker is a target, never an input."""
        lanes = Lanes.in_order(Sentences.of(sentences), 1)
        *_, last = self._read_from(self._reached or self._zeros, lanes, "carried")
        return jax.device_get(last.state)

    def encode(self, tokens: Sequence[str]) -> Float[np.ndarray, "words dim"]:
        """Returns the character encoder's vectors, without running the LSTM."""
        return self._words(Spellings.of(tokens), np.arange(len(tokens)))

    def read(self, lanes: Lanes, policy: StatePolicy) -> Iterator[Window]:
        return self._read_from(self.start_state(policy), lanes, policy)

    def _read_from(self, start: State, lanes: Lanes, policy: StatePolicy) -> Iterator[Window]:
        rows = padded_rows(len(lanes.lengths))
        state = jax.tree.map(lambda x: np.repeat(x, rows, axis=1), start)
        longest = int(lanes.lengths.max(initial=0))
        for first in range(0, longest, _SPAN):
            times = first + np.arange(_SPAN)[:, None]
            real = times < np.pad(lanes.lengths, (0, rows - len(lanes.lengths)))
            positions = (times + np.pad(lanes.starts, (0, rows - len(lanes.starts))))[real]
            both = [
                lanes.stream.read(positions, backward=False),
                (lanes.backward_stream or lanes.stream).read(positions, backward=True),
            ]
            types, index = np.unique([p.inputs for p in both], return_inverse=True)
            words, index = self._words(lanes.text.spellings, types), index.reshape(2, -1)
            targets, done = np.stack([p.targets for p in both]), 0
            for offset in range(0, min(_SPAN, longest - first), _WINDOW):
                mask = real[offset : offset + _WINDOW]
                mask = mask[:, : padded_rows(mask[0].sum())]  # finished lanes drop out
                if mask.shape[1] < state[0].cell.shape[1]:
                    state = jax.tree.map(partial(_first_rows, mask.shape[1]), state)
                own, done = slice(done, done + mask.sum()), done + mask.sum()
                x = np.zeros((2, *mask.shape, words.shape[1]), np.float32)
                x[:, mask] = inputs = words[index[:, own]]
                again = np.zeros_like(mask)
                again[mask] = (both[0].place[own] == 0) & (policy != "carried")
                length = mask[:, 0].sum(dtype=np.int32)
                outputs, state = _read(self.compute, self._model, x, state, start, again, length)
                layers = [inputs, *(np.asarray(output)[:, mask] for output in outputs)]
                sentence, place = both[0].sentence[own], both[0].place[own]
                yield Window(layers, targets[:, own], sentence, place, state)


def _first_rows(count: int, x: Array) -> np.ndarray:
    return np.asarray(x)[:, :count]


@partial(jax.jit, static_argnums=0)
def _read(
    compute: Compute, model: BiLM, x: Array, state: State, start: State, again: Array, length: Array
) -> tuple[list[Array], State]:
    return model(x, state, compute, restarts=[Restarts(again, own, length) for own in start])
