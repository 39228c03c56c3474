"""The figures of docs/versus.md: BENCH_CONTESTS=150 pytest -s tests/tuner/test_placebos.py"""
# ruff: noqa: T201

import os
from collections import Counter

import numpy as np
import pytest
from scipy.stats import binom

from tests.tuner.contests import REAL_RUNS, RIVALS, contest, fitted_to_real_runs, plateau_and_ridge

CONTESTS = int(os.environ.get("BENCH_CONTESTS", 3))
SHAPES = ("peak", "ridge", "plateau")


def verdicts(name, contests=CONTESTS, shapes=SHAPES, **options):
    first_seed = 1000 * (1 + list(RIVALS).index(name))
    found = [contest(RIVALS[name], shapes[n % len(shapes)], first_seed + n, **options) for n in range(contests)]
    counts = Counter(verdict for verdict, _ in found)
    print(f"\n{name}: {dict(counts)} of {contests}, with {np.mean([trials for _, trials in found]):.0f} trials a side")
    return counts


def test_the_surface_follows_the_real_runs():
    runs = np.array(REAL_RUNS).T
    assert np.std(plateau_and_ridge(runs[:2], *fitted_to_real_runs()) - runs[2]) < np.std(runs[2]) / 3


def test_a_disguised_copy_is_rarely_called_better_or_worse():
    counts = sum((verdicts(name) for name, rival in RIVALS.items() if not rival.gain), Counter())
    assert counts["better"] + counts["worse"] <= binom.ppf(0.95, counts.total(), 0.05)
    assert counts["equivalent"] > 0


@pytest.mark.parametrize("name", [name for name, rival in RIVALS.items() if rival.gain])
def test_a_gain_of_one_point_is_found(name):
    counts = verdicts(name)
    assert counts["better"] >= binom.ppf(0.05, counts.total(), 0.8)


def test_without_headroom_a_scaled_loss_is_often_told_from_itself():
    counts = verdicts("the loss times 0.03", max(CONTESTS, 15), ["peak"], allow_for_headroom=False)
    assert counts["better"] + counts["worse"] > 0.1 * counts.total()
