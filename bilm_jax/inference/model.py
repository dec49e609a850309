"""The loaded model: what `bilm_jax.load` returns."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Literal

import jax
import numpy as np
from jaxtyping import Float

from bilm_jax.corpus.sentences import Sentences
from bilm_jax.errors import BilmError, require_choice
from bilm_jax.formats.stored_model import StoredModel
from bilm_jax.inference.evaluation import Evaluation, evaluate
from bilm_jax.inference.lanes import Lanes
from bilm_jax.inference.reader import StatePolicy, WindowReader
from bilm_jax.inference.scoring import DEFAULT_STREAMS, Scorer, target_ids
from bilm_jax.io.paths import PathLike
from bilm_jax.model import weights
from bilm_jax.model.bilm import BiLM
from bilm_jax.model.softmax import Softmax
from bilm_jax.ops.compute import compute_for
from bilm_jax.ops.lstm.cell import LSTMState
from bilm_jax.parallel.full_softmax import FullSoftmax
from bilm_jax.parallel.mesh import make_mesh
from bilm_jax.parallel.table import TableLayout
from bilm_jax.runs.opening import open_model
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.sentence_lists import checked_sentences
from bilm_jax.text.sources import Texts
from bilm_jax.text.tokenizers import WORD_MARK
from bilm_jax.text.vocabulary import Vocabulary

Start = Literal["warm", "zero"]
Pool = Literal["words", "mean", "max"]

TOKEN_BUDGET = 16_000
MAX_EMBEDDED_TOKENS = 100_000  # in one sentence, whose vectors must be in memory together


class Model:
    """A frozen biLM, as `load` returns it. A sentence's vectors and scores never depend on other
    sentences or on earlier calls.

    >>> model = bilm_jax.load("runs/demo/export")
    >>> model.embed([["the", "river", "bank"]])[0].shape
    (3, 3, 128)
    """

    def __init__(self, stored: StoredModel) -> None:
        self.stored, device = stored, jax.local_devices()[0]
        bilm = BiLM(weights.stored(jax.device_put(stored.weights, device)), stored.config)
        reached = tuple(
            LSTMState._make(stored.start[f"lstm{i}.{part}"] for part in LSTMState._fields)
            for i in range(stored.config.lstm.layers if stored.start else 0)
        )
        compute = compute_for(device, "float32")
        self.reader = WindowReader(bilm, compute, stored.tokenizer, reached or None)

    @property
    def layers(self) -> int:
        """The number of layers: the encoder, and each LSTM layer."""
        return self.stored.config.lstm.layers + 1

    @property
    def dim(self) -> int:
        """The size of a vector: the forward half, then the backward half."""
        return 2 * self.stored.config.lstm.dim

    def tokenize(self, sentence: str) -> list[str]:
        """Splits a sentence as the model's training text was split."""
        return self.stored.tokenizer.tokenize(sentence)

    def embed(
        self,
        sentences: Iterable[Sequence[str]],
        state: Start = "warm",
        *,
        layers: Sequence[int] | None = None,
        dtype: str = "float32",
        pool: Pool | None = None,
    ) -> list[np.ndarray] | np.ndarray:
        """Returns an array of shape (layers, tokens, dim) for each list of tokens.

        `pool="words"` averages SentencePiece pieces into words. `"mean"` and `"max"` pool each
        sentence, and give one matrix of shape (sentences, layers x dim).
        """
        vectors = list(self.iter_embed(sentences, state, layers=layers, dtype=dtype, pool=pool))
        if pool in ("mean", "max"):
            width = len(self._chosen(layers)) * self.dim
            return np.array(vectors, dtype).reshape(len(vectors), width)
        return vectors

    def iter_embed(
        self,
        sentences: Iterable[Sequence[str]],
        state: Start = "warm",
        *,
        layers: Sequence[int] | None = None,
        dtype: str = "float32",
        pool: Pool | None = None,
    ) -> Iterator[np.ndarray]:
        """Yields what `embed` returns, one sentence at a time, in order and in bounded memory."""
        require_choice("state", state, ("warm", "zero"))
        require_choice("pool", pool, (None, "words", "mean", "max"))
        require_choice("dtype", dtype, (np.dtype("float32"), np.dtype("float16")))
        chosen, blocks = self._chosen(layers), _blocks(checked_sentences(sentences))
        return (
            self._finite(self._pooled(vectors, tokens, pool).astype(dtype))
            for block in blocks
            for tokens, vectors in zip(block, self._vectors(block, state, chosen), strict=True)
        )

    def score(
        self, sentences: Iterable[Sequence[str]], state: Start = "warm"
    ) -> Iterator[Float[np.ndarray, "direction tokens+1"]]:
        """Yields natural-log probabilities, forward then backward, for each list of tokens in turn.

        Entry i scores token i, and the last entry scores the closing marker. A token outside the
        vocabulary is scored as `<UNK>`. An empty sentence has no entries.
        """
        require_choice("state", state, ("warm", "zero"))
        vocabulary, scorer = self._scoring

        def scores(block: list[list[str]]) -> Iterator[np.ndarray]:
            text = Sentences.of(block)
            for entries in scorer.log_probabilities(text, target_ids(vocabulary, text), state):
                yield self._finite(entries) if entries.shape[1] > 1 else entries[:, :0]

        return (one for block in _blocks(checked_sentences(sentences)) for one in scores(block))

    def evaluate(
        self,
        text: Texts,
        *,
        state: StatePolicy = "carried",
        streams: int = DEFAULT_STREAMS,
        encoding: str = "utf-8",
        text_field: str = "text",
    ) -> Evaluation:
        """Measures full-softmax perplexity on files, folders, globs or datasets.

        With `state="carried"`, the text is cut into `streams` parts that are read side by side.

        >>> perplexity = model.evaluate("test.txt").perplexity
        """
        reading = ReadOptions(encoding, text_field)
        return evaluate(self.stored, *self._scoring, text, reading, state, streams)

    @cached_property
    def _scoring(self) -> tuple[Vocabulary, Scorer]:
        """The softmax is most of a model and embedding needs none of it, so it is loaded late."""
        vocabulary, arrays = self.stored.softmax()
        table = TableLayout(make_mesh(jax.local_devices()), len(vocabulary))
        shards = weights.stored({name: table.place(array) for name, array in arrays.items()})
        softmax = Softmax(shards, len(vocabulary), self.stored.config.lstm.dim)
        return vocabulary, Scorer(self.reader, FullSoftmax(softmax, table, self.reader.compute))

    def _finite(self, results: np.ndarray) -> np.ndarray:
        if not np.isfinite(results).all():
            raise BilmError(
                f"{self.stored.name} gives numbers beyond the range of {results.dtype}. Its "
                "weights are huge, so it may be damaged."
            )
        return results

    def _chosen(self, layers: Sequence[int] | None) -> list[int]:
        chosen = list(range(self.layers) if layers is None else layers)
        if not chosen or any(layer not in range(-self.layers, self.layers) for layer in chosen):
            raise BilmError(f"layers is {chosen}; choose among 0 to {self.layers - 1}.")
        return chosen

    def _vectors(self, block: list[list[str]], state: Start, layers: list[int]) -> list[np.ndarray]:
        text = Sentences.of(block)
        check_length(int(text.lengths.max()), "A sentence")
        vectors = np.empty((len(layers), text.words, 2, self.dim // 2), np.float32)
        for window in self.reader.read(Lanes.packed(text), state):
            words = window.place > 0
            sentence, place = window.sentence[words], window.place[words]
            forward, backward = (
                text.offsets[sentence] + place - 1,
                text.offsets[sentence + 1] - place,
            )
            for into, layer in zip(vectors, layers, strict=True):
                into[forward, 0], into[backward, 1] = window.layers[layer][:, words]
        return np.split(vectors.reshape(len(layers), -1, self.dim), text.offsets[1:-1], axis=1)

    def _pooled(self, vectors: np.ndarray, tokens: list[str], pool: Pool | None) -> np.ndarray:
        if pool in ("mean", "max"):
            reduce = np.mean if pool == "mean" else np.max
            return reduce(vectors, axis=1).ravel() if tokens else np.zeros(len(vectors) * self.dim)
        if pool == "words" and tokens and self.stored.tokenizer.kind == "sentencepiece":
            firsts = [i for i, piece in enumerate(tokens) if i == 0 or piece.startswith(WORD_MARK)]
            return (
                np.add.reduceat(vectors, firsts, axis=1) / np.diff([*firsts, len(tokens)])[:, None]
            )
        return vectors


def load(
    model: PathLike, step: int | str | None = None, *, options: PathLike | None = None
) -> Model:
    """Opens a run, an export, or anyone's ELMo weights.

    For a run, `step` is a checkpoint's step or `"best"`; the latest is the default. For an `.hdf5`
    file, `options` names its `options.json`, if that does not lie beside it.
    """
    return Model(open_model(model, step, options))


def check_length(tokens: int, what: str) -> None:
    if tokens > MAX_EMBEDDED_TOKENS:
        raise BilmError(
            f"{what} has {tokens:,} tokens, more than the limit of {MAX_EMBEDDED_TOKENS:,} for "
            "embedding. Split it into sentences."
        )


def _blocks(sentences: Iterable[list[str]]) -> Iterator[list[list[str]]]:
    block: list[list[str]] = []
    size = 0
    for sentence in sentences:
        block.append(sentence)
        size += len(sentence) + 1
        if size >= TOKEN_BUDGET:
            yield block
            block, size = [], 0
    if block:
        yield block
