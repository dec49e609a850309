"""Published learning curves on the One Billion Word Benchmark, to hold a run against."""

import itertools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bilm_jax.io.documents import read_bundled


def draw_published(losses: Axes, perplexities: Axes) -> list[tuple[Line2D, str]]:
    """Draws against tokens. Returns a line and a name for each, for the legend."""
    curves = read_bundled("published-curves.yaml")
    lines = []
    for (name, points), marker in zip(curves["perplexity"].items(), itertools.cycle("x+1d*")):
        style: dict[str, Any] = {"color": "0.35", "linewidth": 0.7, "marker": marker}
        epochs, values = np.transpose(list(points.items()))
        (line,) = perplexities.plot(epochs * curves["tokens_per_epoch"], values, **style)
        lines.append((line, name))
        if sampled := curves["sampled_perplexity"].get(name):
            steps, values = np.transpose(list(sampled.items()))
            losses.plot(steps * curves["tokens_per_step"], np.log(values), **style)
    return lines
