import numpy as np
import pytest
from scipy import special, stats

from bench.leaderboards.intervals import difference, score

from .synthetic import bits

TRIALS = 1000
FLOOR = 0.935  # 95%, less two standard errors of the simulation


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


def test_a_difference_matches_the_analysis_of_variance():
    rng = np.random.default_rng(0)
    treated, control = rng.random((2, 4, 60)) < [[[0.9], [0.5], [0.7], [0.6]], [[0.5]] * 4]
    gaps = treated.astype(float) - control
    by_example = np.append(gaps.mean(0), [1, -1])
    residuals = gaps - gaps.mean(0) - gaps.mean(1, keepdims=True) + gaps.mean()
    residual = (residuals**2).sum() / (3 * 59) / (4 * 60)
    seed_part = (stats.t.ppf(0.975, 3) * stats.sem(gaps.mean(1))) ** 2
    half = np.sqrt(1.96**2 * (by_example.var() / 62 - residual) + seed_part)
    ours = difference(list(map(bits, treated)), list(map(bits, control)))
    expected = 100 * np.array([gaps.mean(), by_example.mean() - half, by_example.mean() + half])
    assert (ours.mean, ours.low, ours.high) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("wins", "losses", "verdict"),
    [(30, 2, "better"), (2, 30, "worse"), (0, 0, "not distinguishable"), (3, 0, "not distinguishable")],
)
def test_verdicts(wins, losses, verdict):
    treated, control = ("1" * wins + "0" * losses).ljust(200, "1"), ("0" * wins + "1" * losses).ljust(200, "1")
    found = difference([treated], [control])
    assert found.verdict == verdict
    assert found.low < found.mean < found.high


def coverage(seeds, n, seed_noise, example_noise, run_noise, gain):
    """Coverage of both intervals in a probit model, whose true accuracies are known exactly."""
    rng = np.random.default_rng(0)
    deviation = np.sqrt(1 + seed_noise**2 + example_noise**2 + run_noise**2)
    truth = 100 * (special.ndtr((0.3 + gain) / deviation) - special.ndtr(0.3 / deviation))
    gap_hits = score_hits = 0
    for _ in range(TRIALS):
        levels = np.array([0.3 + gain, 0.3])[:, None, None] + rng.normal(0, seed_noise, (2, seeds, 1))
        margins = levels + rng.normal(size=n) + rng.normal(0, example_noise, (2, 1, n))
        treated, control = ([bits(run > 0) for run in runs] for runs in rng.normal(margins, run_noise))
        gap, accuracy = difference(treated, control), score(treated)
        gap_hits += gap.low <= truth <= gap.high
        these_models = 100 * special.ndtr(levels[0] / np.sqrt(deviation**2 - seed_noise**2)).mean()
        score_hits += accuracy.low <= these_models <= accuracy.high
    return gap_hits / TRIALS, score_hits / TRIALS


# seeds, examples, then the noise from seeds, from examples and from each run's own errors, and the true gain
SCENARIOS = {
    "both noises": (3, 1000, 0.03, 0.2, 0.2, 0.03),
    "mostly seed noise": (3, 1000, 0.2, 0.05, 0.05, 0.03),
    "mostly test-sample noise": (5, 300, 0, 0.5, 0.05, 0.03),
    "two seeds": (2, 500, 0.2, 0.1, 0.1, 0),
    "ten seeds": (10, 300, 0.05, 0.2, 0.2, 0.03),
    "one seed, no seed noise": (1, 500, 0, 0.2, 0.2, 0.03),
    "few discordant examples": (3, 100, 0, 0.005, 0.005, 0.03),
    "few discordant examples, one seed": (1, 100, 0, 0.01, 0.01, 0.05),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_intervals_cover_the_truth(name):
    gap, accuracy = coverage(*SCENARIOS[name])
    assert min(gap, accuracy) >= FLOOR
    if name in ("mostly seed noise", "mostly test-sample noise", "ten seeds", "one seed, no seed noise"):
        assert gap <= 0.98  # not covering merely by being wide


def test_one_seed_cannot_cover_seed_noise():
    assert coverage(1, 1000, 0.2, 0.05, 0.05, 0.03)[0] < 0.5
