"""The page with which `launch/node.sh` ends: the perplexities, the minutes and the curves."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from bilm_jax.analysis import pages
from bilm_jax.analysis.report import page_content, read_histories
from bilm_jax.io.paths import PathLike, locate
from bilm_jax.text.benchmark import read_recipe

_FULL_VOCABULARY = 793_471


class Score(NamedTuple):
    text: str
    forward: float
    backward: float

    @property
    def average(self) -> float:
        return (self.forward + self.backward) / 2


def write_benchmark_page(
    out: PathLike,
    run: PathLike,
    message: str,
    evaluation: Mapping[str, Any],
    seconds: Mapping[str, float],
) -> str:
    """Writes `report.html` into `out`, and returns its figures as plain text. `evaluation` is what
    `bilm eval --json` prints for the benchmark."""
    path = pages.check_target(locate(out) / "report.html", ".html")
    results = {
        "Held-out shard 00000, the standard test set": evaluation,
        "All 50 held-out shards": evaluation["all_heldout_shards"],
    }
    scores = [
        Score(text, result["forward_perplexity"], result["backward_perplexity"])
        for text, result in results.items()
    ]
    minutes = {stage: spent / 60 for stage, spent in seconds.items()}
    minutes["in all"] = sum(minutes.values())
    paper = read_recipe()["paper_perplexity"]

    histories = read_histories([run])
    assert histories[0].record
    words = histories[0].record.corpus["report"]["vocabulary"]
    if words != _FULL_VOCABULARY:
        message += (
            f" Its vocabulary has {words:,} words and not the benchmark's {_FULL_VOCABULARY:,}, so "
            f"these perplexities cannot be compared with {paper}."
        )
    page = pages.render(
        "benchmark.html",
        title="The One Billion Word Benchmark",
        message=message,
        scores=scores,
        paper=paper,
        minutes=minutes,
        **page_content(histories, published=words == _FULL_VOCABULARY),
    )
    pages.write(path, page)

    lines = [message]
    lines += [f"{x.text}: perplexity {x.average:.2f}; the paper reports {paper}." for x in scores]
    lines.append("Minutes: " + ", ".join(f"{stage} {x:.1f}" for stage, x in minutes.items()))
    return "\n".join([*lines, f"Wrote {path}"])
