"""Preparing and reading a corpus of the benchmark's size: python -m benchmarks.scale FOLDER

The text is generated: Zipf-distributed words, in sentences of about 25. It needs 12 GB of disk.
"""

import argparse
import contextlib
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from bilm_jax.config.loading import load_config
from bilm_jax.corpus.mixture import Mixture
from bilm_jax.corpus.store import open_corpus

SHARDS, TIMED_TOKENS = 100, 60_000_000


def generate(folder: Path, words: int, types: int) -> None:
    """Every type occurs. A word is its rank in base 26, so that rare words are the longer ones."""
    random, ranks = np.random.default_rng(0), np.arange(types)
    letters = (97 + ranks[:, None] // 26 ** np.arange(5) % 26).astype(np.uint8).view("S5").ravel()
    sizes = 1 + np.log(ranks + 1) // np.log(26)
    spelled = [w[: int(n)] + b"xyz"[: int(n) - 1] for w, n in zip(letters, sizes, strict=True)]
    table = pa.array([word + end for end in (b" ", b"\n") for word in spelled], pa.binary())
    chance = (ranks + 2.7) ** -1.0 / (1 + ranks / 20_000)
    pool = np.repeat(ranks.astype(np.int32), random.multinomial(10**8, chance / chance.sum()))
    folder.mkdir(parents=True)
    for shard in range(SHARDS):
        ids = pool[random.integers(len(pool), size=words // SHARDS, dtype=np.int32)]
        own = ranks[shard::SHARDS]
        ids[np.linspace(0, len(ids) - 1, len(own)).astype(int)] = own
        ends = np.unique(random.integers(len(ids), size=int(len(ids) / 25.8)))
        ids[ends] += types
        taken = table.take(ids)
        size = np.frombuffer(taken.buffers()[1], np.int32)[len(taken)]
        (folder / f"{shard:03}.txt").write_bytes(taken.buffers()[2][:size])


def measure_prepare(text: Path, corpus: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "bilm_jax", "prepare", text, "--out", corpus, "--json"]
    began = time.perf_counter()
    report = json.loads(subprocess.check_output(list(map(str, command))))
    seconds = time.perf_counter() - began
    return {key: report[key] for key in ("words", "types", "sentences", "vocabulary")} | {
        "prepare_s": seconds,
        "prepare_words_per_s": report["words"] / seconds,
        "prepare_peak_gb": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9,
    }


def measure_batches(path: Path, preset: str, devices: int) -> dict[str, float]:
    """Times the batches that one host's `devices` would get, from threads as in training."""
    import jax

    from bilm_jax.parallel.mesh import make_mesh
    from bilm_jax.training.step.batches import Batches

    mesh, config, began = (
        make_mesh(jax.devices()[:devices]),
        load_config(preset),
        time.perf_counter(),
    )
    corpus, tokens = open_corpus(path), config.train.tokens_per_step
    batches = Batches(data := Mixture.of(corpus, config), config, mesh)
    epoch = data.data_order.steps_per_epoch
    first = 8 * epoch + epoch * 8 // 10  # far into the ninth epoch
    batches.at(first)
    result = {"open_and_seek_s": time.perf_counter() - began}

    def times(first: int, count: int, threads: int) -> np.ndarray:
        with contextlib.closing(batches.starting_at(first, threads)) as upcoming:
            return np.diff([time.perf_counter() for _ in zip(range(count), upcoming, strict=False)])

    count = TIMED_TOKENS // tokens
    result["slowest_batch_during_a_shuffle_s"] = times(first, 2 * count, 2).max()
    data.read(9 * epoch, [0])  # waits for that shuffle
    for threads in (1, 2):
        seconds = times(9 * epoch + threads * count, count, threads).mean()
        result[f"tokens_per_s_on_{threads}_threads"] = tokens / seconds
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what is already here is not made again")
    parser.add_argument("--words", type=int, default=800_000_000)
    parser.add_argument("--types", type=int, default=2_400_000)
    arguments = parser.parse_args()
    text, corpus = arguments.folder / "text", arguments.folder / "corpus"
    if not text.exists():
        generate(text, arguments.words, arguments.types)
    result = {} if corpus.exists() else measure_prepare(text, corpus)
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")
    batches = {
        name: measure_batches(corpus, name, n) for name, n in (("elmo", 1), ("elmo-node", 8))
    }
    print(json.dumps(result | batches, indent=2))


if __name__ == "__main__":
    main()
