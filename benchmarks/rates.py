"""Finds the best learning rates by width and batch size, fits power laws, and tests them.

python -m benchmarks.rates CORPUS

Each point is a run of `mini-fast` with its cells, projection and filters scaled together. A search
doubles or halves one rate until the best of three neighbours is in the middle.
"""

import argparse
from functools import cache, partial
from pathlib import Path

import numpy as np

import bilm_jax

KEYS = "optimizer.learning_rate", "optimizer.table_learning_rate"


@cache
def perplexity(corpus, work, steps, cells, rows, rates):
    model = bilm_jax.load_config("mini-fast").model
    scale = cells / model.lstm.cells
    settings = dict(zip(KEYS, rates, strict=True)) | {
        "model.lstm": {"cells": cells, "dim": int(scale * model.lstm.dim)},
        "model.encoder.filters": [(width, int(scale * n)) for width, n in model.encoder.filters],
        "train": {"steps": steps, "global_batch": rows},
        "eval.max_targets": 10_000,
    }
    run = work / "-".join(map(str, (cells, rows, *rates)))
    found = bilm_jax.train("mini-fast", corpus, run, overrides=settings).heldout_perplexity
    print(f"{cells} cells, {rows} rows, rates {rates}: {found}", flush=True)
    return found or np.inf


def best_rate(measure, rates, which):
    """The lowest point of a parabola through the three, on a logarithmic axis."""

    def at(doublings):
        return measure(tuple(x * 2 ** (doublings * (i == which)) for i, x in enumerate(rates)))

    middle = 0
    while (best := min((middle, middle - 1, middle + 1), key=at)) != middle:
        middle = best
    low, centre, high = map(at, (middle - 1, middle, middle + 1))
    return rates[which] * 2 ** (middle + (low - high) / (2 * (low + high - 2 * centre)))


def power_laws(sizes, measures, start):
    """Returns the exponent and the log coefficient of each rate."""
    best = [[best_rate(measure, start, which) for which in (0, 1)] for measure in measures]
    laws = np.polyfit(np.log(sizes), np.log(best), 1)
    print(f"Sizes {sizes}: best rates {np.round(best, 4).tolist()}, exponents {laws[0].round(2)}")
    return laws


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--cells", type=int, nargs=3, default=[64, 128, 256])
    parser.add_argument("--rows", type=int, nargs=3, default=[8, 32, 128])
    parser.add_argument("--test-cells", type=int, default=512)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--work", type=Path, default=Path("runs/rates"))
    given = parser.parse_args()
    run = partial(perplexity, given.corpus, given.work, given.steps)
    cells, rows, start = given.cells, given.rows, (0.02, 0.1)
    power_laws(rows, [partial(run, cells[1], x) for x in rows], start)
    laws = power_laws(cells, [partial(run, x, rows[1]) for x in cells], start)
    ruled = tuple(np.exp(laws[0] * np.log(given.test_cells) + laws[1]).round(4).tolist())
    measure = partial(run, given.test_cells, rows[1])
    searched = [best_rate(measure, ruled, which) for which in (0, 1)]
    print(f"The rule's rates {ruled} give {measure(ruled)}; the search above found {searched}")
