"""`bilm report`: runs' loss and held-out perplexity, against tokens and against time."""

import io
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from etils import epath
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bilm_jax.analysis import pages
from bilm_jax.analysis.published import draw_published
from bilm_jax.config.keys import Settings, settings_of
from bilm_jax.errors import BilmError
from bilm_jax.formats.stored_model import describe_lineage
from bilm_jax.io.paths import PathLike
from bilm_jax.runs.record import RunRecord
from bilm_jax.runs.run import Run
from bilm_jax.text.benchmark import read_recipe

log = logging.getLogger(__name__)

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
    record: RunRecord | None = None
    mixed: Mapping[str, Curve] = MappingProxyType({})
    """Held-out perplexity on the corpora that were mixed in, by name."""

    @property
    def lineage(self) -> str:
        return describe_lineage(self.record.lineage) if self.record else ""

    @property
    def best(self) -> float:
        return float(np.fmin.reduce(self.perplexity.values))


def write_report(runs: Sequence[PathLike], out: PathLike, published: bool = False) -> None:
    """Writes an HTML page or, if `out` ends in .png, a picture. `published` adds the published
    curves of the One Billion Word Benchmark."""
    path = pages.check_target(out, ".html", ".png")
    names = [Run(run).path.name for run in runs]
    names = names if len(set(names)) == len(names) else [os.fspath(run) for run in runs]
    histories, words = list(map(read_history, runs, names)), read_recipe()["vocabulary"]
    for history in histories if published else ():
        if history.record and history.record.corpus["report"]["vocabulary"] != words:
            log.warning(
                f"{history.name} does not have the benchmark's {words:,} words, so it cannot be "
                "compared with the published curves."
            )
    write_histories(histories, path, published)


def write_histories(
    histories: Sequence[History], path: epath.Path, published: bool = False
) -> None:
    picture = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure = _draw(histories, published)
        if path.suffix.lower() == ".png":
            figure.savefig(picture, format="png", metadata={"Software": pages.MAKER})
            return pages.write(path, picture.getvalue())
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(picture, format="svg", metadata=metadata)
    svg = "<svg" + picture.getvalue().decode().partition("<svg")[2]
    content = {"picture": svg, "runs": histories, "differences": _differences(histories)}
    pages.write(path, pages.render("report.html", title="Training", **content))


def _differences(histories: Sequence[History]) -> dict[str, list[object]]:
    """Returns each run's value for the settings and the data in which the runs differ."""

    def settings(record: RunRecord) -> Settings:
        shares = (share for share in record.data_order.components if share.weight)
        data = ", ".join(f"{x.name} ({x.fingerprint[:6]}) {x.weight:g}" for x in shares)
        return {"data": data} | settings_of(record.config)

    runs = [settings(history.record) if history.record else {} for history in histories]
    rows = {key: [run.get(key) for run in runs] for key in runs[0]}
    return {key: values for key, values in rows.items() if values.count(values[0]) < len(values)}


def read_history(path: PathLike, name: str) -> History:
    if not (run := Run(path)).exists():
        raise BilmError(f"{path} is not a run. Name a folder that `bilm train --out` wrote.")
    records = run.read_metrics()
    if not (steps := [record for record in records if "loss" in record]):
        raise BilmError(f"{path} has logged no step yet.")

    def column(rows: list[dict[str, float]], key: str) -> np.ndarray:
        return np.array([row[key] for row in rows], float)

    loss = Curve(*(column(steps, key) for key in ("tokens", "elapsed_s", "loss")))
    stored = run.read()

    def evaluated(key: str) -> Curve:
        rows = [record for record in records if key in record]
        tokens = np.array([stored.data_order.tokens(row["step"]) for row in rows], float)
        start = [] if stored.parent else [0]  # a branch's clock goes on from its parent's
        seconds = np.interp(tokens, [*start, *loss.tokens], [*start, *loss.seconds])
        return Curve(tokens, seconds, column(rows, key))

    names = (x.corpus["name"] for x in stored.mix)
    mixed = {name: evaluated(f"heldout_perplexity/{name}") for name in names}
    printable = name.encode(errors="replace").decode()
    return History(
        printable, steps[-1]["step"], loss, evaluated("heldout_perplexity"), stored, mixed
    )


def _draw(histories: Sequence[History], published: bool) -> Figure:
    figure = Figure((11, 7.5), dpi=110, layout="constrained")
    losses, perplexities = figure.subplots(2, 2, sharex="col", sharey="row")
    longest = max(history.loss.seconds[-1] for history in histories)
    unit, size = ("Hours", 3600) if longest > 3 * 3600 else ("Minutes", 60)
    lines = []
    for i, history in enumerate(histories):
        style: dict[str, Any] = {"color": f"C{i % 10}", "linestyle": ("-", "--", ":")[i // 10 % 3]}
        for axes, curve, marker in (
            (losses, _thinned(history.loss), "." * (len(history.loss.values) < 20)),
            (perplexities, history.perplexity, "o"),
        ):
            (line,) = axes[0].plot(curve.tokens, curve.values, marker=marker, **style)
            axes[1].plot(curve.seconds / size, curve.values, marker=marker, **style)
        lines.append((line, history.name))
        for (name, curve), marker in zip(history.mixed.items(), itertools.cycle("s^vD")):
            hollow = {"marker": marker, "markerfacecolor": "white", "linewidth": 0.7} | style
            (line,) = perplexities[0].plot(curve.tokens, curve.values, **hollow)
            perplexities[1].plot(curve.seconds / size, curve.values, **hollow)
            lines.append((line, f"{history.name}, on {name}"))
    losses[0].set_ylabel("Sampled loss, in nats")
    perplexities[0].set(xlabel="Tokens", ylabel="Held-out perplexity", xlim=0)
    perplexities[1].set(xlabel=unit, xlim=0)
    if published:
        lines += draw_published(losses[0], perplexities[0])
        perplexities[0].autoscale(axis="x")
        perplexities[0].set_xscale("log")  # a pilot is a thousandth as long as they are
    perplexities[0].xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    drawn = [np.asarray(line.get_ydata()) for line in perplexities[0].lines]
    _scale_perplexity(perplexities[0], np.concatenate(drawn))
    handles, names = zip(*lines, strict=True)
    legend = figure.legend(handles, ["run"] * len(lines), loc="outside upper center", ncols=4)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)  # as a label, a name that starts with _ would be left out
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
