"""Drives the real bilm-tf. It runs on Python 3.7, in the environment of `make .venv-bilm-tf`."""

from __future__ import annotations

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from bilm import Batcher, BidirectionalLanguageModel
from bilm.data import BidirectionalLMDataset, UnicodeCharsVocabulary
from bilm.training import train as their_loop


def train(options_path: str, vocabulary: str, text: str, scratch: str) -> None:
    class Announcing(BidirectionalLMDataset):
        def iter_batches(self, *shape: int) -> Iterator[Any]:
            for batch in super().iter_batches(*shape):
                yield batch
                print("step", flush=True)

    with open(options_path) as file:
        options = json.load(file)
    data = Announcing(text, UnicodeCharsVocabulary(vocabulary, 50), shuffle_on_load=True)
    their_loop(options, data, 1, scratch, scratch)


def losses(*arguments: str) -> None:
    """`train`, with the time and the loss of every step. bilm-tf prints only one in a hundred."""
    run = tf.Session.run

    def printing(session: tf.Session, fetches: Any, *rest: Any, **options: Any) -> Any:
        results = run(session, fetches, *rest, **options)
        # A step's third result is the exponential of its loss.
        if isinstance(fetches, list) and len(fetches) > 2 and np.isscalar(results[2]):
            print("loss", time.monotonic(), np.log(results[2]))
        return results

    tf.Session.run = printing
    train(*arguments)


def embed(model: str, text: str, batch: str) -> None:
    sentences, size, (run, _) = sorted(_read(text), key=len), int(batch), _load(model)
    while True:
        for first in range(0, len(sentences), size):
            run(sentences[first : first + size])
        print("step", flush=True)


def vectors(model: str, text: str, out: str) -> None:
    """Each line's vectors from a zero state, for comparing with ours."""
    (run, reset), results = _load(model), []
    for sentence in _read(text):
        reset()
        results.append(run([sentence])[0])
    np.savez(out, *results)


def _read(text: str) -> list[list[str]]:
    with open(text, encoding="utf-8") as file:
        return [line.split() for line in file]


def _load(model: str) -> tuple[Callable[[list[list[str]]], Any], Callable[[], None]]:
    ids, session = tf.placeholder("int32", (None, None, 50)), tf.Session()
    layers = BidirectionalLanguageModel(f"{model}/options.json", f"{model}/weights.hdf5")(ids)
    with tempfile.NamedTemporaryFile("w") as vocabulary:  # it needs one, if only of the markers
        print("<S>", "</S>", "<UNK>", sep="\n", file=vocabulary, flush=True)
        batcher, initializer = Batcher(vocabulary.name, 50), tf.global_variables_initializer()
    session.run(initializer)

    def run(sentences: list[list[str]]) -> Any:
        return session.run(layers["lm_embeddings"], {ids: batcher.batch_sentences(sentences)})

    return run, lambda: session.run(initializer)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
