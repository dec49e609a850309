"""What a column of labels means, and the columns that no task can learn."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from bilm_jax.errors import BilmError
from bilm_jax.tasks.readers.layouts import Table
from bilm_jax.text.tables import Row
from bilm_jax.text.tokenizers import Tokens

MAX_LABELS = 5_000

_FASTTEXT = "__label__"
_FEW_CLASSES = 20  # more real numbers than this are a scale, and not a set of ratings
_OWN_MODEL = "For that, build a model on bilm_jax.Elmo or bilm_jax.torch.Elmo."
_COLUMNS = "If that is wrong, see --text-column and --label-column."

log = logging.getLogger(__name__)


def label_set(train: Iterable[Sequence[str]]) -> tuple[str, ...]:
    labels = tuple(sorted({label for own in train for label in own}))
    if len(labels) < 2:
        raise BilmError(
            f"Every example taken from --train has the label {labels[0][:60]!r}, so there is "
            "nothing to learn. Check --task, --examples and the file's columns."
        )
    return labels


def unified(labels: Sequence[str], known: Collection[str]) -> list[str]:
    """Spreadsheets and pandas write one number as both `1` and `1.0`. Each gets one spelling: that
    of the `known` labels, or else the shortest."""

    def number(label: str) -> str:
        return re.sub(r"^(-?\d+)\.0+$", r"\1", label)

    spellings: dict[str, str] = {}
    for label in [*sorted(known, key=len), *sorted(set(labels), key=len)]:
        spellings.setdefault(number(label), str(label))
    meant = {x: str(x) if x in known else spellings[number(x)] for x in set(labels)}
    return [meant[label] for label in labels]


def named_tags(
    table: Table, rows: Sequence[Row], tags: Sequence[str], names: Sequence[str]
) -> list[str]:
    """A tag is its number in `names`, or is already one of them."""
    meant = {str(number): name for number, name in enumerate(names)}
    meant = {name: name for name in names} | meant
    tags = unified(tags, meant)
    for row, tag in zip(rows, tags, strict=True):
        if tag not in meant:
            problem = f"--tag-names has the numbers 0 to {len(names) - 1}, and no tag {tag[:30]!r}"
            raise table.malformed(row, problem)
    return [meant[tag] for tag in tags]


def refuse_several_labels(
    table: Table, rows: Sequence[Row], texts: Sequence[str], labels: Sequence[str]
) -> None:
    distinct = set(labels)
    joined = {label for label in distinct if _joins_labels(label, distinct)}
    for row, text, label in zip(rows, texts, labels, strict=True):
        is_list = isinstance(label, Tokens) and len(label.tokens) > 1
        in_fasttext = _FASTTEXT in label and _FASTTEXT in text
        if is_list or in_fasttext or label in joined:
            raise BilmError(
                f"{table.where(row)}: the example has several labels, and a task gives each text "
                f"only one. {_OWN_MODEL}"
            )


def _joins_labels(label: str, labels: Collection[str]) -> bool:
    """As `['a', 'b']`, or as `a,b` where `a` and `b` are also labels on their own."""
    if re.fullmatch(r"\[.+,.+\]", label) or label.count(_FASTTEXT) > 1:
        return True
    parts = [part.strip() for part in re.split(r"[,;|]", label)]
    if len(parts) > 1 and not re.fullmatch(r"-?\d+,\d+", label):  # that may be a decimal comma
        return all(part in labels for part in parts)
    return False


def refuse_regression(table: Table, labels: Counter[str]) -> None:
    are_numbers = all(re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", x) for x in labels)
    are_real = are_numbers and any(re.search(r"[.,]\d*[1-9]", label) for label in labels)
    singles = sum(count == 1 for count in labels.values())
    if len(labels) > _FEW_CLASSES and singles > labels.total() / 2:
        problem = "labels that hardly repeat"
    elif len(labels) > _FEW_CLASSES and are_real:
        problem = "labels that are real numbers"
    else:
        return
    shown = ", ".join(repr(label[:20]) for label in list(labels)[:3])
    raise BilmError(
        f"{table.name} has {problem}: {len(labels):,} in {labels.total():,} examples, such as "
        f"{shown}. See --label-column. Each label is a class, and no task does regression. "
        f"{_OWN_MODEL}"
    )


def check_and_describe(
    table: Table, examples: int, first: str, labels: Counter[str], known: Collection[str]
) -> None:
    """`first` shows the first example as it was understood."""
    first = f"The first example is {first}"
    if len(labels) > MAX_LABELS:
        problem = f"has {len(labels):,} different labels; the limit is {MAX_LABELS:,}"
        raise BilmError(f"{table.name} {problem}. {first}. {_COLUMNS}")
    if known and set(known).isdisjoint(labels):
        problem = "has none of the model's labels, which are the training file's"
        raise BilmError(f"{table.name} {problem}. {first}. {_COLUMNS}")
    shown = ", ".join(repr(label[:30]) for label, _ in labels.most_common(5))
    log.info(f"{table.name}: {examples:,} examples, {len(labels):,} labels, such as {shown}")
    log.info(f"  {first}")
    if known and (unseen := sorted(set(labels) - set(known))):
        log.warning(f"Never seen in training, and so always missed: {', '.join(unseen[:10])}")
    lowered = Counter(label.lower() for label in labels)
    if alike := sorted(label for label in labels if lowered[label.lower()] > 1):
        log.warning(f"These labels differ only in case, and stay apart: {', '.join(alike[:10])}")
