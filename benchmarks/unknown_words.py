"""What a word outside the vocabulary costs a small model, with `prepare`'s default vocabulary.

python -m benchmarks.unknown_words TRAIN... --test TEXT --out DIR [--min-count 1] [--extend RUN]
"""

import argparse
import json
from pathlib import Path

import numpy as np

import bilm_jax
from bilm_jax.corpus.store import open_corpus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", nargs="+")
    parser.add_argument("--test", required=True)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--min-count", type=int)
    parser.add_argument("--extend", help="adapt this model, with --extend-vocab")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()

    data = given.out / "corpus"
    run = given.out / "run"
    report = bilm_jax.prepare(
        given.train, data, heldout=given.test, min_count=given.min_count, extend_vocab=given.extend
    )
    preset = "adapt-fast" if given.extend else "mini-fast"
    settings = ["train.steps=400", "eval.max_targets=2000", *given.set]
    bilm_jax.train(preset, data, run, init_from=given.extend, overrides=settings)

    corpus = open_corpus(data)
    text = corpus.heldout.head(30_000)
    words = np.array([text.spellings.word(token) for token in text.tokens], object)
    sentences = [sentence.tolist() for sentence in np.split(words, text.offsets[1:-1])]
    losses = [-scores.mean(axis=0) for scores in bilm_jax.load(run).score(sentences)]
    of_words = np.concatenate([loss[:-1] for loss in losses])
    is_unknown = text.tokens >= len(corpus.vocabulary)
    figures = {
        "vocabulary": report.vocabulary,
        "unknown_in_training": report.oov_rate,
        "unknown_in_test": report.heldout_oov_rate,
        "nats_for_an_unknown_word": float(of_words[is_unknown].mean()),
        "nats_for_a_known_word": float(of_words[~is_unknown].mean()),
        "perplexity": float(np.exp(np.concatenate(losses).mean())),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
