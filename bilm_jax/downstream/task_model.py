"""A trained task model: predicting with it, and its folder."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Float
from safetensors.numpy import load_file

from bilm_jax.cluster.mesh import compute_for
from bilm_jax.downstream.task_batches import Vectors, buckets, word_ids
from bilm_jax.downstream.task_network import Kind, TaskNetwork, TaskSpec
from bilm_jax.downstream.words import as_tokens
from bilm_jax.errors import BilmError
from bilm_jax.formats import read_manifest, write_manifest
from bilm_jax.inference.model import Engine, Model, check_length
from bilm_jax.locations import PathLike, is_remote, locate, sha256
from bilm_jax.model.compute import Compute
from bilm_jax.model.weights import stored
from bilm_jax.storage.fetching import fetch_remote
from bilm_jax.storage.native import checked_file, read_native, save_arrays, write_native
from bilm_jax.storage.stored_model import Arrays, StoredModel
from bilm_jax.text.sources import Source
from bilm_jax.text.tokenizers import MODEL_FILE, Tokenizer

MANIFEST, WEIGHTS_FILE = "task.json", "task.safetensors"
_ROWS, _LINES_AT_ONCE = 32, 4096


class Sentence(NamedTuple):
    tokens: list[str]
    outputs: np.ndarray
    """Which of the network's outputs count: each word's first piece, or the sentence's one."""


def sentence_of(kind: Kind, tokenizer: Tokenizer, words: list[str]) -> Sentence:
    if kind == "classify":
        return Sentence(words, np.zeros(1, int))
    return Sentence(*as_tokens(tokenizer, words))


@dataclass(frozen=True)
class TaskModel:
    spec: TaskSpec
    weights: Arrays
    tokenizer: Tokenizer
    bilm: StoredModel | None

    @cached_property
    def engine(self) -> Engine | None:
        return Engine(self.bilm) if self.bilm else None

    def vectors(self, sentences: Sequence[Sentence]) -> Vectors | None:
        return Vectors(Model(self.engine), [s.tokens for s in sentences]) if self.engine else None

    def probabilities(
        self, sentences: Sequence[Sentence], vectors: Vectors | None = None
    ) -> list[Float[np.ndarray, "outputs labels"]]:
        """No sentence may be empty."""
        tokens = [s.tokens for s in sentences]
        results: dict[int, np.ndarray] = {}
        vectors, weights = vectors or self.vectors(sentences), jax.device_put(self.weights)
        compute = compute_for(jax.local_devices()[0], "float32")
        for bucket in buckets(list(map(len, tokens)), _ROWS, range(len(tokens))):
            ids, layers = word_ids(self.spec, tokens, bucket), vectors and vectors.of(bucket)
            rows = np.asarray(_probabilities(self.spec, compute, weights, ids, layers))
            results |= {i: rows[row, sentences[i].outputs] for row, i in enumerate(bucket.members)}
        return [results[i] for i in range(len(sentences))]

    def labels(self, probabilities: np.ndarray) -> list[str]:
        return [self.spec.labels[i] for i in probabilities.argmax(axis=1)]

    def predict(self, sources: Sequence[Source]) -> Iterator[dict[str, Any]]:
        """What `bilm predict` prints for each line. A blank line has no label."""
        lines = ((s.name, line) for s in sources for block in s.read() for line in block)
        while block := list(itertools.islice(lines, _LINES_AT_ONCE)):
            split = [self._split(line, name) for name, line in block]
            sentences = [sentence_of(self.spec.kind, self.tokenizer, x) for x in split if x]
            results = iter(self.probabilities(sentences) if sentences else ())
            for words in split:
                chances = next(results) if words else np.empty((0, len(self.spec.labels)))
                if self.spec.kind == "tag":
                    yield {"tokens": words, "tags": self.labels(chances)}
                else:
                    by_label = dict(zip(self.spec.labels, chances.ravel().tolist(), strict=False))
                    label = self.labels(chances)[0] if words else None
                    yield {"label": label, "probabilities": by_label}

    def _split(self, line: str, origin: str) -> list[str]:
        whole_words = self.spec.kind == "tag" and self.tokenizer.kind == "sentencepiece"
        words = line.split() if whole_words else self.tokenizer.tokenize(line)
        check_length(len(words), f"A line of {origin}")
        return words

    def mixes(self) -> list[dict[str, Any]]:
        """Each mix's learned layer weights and scale."""
        mixes = TaskNetwork(stored(self.weights), self.spec).mixes
        return [{"weights": m.weights().tolist(), "gamma": float(m.gamma[...])} for m in mixes]

    def save(self, folder: Path, results: dict[str, Any]) -> None:
        """With a biLM, the folder is also its native export."""
        if self.bilm:
            write_native(self.bilm, folder)
        self.tokenizer.save(folder)
        save_arrays(self.weights, folder / WEIGHTS_FILE)
        own = [name for name in (WEIGHTS_FILE, MODEL_FILE) if (folder / name).exists()]
        content = {
            "results": results,
            "tokenizer": self.tokenizer.entry,
            "sha256": {name: sha256(folder / name) for name in own},
            "network": asdict(self.spec),
        }
        write_manifest(folder / MANIFEST, "task model", content)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        location = locate(path)
        folder = fetch_remote(location) if is_remote(location) else Path(location)
        if not (folder / MANIFEST).is_file():
            raise BilmError(
                f"{path} is not a task model: it has no {MANIFEST}. See `bilm finetune`."
            )
        manifest = read_manifest(folder / MANIFEST, "task model")
        for name in manifest["sha256"]:
            checked_file(folder, name, manifest)
        fields: Any = {
            k: tuple(v) if isinstance(v, list) else v for k, v in manifest["network"].items()
        }
        spec, tokenizer = TaskSpec(**fields), Tokenizer.load(folder, manifest["tokenizer"])
        bilm = read_native(folder) if spec.mixes else None
        return cls(spec, load_file(folder / WEIGHTS_FILE), tokenizer, bilm)


@partial(jax.jit, static_argnums=(0, 1))
def _probabilities(
    spec: TaskSpec, compute: Compute, weights: Any, ids: Array, layers: Array | None
) -> Array:
    return jax.nn.softmax(TaskNetwork(stored(weights), spec)(ids, layers, compute))
