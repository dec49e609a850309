import math

import pytest

from bilm_jax.analysis.nearest_uses import nearest_uses
from bilm_jax.corpus.store import open_corpus


def test_the_unigram_baseline_by_hand(bilm, tmp_path):
    (tmp_path / "train").write_text("a a a b\na c\n")
    (tmp_path / "held").write_text("a z\n")
    texts = tmp_path / "train", "--heldout", tmp_path / "held"
    bilm("prepare", *texts, "--max-vocab", 5, "--out", tmp_path / "corpus")
    expected = math.prod([8 / 4, 8 / 1, 8 / 2]) ** (1 / 3)  # a, <UNK>, </S>
    assert open_corpus(tmp_path / "corpus").unigram_perplexity() == pytest.approx(expected)


@pytest.mark.slow
def test_nearest_uses_are_other_uses_in_falling_order(trained, corpus):
    import bilm_jax

    found = list(nearest_uses(bilm_jax.load(trained), open_corpus(corpus), "the"))
    assert len({use for use, _ in found}) == 3
    for use, neighbours in found:
        similarities, lines = zip(*neighbours, strict=True)
        assert list(similarities) == sorted(similarities, reverse=True)
        assert use not in lines and all("[the]" in line for line in lines)
