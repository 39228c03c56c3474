import math

import numpy as np
import pytest

from bench.records.tuning import Trial
from bench.tuner.fit import Fit
from bench.tuner.space import Range, Space
from bench.tuner.tuning import Tuning, next_budget, opening_trials
from tests.tuner.contests import HELD_OUT, fitted_to_real_runs, plateau_and_ridge, spend, tuning_of


def real_surface(name, setting):
    rate, decay = setting["lr"], setting["weight_decay"]
    return 10.0 if rate > 0.3 else max(10.0, float(plateau_and_ridge((rate, decay), *fitted_to_real_runs())))


def tuning_over(values, default, guess=None):
    space = Space(values)
    return Tuning(space, opening_trials(space, default, guess or default), HELD_OUT)


def test_the_usual_budget_leaves_the_plateau_for_the_ridge():
    tuning = tuning_of({})
    spend({"at": tuning}, [], 12, real_surface)
    assert tuning.trials[0] == Trial({"lr": 0.1, "weight_decay": 0.0005}, pytest.approx(29.6, abs=1), "default")
    assert len(tuning.trials) == 12 and tuning.fit.best.score > 35


def test_the_fit_prefers_a_good_neighbourhood_to_one_lucky_trial():
    space = Space({"share": Range(0, 1, log=False)})
    scores = {0.2: 50.0, 0.21: 50.6, 0.22: 49.2, 0.19: 49.3, 0.7: 50.4, 0.72: 50.3, 0.68: 50.5, 0.75: 50.3}
    trials = [Trial({"share": share}, score, "proposed") for share, score in scores.items()]
    assert Fit(space, trials, 2000).best.settings["share"] > 0.6


def test_a_trial_that_diverged_is_never_chosen_over_one_that_scored_nothing():
    trials = [Trial({"lr": 0.1}, None, "default"), Trial({"lr": 0.01}, 0.0, "proposed")]
    assert Fit(Space({"lr": Range(0.001, 1)}), trials, 1000).best is trials[1]


def test_more_trials_leave_less_headroom_and_it_covers_what_is_really_left():
    random, tuning, found = np.random.default_rng(0), tuning_of({}), []
    top = sum(fitted_to_real_runs()[:2])
    for budget in (4, 12, 36):
        spend({"at": tuning}, [], budget, lambda *trial: real_surface(*trial) + random.normal(0, 0.4))
        found.append(tuning.fit.headroom)
        assert top - real_surface("at", tuning.best) < tuning.fit.headroom
    assert found[0] > 2 > found[1] > found[2]


def test_rivals_get_equal_budgets_and_try_each_others_best():
    best_rate = {"base": 0.01, "one": 0.1, "two": 0.03}
    tunings = {"base": tuning_of({}), "one": tuning_of({"method": "trades"}), "two": tuning_of({"outer": "engm"})}
    tunings["fixed"] = Tuning(Space({}), [], HELD_OUT, {"lr": 0.0123, "weight_decay": 0})
    pairs = [(name, "base") for name in ("one", "two", "fixed")]
    spend(tunings, pairs, 10, lambda name, setting: 50 - abs(math.log(setting["lr"] / best_rate[name])))
    assert [len(tuning.trials) for tuning in tunings.values()] == [10, 10, 10, 0]

    def best_when_searching_alone(name):
        return Fit(tunings[name].space, tunings[name].trials[:7], HELD_OUT).best.settings["lr"]

    tried = {name: {trial.settings["lr"] for trial in tunings[name].trials} for name in best_rate}
    assert tried["base"] >= {best_when_searching_alone("one"), best_when_searching_alone("two"), 0.0123}
    assert best_when_searching_alone("base") in tried["one"] & tried["two"]
    assert tunings["base"].trials[7].origin == "rival"


@pytest.mark.parametrize("grows", [True, False])
def test_only_our_own_range_grows(grows):
    tuning = tuning_over({"lr": Range(0.01, 0.1, grows=grows)}, {"lr": 0.03})
    spend({"a": tuning}, [], 10, lambda _, setting: 50 - 2 * abs(math.log(setting["lr"] / 0.5)))
    assert 0.3 < tuning.best["lr"] < 0.8 if grows else tuning.best["lr"] == 0.1


def test_lists_whole_numbers_and_a_setting_that_is_off_are_searched_until_nothing_is_left():
    values = {"augment": ["flip", "crop"], "depth": Range(1, 2, log=False, whole=True), "ema": [0.9]}
    default, guess = {"augment": None, "depth": 1, "ema": None}, {"augment": "flip", "depth": 1, "ema": 0.9}
    tuning = tuning_over(values, default, guess)
    spend({"a": tuning}, [], 20, lambda _, setting: 50.0 + 3 * setting["depth"] + 3 * (setting["augment"] == "crop"))
    assert len(tuning.trials) == 5 and tuning.best == {"augment": "crop", "depth": 2, "ema": 0.9}


def test_a_budget_grows_to_three_times_the_usual_one():
    assert [next_budget(budget, 12) for budget in (12, 18, 27, 36)] == [18, 27, 36, None]
