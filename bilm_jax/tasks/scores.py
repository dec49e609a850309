"""Accuracy, and span F1 for tags that mark spans."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Labels = Sequence[Sequence[str]]
Scores = dict[str, float]


class Assessment(NamedTuple):
    """A task model's scores on labelled examples."""

    overall: Scores
    """`accuracy` and, for spans, `precision`, `recall` and `span_f1`."""
    by_type: dict[str, Scores]
    """`precision`, `recall`, `f1` and the true `count`, for each type of span, or each label."""


def is_span_tag(label: str) -> bool:
    """Of BIO, BIOES, BILOU or BMES, with or without a type."""
    return re.fullmatch(r"(?i)O|[BIESLUM]([-_].+)?", label) is not None


def marks_spans(labels: Iterable[str]) -> bool:
    others = set(labels) - {"O", "o"}
    has_insides = any(len(label) > 1 or label in "BI" for label in others)
    return has_insides and all(map(is_span_tag, others))


def continues(before: str, tag: str) -> bool:
    return before[0].upper() in "BIM" and tag[0].upper() in "IMEL" and before[2:] == tag[2:]


def spans(tags: Sequence[str]) -> set[tuple[int, int, str]]:
    """Start, end and type. As in CoNLL's scorer, a tag that continues nothing starts a span."""
    found: list[tuple[int, int, str]] = []
    for i, tag in enumerate(tags):
        if i and continues(tags[i - 1], tag):
            found[-1] = (found[-1][0], i + 1, tag[2:])
        elif tag[0].upper() != "O":
            found.append((i, i + 1, tag[2:]))
    return set(found)


def assess(truth: Labels, predicted: Labels, by_span: bool) -> Assessment:
    def items(tags: Sequence[str]) -> set[tuple[int, int, str]]:
        return spans(tags) if by_span else {(i, i + 1, tag) for i, tag in enumerate(tags)}

    pairs = list(zip(truth, predicted, strict=True))
    same = [a == b for one, other in pairs for a, b in zip(one, other, strict=True)]
    right = Counter(x[2] for one, other in pairs for x in items(one) & items(other))
    real, claimed = (Counter(x[2] for y in part for x in items(y)) for part in (truth, predicted))
    overall = {"accuracy": sum(same) / len(same)}
    if by_span:
        overall |= _retrieval(right.total(), real.total(), claimed.total(), "span_f1")
    by_type = {
        x: _retrieval(right[x], real[x], claimed[x], "f1") | {"count": real[x]}
        for x in sorted(real | claimed)
    }
    return Assessment(overall, by_type)


def _retrieval(right: int, real: int, claimed: int, f1: str) -> Scores:
    return {
        "precision": right / max(claimed, 1),
        "recall": right / max(real, 1),
        f1: 2 * right / max(real + claimed, 1),
    }
