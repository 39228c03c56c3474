"""The simulations print the figures of docs/leaderboard.md: pytest -s tests/leaderboards/test_differences.py"""
# ruff: noqa: T201

import os

import numpy as np
import pytest
from scipy import special, stats

from bench.leaderboards.differences import Contrast, Sample, pooled_noise, student_quantile

TRIALS = int(os.environ.get("BENCH_TRIALS", 200))
POINT = 0.0257  # on the probit scale, near 50% accuracy


def sample(runs, seeds=None):
    return Sample([(run.astype("u1") + ord("0")).tobytes().decode() for run in runs], seeds or range(len(runs)))


def table(rng, rows=20, seeds=3, n=1000, seed_sd=0.5, first_gains=0, first_sd=None, by_recipe=0.1, by_run=0.2):
    """Rows in a probit model. Examples have a difficulty, each recipe its own view of it, and each run its own."""
    deviations = np.array([first_sd or seed_sd] + [seed_sd] * (rows - 1))
    levels = POINT * deviations[:, None, None] * rng.standard_normal((rows, seeds, 1))
    levels[0] += POINT * first_gains
    margins = rng.standard_normal(n, "f") + by_recipe * rng.standard_normal((rows, 1, n), "f")
    return [sample(row) for row in margins + by_run * rng.standard_normal((rows, seeds, n), "f") > -levels]


def verdicts(rows, baseline, family):
    pooled = pooled_noise(rows)
    gaps = (Contrast(row, baseline, family, pooled).difference for row in rows if row is not baseline)
    return [gap.low > 0 or gap.high < 0 for gap in gaps]


def at_most(rate):
    """With two standard errors of the simulation."""
    return rate + 2 * np.sqrt(rate * (1 - rate) / TRIALS)


@pytest.mark.parametrize("rate", [0.05, 1e-5])
def test_students_quantile_is_scipys(rate):
    for degrees in (1, 2, 3, 4, 9, 38, 200):
        assert student_quantile(rate, degrees) == pytest.approx(stats.t.isf(rate / 2, degrees), rel=3e-4)
    for degrees in (2.5, 3.3, 17.8):
        assert student_quantile(rate, degrees) == pytest.approx(stats.t.isf(rate / 2, degrees), rel=0.02)


@pytest.mark.parametrize("shared", [True, False])
def test_a_difference_matches_the_analysis_of_variance(shared):
    rng, n = np.random.default_rng(0), 2000
    levels = np.array([0.8, 0.4, 0.7, 0.5])[:, None]
    treated, control = rng.random((2, 4, n)) < [levels + np.array([[0.1], [0.05], [0.12], [0.04]]), levels]

    def variances(runs):
        residuals = runs - runs.mean(0) - runs.mean(1, keepdims=True) + runs.mean()
        return np.array([stats.sem(runs.mean(1)) ** 2, (residuals**2).sum() / (3 * (n - 1)) / (4 * n)])

    gaps = treated.astype(float) - control
    if shared:
        (variance, residual), t = variances(gaps), stats.t.isf(0.05 / 4, 3)
    else:
        welch = stats.ttest_ind(treated.mean(1), control.mean(1), equal_var=False).df
        (variance, residual), t = variances(1.0 * treated) + variances(1.0 * control), stats.t.isf(0.05 / 2, welch)
    by_example = np.append(gaps.mean(0), [1, -1])
    half = np.sqrt(1.96**2 * (by_example.var() / (n + 2) - residual) + t**2 * variance)
    ours = Contrast(sample(treated), sample(control, range(4) if shared else range(4, 8))).difference
    expected = 100 * np.array([gaps.mean(), by_example.mean() - half, by_example.mean() + half])
    assert (ours.mean, ours.low, ours.high) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("wins", "losses", "sign"), [(30, 2, 1), (2, 30, -1), (0, 0, 0), (3, 0, 0)])
def test_two_checkpoints_differ_only_on_enough_discordant_examples(wins, losses, sign):
    treated, control = ("1" * wins + "0" * losses).ljust(200, "1"), ("0" * wins + "1" * losses).ljust(200, "1")
    found = Contrast(Sample([treated]), Sample([control])).difference
    assert (found.low > 0) - (found.high < 0) == sign
    assert found.low < found.mean < found.high


EQUAL_ROWS = {
    "both noises": {},
    "mostly seed noise": {"seed_sd": 5, "by_run": 0.05},
    "mostly test-sample noise": {"seed_sd": 0, "by_recipe": 0.4, "by_run": 0.05},
    "two seeds": {"seeds": 2, "seed_sd": 5},
    "five seeds": {"seeds": 5, "seed_sd": 2},
    "one row ten times as unsteady": {"seed_sd": 2, "first_sd": 20},
    "two rows": {"rows": 2, "seed_sd": 5},
}


@pytest.mark.parametrize("name", EQUAL_ROWS)
def test_a_table_of_equal_rows_rarely_holds_a_verdict(name):
    rng, hits = np.random.default_rng(0), []
    for _ in range(TRIALS):
        rows = table(rng, **EQUAL_ROWS[name])
        top, others = max(rows, key=lambda row: sum(row.counts)), len(rows) - 1
        hits.append([any(verdicts(rows, top, len(rows) * others // 2)), any(verdicts(rows, rows[-1], others))])
    print(f"\n{name}: top row, named baseline", 100 * np.mean(hits, 0))
    assert np.mean(hits, 0).max() <= at_most(0.05)


@pytest.mark.parametrize(("seeds", "gain", "least"), [(3, 2, 0), (3, 3, 0.1), (3, 5, 0.75), (5, 2, 0.1), (5, 3, 0.5)])
def test_a_real_gain_is_found(seeds, gain, least):
    rng, hits = np.random.default_rng(0), []
    for _ in range(TRIALS // 4):
        rows = table(rng, seeds=seeds, n=2000, first_gains=gain)
        settings = [(1, None), (19, pooled := pooled_noise(rows)), (190, pooled)]
        hits.append([Contrast(*rows[:2], *setting).difference.low > 0 for setting in settings])
    alone, named, top = np.mean(hits, 0)
    print(f"\n{seeds} seeds, {gain} points: alone, named baseline, top row", 100 * np.mean(hits, 0))
    assert alone >= max(named, 0.3) and named >= top >= least


@pytest.mark.parametrize(("seeds", "seed_sd"), [(1, 0), (2, 5), (3, 0.5), (3, 5), (10, 2)])
def test_an_interval_covers_a_true_gain(seeds, seed_sd):
    rng, truth = np.random.default_rng(0), 100 * special.ndtr(3 * POINT / np.sqrt(1.05 + (POINT * seed_sd) ** 2)) - 50
    gaps = [Contrast(*table(rng, 2, seeds, 500, seed_sd, 3)).difference for _ in range(TRIALS)]
    missed = np.mean([not gap.low <= truth <= gap.high for gap in gaps])
    print(f"\n{seeds} seeds of SD {seed_sd}: coverage", 100 - 100 * missed)
    assert 0 < missed <= at_most(0.05)


def test_following_a_plan_settles_a_gap_of_its_size():
    rng, settled = np.random.default_rng(0), []
    while len(settled) < TRIALS // 2:
        contrast = Contrast(*table(rng, 2, seed_sd=1, first_gains=1.5))
        if contrast.difference.low < 0 < contrast.difference.high:
            plan = contrast.plans()[0]
            settled.append(Contrast(*table(rng, 2, plan.seeds, plan.examples, 1, plan.gap)).difference.low > 0)
    print("\nsettled", 100 * np.mean(settled))
    assert 0.6 <= np.mean(settled) <= 0.95
