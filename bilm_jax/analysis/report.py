"""`bilm report`: runs' loss and held-out perplexity, against tokens and against time."""

import io
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from etils import epath
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bilm_jax.analysis import pages
from bilm_jax.errors import BilmError
from bilm_jax.io.paths import PathLike
from bilm_jax.runs.run import Run

_MOST_POINTS, _OUTLIER = 400, 20
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "axes.grid": True,
    "grid.alpha": 0.3,
}


class Curve(NamedTuple):
    tokens: np.ndarray
    seconds: np.ndarray
    values: np.ndarray
    """NaN where a figure was not finite."""


class History(NamedTuple):
    name: str
    step: int
    loss: Curve
    perplexity: Curve

    @property
    def best(self) -> float:
        return float(np.fmin.reduce(self.perplexity.values))


def write_report(runs: Sequence[PathLike], out: PathLike) -> None:
    """Writes an HTML page or, if `out` ends in .png, a picture."""
    path = pages.check_target(out, ".html", ".png")
    names = [Run(run).path.name for run in runs]
    names = names if len(set(names)) == len(names) else [os.fspath(run) for run in runs]
    write_histories(list(map(read_history, runs, names)), path)


def write_histories(histories: Sequence[History], path: epath.Path) -> None:
    picture = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        if path.suffix.lower() == ".png":
            _draw(histories).savefig(picture, format="png", metadata={"Software": pages.MAKER})
            return pages.write(path, picture.getvalue())
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        _draw(histories).savefig(picture, format="svg", metadata=metadata)
    svg = "<svg" + picture.getvalue().decode().partition("<svg")[2]
    pages.write(path, pages.render("report.html", title="Training", picture=svg, runs=histories))


def read_history(path: PathLike, name: str) -> History:
    if not (run := Run(path)).exists():
        raise BilmError(f"{path} is not a run. Name a folder that `bilm train --out` wrote.")
    records = run.read_metrics()
    if not (steps := [record for record in records if "loss" in record]):
        raise BilmError(f"{path} has logged no step yet.")

    def column(rows: list[dict[str, float]], key: str) -> np.ndarray:
        return np.array([row[key] for row in rows], float)

    loss = Curve(*(column(steps, key) for key in ("tokens", "elapsed_s", "loss")))
    evaluations = [record for record in records if "heldout_perplexity" in record]
    tokens = column(evaluations, "step") * loss.tokens[-1] / steps[-1]["step"]
    seconds = np.interp(tokens, [0, *loss.tokens], [0, *loss.seconds])
    perplexity = Curve(tokens, seconds, column(evaluations, "heldout_perplexity"))
    printable = name.encode(errors="replace").decode()
    return History(printable, steps[-1]["step"], loss, perplexity)


def _draw(histories: Sequence[History]) -> Figure:
    figure = Figure((11, 7.5), dpi=110, layout="constrained")
    losses, perplexities = figure.subplots(2, 2, sharex="col", sharey="row")
    longest = max(history.loss.seconds[-1] for history in histories)
    unit, size = ("Hours", 3600) if longest > 3 * 3600 else ("Minutes", 60)
    lines = []
    for i, history in enumerate(histories):
        style = {"color": f"C{i % 10}", "linestyle": ("-", "--", ":")[i // 10 % 3]}
        for axes, curve, marker in (
            (losses, _thinned(history.loss), "." * (len(history.loss.values) < 20)),
            (perplexities, history.perplexity, "o"),
        ):
            (line,) = axes[0].plot(curve.tokens, curve.values, marker=marker, **style)
            axes[1].plot(curve.seconds / size, curve.values, marker=marker, **style)
        lines.append(line)
    losses[0].set_ylabel("Sampled loss, in nats")
    perplexities[0].set(xlabel="Tokens", ylabel="Held-out perplexity", xlim=0)
    perplexities[0].xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    perplexities[1].set(xlabel=unit, xlim=0)
    _scale_perplexity(perplexities[0], np.concatenate([h.perplexity.values for h in histories]))
    legend = figure.legend(lines, ["run"] * len(lines), loc="outside upper center", ncols=4)
    for text, history in zip(legend.get_texts(), histories, strict=True):
        text.set_text(history.name)  # as a label, a name that starts with _ would be left out
    return figure


def _scale_perplexity(axes: Axes, values: np.ndarray) -> None:
    if not len(values := values[np.isfinite(values)]):
        axes.text(0.5, 0.5, "Not evaluated", ha="center", transform=axes.transAxes)
        return
    # One evaluation gone astray would flatten the rest, so its line leaves the picture.
    if len(usual := values[values < _OUTLIER * np.median(values)]) < len(values):
        axes.set_ylim(usual.min() / 1.1, usual.max() * 1.5)
    if usual.max() > 5 * usual.min():
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5), numticks=30))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())


def _thinned(curve: Curve) -> Curve:
    """Averages neighbouring points, for a run that logged more than a picture can show."""
    parts = min(len(curve.values), _MOST_POINTS)
    return Curve(*(np.array([x.mean() for x in np.array_split(axis, parts)]) for axis in curve))
