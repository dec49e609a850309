"""Accuracy, and span F1 for tags that mark spans."""

import re
from collections.abc import Iterable, Sequence

Labels = Sequence[Sequence[str]]
Scores = dict[str, float]


def is_span_tag(label: str) -> bool:
    """Of BIO, BIOES, BILOU or BMES, with or without a type."""
    return re.fullmatch(r"(?i)O|[BIESLUM]([-_].+)?", label) is not None


def marks_spans(labels: Iterable[str]) -> bool:
    others = set(labels) - {"O", "o"}
    has_insides = any(len(label) > 1 or label in "BI" for label in others)
    return has_insides and all(map(is_span_tag, others))


def spans(tags: Sequence[str]) -> set[tuple[int, int, str]]:
    """Start, end and type. As in CoNLL's scorer, a tag that continues nothing starts a span."""
    found: list[tuple[int, int, str]] = []
    for i, tag in enumerate(tags):
        place, kind = tag[0].upper(), tag[2:]
        is_open = found and found[-1][1:] == (i, kind) and tags[i - 1][0].upper() in "BIM"
        if is_open and place in "IMEL":
            found[-1] = (found[-1][0], i + 1, kind)
        elif place != "O":
            found.append((i, i + 1, kind))
    return set(found)


def scores(truth: Labels, predicted: Labels, by_span: bool) -> Scores:
    pairs = list(zip(truth, predicted, strict=True))
    same = [a == b for one, other in pairs for a, b in zip(one, other, strict=True)]
    result = {"accuracy": sum(same) / len(same)}
    if by_span:
        right = sum(len(spans(one) & spans(other)) for one, other in pairs)
        real, claimed = (sum(len(spans(tags)) for tags in part) for part in (truth, predicted))
        result["precision"], result["recall"] = right / max(claimed, 1), right / max(real, 1)
        result["span_f1"] = 2 * right / max(real + claimed, 1)
    return result
