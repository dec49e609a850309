"""Sentence boundaries against treebanks: python -m benchmarks.sentences FILE.conllu[.gz]..."""

import itertools
import sys
from typing import NamedTuple, get_args

from bilm_jax.text.reader import read_whole
from bilm_jax.text.sentence_breaks import SentenceRules
from bilm_jax.text.tokenizers import Tokenizer

_SENTENCES_IN_A_PARAGRAPH = 5  # where a treebank marks none


class Scores(NamedTuple):
    precision: float
    recall: float
    f1: float


def read_paragraphs(path: str) -> list[list[str]]:
    """Returns the raw text of each paragraph's sentences."""
    lines = read_whole(path, "utf-8")
    is_marked = any(line.startswith("# newpar") for line in lines)
    paragraphs: list[list[str]] = [[]]
    for line in lines:
        is_full = not is_marked and len(paragraphs[-1]) == _SENTENCES_IN_A_PARAGRAPH
        if line.startswith("# newpar") or is_full:
            paragraphs.append([])
        if line.startswith("# text = "):
            paragraphs[-1].append(line.removeprefix("# text = "))
    return [paragraph for paragraph in paragraphs if paragraph]


def score(paragraphs: list[list[str]], rules: SentenceRules) -> Scores:
    """Counts only the boundaries inside a paragraph, since its end cannot be missed."""
    tokenizer = Tokenizer("words", split_sentences=True, sentence_rules=rules)
    shared = found = true = 0
    for sentences in paragraphs:
        text = "".join(x if x.endswith("。") else f"{x} " for x in sentences)
        theirs = _inner_ends(sentences)
        ours = _inner_ends(tokenizer.sentences([text]))
        shared += len(ours & theirs)
        found += len(ours)
        true += len(theirs)
    return Scores(shared / found, shared / true, 2 * shared / (found + true))


def _inner_ends(sentences: list[str]) -> set[int]:
    return set(itertools.accumulate(len("".join(x.split())) for x in sentences[:-1]))


if __name__ == "__main__":
    for path, rules in itertools.product(sys.argv[1:], get_args(SentenceRules)):
        scores = score(read_paragraphs(path), rules)
        print(path, rules, *(f"{name} {x:.3f}" for name, x in scores._asdict().items()))
