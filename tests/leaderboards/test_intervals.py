import numpy as np
import pytest
from scipy import special, stats

from bench.records.intervals import score, survivors
from tests.leaderboards.synthetic import bits


@pytest.mark.parametrize(("correct", "n"), [(0, 20), (1, 1), (57, 100), (100, 100), (5500, 10_000)])
def test_the_interval_of_an_accuracy_is_wilsons(correct, n):
    ours = score(["1" * correct + "0" * (n - correct)])
    oracle = stats.binomtest(correct, n).proportion_ci(method="wilson")
    assert (ours.low, ours.high) == pytest.approx((100 * oracle.low, 100 * oracle.high), abs=1e-3)
    assert ours.sd is None


def test_seeds_give_a_sample_deviation_and_no_more_examples():
    ours = score(["1110", "1100", "1000"])
    assert (ours.mean, ours.sd) == pytest.approx((50, np.std([75, 50, 25], ddof=1)))
    assert (ours.low, ours.high) == (score(["1100"]).low, score(["1100"]).high)


def test_survivors_of_strings_of_different_lengths():
    assert survivors(["0111", "010"]) == "0101"


@pytest.mark.parametrize(("seeds", "n"), [(1, 100), (3, 500)])
def test_the_interval_of_an_accuracy_covers_the_truth(seeds, n):
    rng, truth = np.random.default_rng(0), 100 * special.ndtr(0.3 / np.sqrt(1.04))
    found = [score([bits(run > 0) for run in rng.normal(rng.normal(0.3, 1, n), 0.2, (seeds, n))]) for _ in range(1000)]
    assert 0.935 <= np.mean([ends.low <= truth <= ends.high for ends in found]) <= 0.98
