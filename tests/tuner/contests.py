"""Whole contests, with the real tuner and the real intervals, on accuracies that a formula gives."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.optimize import curve_fit

from bench.leaderboards.comparisons import UNDECIDED, verdict_on
from bench.leaderboards.differences import Contrast, Sample
from bench.leaderboards.study import Study
from bench.records.tuning import Trial
from bench.sweep.ranges import usual_search
from bench.training.settings import train_settings
from bench.tuner.tuning import Tuning, next_budget, next_trials, usual_budget

# The rate, the decay and the robust accuracy of AT with MSGD under RECIPE, on 4,000 CIFAR-10 test images.
RECIPE = {"data": "cifar10", "arch": "small-cnn", "train_size": 4500, "val_size": 500, "epochs": 30}
REAL_RUNS = [
    *[(0.025, 0.0005, 30.2), (0.1, 0.0005, 29.8), (0.141, 0.0005, 30.5), (0.2, 0.0005, 27.8), (0.05, 0.005, 30.3)],
    *[(0.00625, 0.02, 33.3), (0.025, 0.02, 34.8), (0.05, 0.02, 35.3), (0.1, 0.01, 34.7), (0.0125, 0.05, 35.1)],
    *[(0.025, 0.08, 30.3), (0.003, 0.21, 28.85), (0.1, 0.0043, 32.0)],
]
COLLAPSES_ABOVE, CHANCE = 0.3, 10.0  # Real runs at a rate of 0.4 gave one answer to every image.
SEED_SD, HELD_OUT, TESTED = 0.4, 5000, 10_000
HELD_OUT_SD = 100 * math.sqrt(0.04 / HELD_OUT)
POINT = 0.0257  # On the probit scale, near 50% accuracy.


def plateau_and_ridge(rate_and_decay, plateau, height, place, slant, rise, fall):
    rate, decay = rate_and_decay
    beyond = np.log(np.maximum(rate * decay, 1e-12)) - place - slant * np.log(rate / 0.05)
    return plateau + height * np.exp(-np.square(np.minimum(beyond, 0) / rise)) - fall * np.square(np.maximum(beyond, 0))


@cache
def fitted_to_real_runs():
    runs = np.array(REAL_RUNS).T
    return curve_fit(plateau_and_ridge, runs[:2], runs[2], [30, 5, -7, 0.4, 1, 3])[0]


def surface(shape, random):
    """The fitted surface, with its ridge moved and turned at random. A peak also falls off along the ridge."""
    plateau, height, place, _, rise, fall = fitted_to_real_runs()
    place, slant = place + random.normal(0, 0.4), random.uniform(0, 0.7)
    height, along = {"plateau": (0, 0), "ridge": (height, 0.03), "peak": (height, 0.25)}[shape]

    def accuracy(rate, decay):
        level = plateau_and_ridge((rate, decay), plateau, height, place, slant, rise, fall)
        return CHANCE if rate > COLLAPSES_ABOVE else max(CHANCE, float(level) - along * math.log(rate / 0.05) ** 2)

    return accuracy


@dataclass(frozen=True)
class Rival:
    """The baseline in disguise. At its best setting it is as good as the baseline is at its own, plus `gain`."""

    flags: dict
    fixed: tuple = ()
    gradient_scale: object = lambda setting: 1
    gain: float = 0


RIVALS = {
    "the same recipe": Rival({}),
    "the loss times 0.03": Rival({}, gradient_scale=lambda setting: 0.03),
    "a default rate of 0.001": Rival({"lr": 0.001}),
    "a default rate of 3": Rival({"lr": 3}),
    "ENGM with a huge α": Rival({"outer": "engm", "alpha": 1e9}, fixed=("alpha",)),
    "ENGM that only scales": Rival({"outer": "engm"}, gradient_scale=lambda setting: min(1, setting["alpha"] / 12)),
    "a gain of 1": Rival({}, gain=1),
    "a gain of 1, at the right λ": Rival({"method": "trades"}, gain=1),
}


def tuning_of(flags, fixed=()):
    def settings_at(point):
        return train_settings(RECIPE | flags | point)

    plan = usual_search(settings_at, {}, dict.fromkeys(fixed), 50_000)
    return Tuning(plan.space, plan.opening, HELD_OUT)


def spend(tunings, pairs, budget, score):
    while any((batches := next_trials(tunings, pairs, budget)).values()):
        for name, batch in batches.items():
            tunings[name].trials += [Trial(point, score(name, point), origin) for point, origin in batch]


def contest(rival, shape, seed, *, allow_for_headroom=True):
    """Return the verdict on the rival, and the trials that each side took. The rounds are those of sweep/contest.py."""
    random, study = np.random.default_rng(seed), Study(planned=[("rival", "baseline")])
    accuracy, best_weight = surface(shape, random), 6 * math.exp(random.normal(0, 0.5))

    def truth(name, setting):
        if name == "baseline":
            return accuracy(setting["lr"], setting["weight_decay"])
        scale, off_weight = rival.gradient_scale(setting), math.log(setting.get("kl_weight", best_weight) / best_weight)
        return accuracy(setting["lr"] * scale, setting["weight_decay"] / scale) + rival.gain - 0.8 * off_weight**2

    def score(name, setting):
        return truth(name, setting) + random.normal(0, math.hypot(SEED_SD, HELD_OUT_SD))

    # Each example has a difficulty, each recipe its own view of that, and each run its own.
    difficulty = random.standard_normal(TESTED, "f")
    views = {name: difficulty + 0.1 * random.standard_normal(TESTED, "f") for name in study.planned[0]}
    by_run = np.lib.stride_tricks.sliding_window_view(0.2 * random.standard_normal(2 * TESTED, "f"), TESTED)

    @cache
    def outcomes(name, setting):
        levels = truth(name, dict(setting)) - 35 + SEED_SD * random.standard_normal((12, 1))
        return (views[name] + by_run[random.choice(TESTED, 12, replace=False)] > -POINT * levels).astype("i1")

    def sample(name, seeds):
        fit = tunings[name].fit
        runs = outcomes(name, tuple(fit.best.settings.items()))[:seeds]
        return Sample(runs, range(seeds), headroom=fit.headroom if allow_for_headroom else 0)

    tunings = {"rival": tuning_of(rival.flags, rival.fixed), "baseline": tuning_of({})}
    budget = usual = usual_budget(len(tunings["rival"].space.values))
    while True:
        spend(tunings, study.planned, budget, score)
        larger = next_budget(budget, usual)
        for seeds in study.looks:
            found = Contrast(*(sample(name, seeds) for name in tunings), study.error_rates(seeds, planned=True))
            verdict = verdict_on(found.difference.low, found.difference.high, study.gap)
            if verdict != UNDECIDED:
                return verdict, budget
            if larger and (verdict_on(*found.without_headroom, study.gap) != UNDECIDED or found.headroom_outweighs(12)):
                break
        else:
            return verdict, budget
        budget = larger
