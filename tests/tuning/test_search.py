"""The search, on made-up perplexities."""

import math
import random

import pytest

from bilm_jax.errors import BilmError
from bilm_jax.tuning.search import Rates, best_rates

BEST = Rates(0.01, 0.05)


def valley(rates, noise=0.0):
    """The rates interact, a high one costs more than a low one, and a far higher one diverges."""
    dense, softmax = (math.log2(rate / best) for rate, best in zip(rates, BEST, strict=True))
    if dense > 2.5 or softmax > 3.5:
        return math.inf
    loss = 0.05 * dense**2 * (1 + (dense > 0)) + 0.02 * softmax**2 + 0.015 * dense * softmax
    return 100 * math.exp(loss + random.Random(str(rates)).gauss(0, noise))


@pytest.mark.parametrize("dense", [1 / 16, 0.7, 16])
@pytest.mark.parametrize("softmax", [1 / 16, 1.3, 16])
def test_it_ends_within_a_factor_of_2_from_far_away(dense, softmax):
    tried = []

    def perplexity(rates):
        tried.append(rates)
        return valley(rates, noise=0.005)

    found = best_rates(perplexity, Rates(dense * BEST.dense, softmax * BEST.softmax))
    assert all(0.5 < ours / best < 2 for ours, best in zip(found, BEST, strict=True))
    assert len(set(tried)) == len(tried) < 22


def test_a_good_start_takes_five_trials_and_ends_between_them():
    tried = []

    def bowl(rates):
        tried.append(rates)
        return math.exp(math.log2(rates.dense / 0.012) ** 2 + math.log2(rates.softmax / 0.04) ** 2)

    assert best_rates(bowl, BEST) == (0.012, 0.04) and len(tried) == 5


@pytest.mark.parametrize("perplexity", [lambda rates: math.inf, lambda rates: 1 / rates.dense])
def test_it_gives_up_where_there_is_no_best(perplexity):
    with pytest.raises(BilmError, match="not within 4,096 times"):
        best_rates(perplexity, BEST)
