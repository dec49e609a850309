"""`bilm demo`: the whole path, from raw English to vectors, in a few minutes."""

import argparse
from typing import Any

from bilm_jax.cli import arguments as shared
from bilm_jax.cli.prepare import describe
from bilm_jax.errors import Exit

_WORD = "state"


def add_commands(commands: Any) -> None:
    parser = shared.add_command(commands, "demo", _run, "train, evaluate and export a small biLM")
    parser.add_argument("--out", default="runs/demo", metavar="DIR", help="default: runs/demo")


def _run(arguments: argparse.Namespace) -> int:
    from bilm_jax.downstream import demo
    from bilm_jax.locations import locate
    from bilm_jax.storage.run import Run, perplexities
    from bilm_jax.training.train import train

    corpus_path, run, export = (locate(arguments.out) / x for x in ("corpus", "run", "export"))
    print("1. Preparing the State of the Union addresses (public domain)", flush=True)
    corpus = demo.prepare_speeches(corpus_path)
    unigram = demo.unigram_perplexity(corpus)
    print(describe(corpus.report))
    print(f"\n2. Training. Word counts alone give a perplexity of {unigram:.0f}.", flush=True)
    outcome = train("demo", corpus_path, run)
    if outcome.exit != Exit.DONE:
        print(outcome.message)
        return outcome.exit
    curve = " > ".join(f"{x:.0f}" for x in perplexities(Run(run).read_metrics()).values())
    print(f"Held-out perplexity: {curve}, against the unigram model's {unigram:.0f}")

    print(f"\n3. Exporting to {export}", flush=True)
    model = demo.export_once(run, export)
    print(f"\n4. Uses of '{_WORD}', each with the uses whose vectors lie nearest", flush=True)
    for use, neighbours in demo.nearest_uses(model, corpus, _WORD):
        print(f"\n        {use}")
        for similarity, neighbour in neighbours:
            print(f"  {similarity:.2f}  {neighbour}")
    return Exit.DONE
