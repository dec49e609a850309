"""Accuracy, and span F1 for BIO tags."""

import re
from collections.abc import Iterable, Sequence

Labels = Sequence[Sequence[str]]
Scores = dict[str, float]


def is_bio(labels: Iterable[str]) -> bool:
    others = set(labels) - {"O"}
    return bool(others) and all(re.fullmatch(r"[BI](-.+)?", label) for label in others)


def spans(tags: Sequence[str]) -> set[tuple[int, int, str]]:
    """Start, end and type. As in CoNLL's scorer, an I that continues nothing starts a span."""
    found: list[tuple[int, int, str]] = []
    for i, tag in enumerate(tags):
        if tag.startswith("I") and found and found[-1][1:] == (i, tag[2:]):
            found[-1] = (found[-1][0], i + 1, tag[2:])
        elif tag != "O":
            found.append((i, i + 1, tag[2:]))
    return set(found)


def scores(truth: Labels, predicted: Labels, bio: bool) -> Scores:
    pairs = list(zip(truth, predicted, strict=True))
    same = [a == b for one, other in pairs for a, b in zip(one, other, strict=True)]
    result = {"accuracy": sum(same) / len(same)}
    if bio:
        right = sum(len(spans(one) & spans(other)) for one, other in pairs)
        real, claimed = (sum(len(spans(tags)) for tags in part) for part in (truth, predicted))
        result["precision"], result["recall"] = right / max(claimed, 1), right / max(real, 1)
        result["span_f1"] = 2 * right / max(real + claimed, 1)
    return result
