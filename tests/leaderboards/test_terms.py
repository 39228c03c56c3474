"""What a verdict's own sentence must say, and what may block it."""

import json
from dataclasses import replace

import pytest

import bench
from bench.leaderboards.boards import make_boards
from bench.leaderboards.lost_seeds import read_lost_seeds
from bench.records.divergence import Divergence, write_divergence
from bench.records.result import Flag
from bench.records.run import Invocation, Run, RunConfig
from bench.records.tuning import SearchInfo, Trial
from tests.leaderboards.synthetic import ones, recipe, result, save, training

LOW, HIGH = (100, 102, 99), (130, 133, 131)
WEAK_PGD = Flag("pgd_undercut", "Stronger attacks took many of PGD's survivors.")


def only(*sides, **given):
    (comparison,) = bench.compare(*sides, **given).comparisons
    return comparison


def tuned(trials=2, fixed=None, headroom=None, **chosen):
    history = [Trial(chosen, 50.0, "default")] * trials
    search = SearchInfo(chosen, {}, trials, [1000], {}, 50.0, history=history, fixed=fixed or {}, headroom=headroom)
    return chosen | (fixed or {}) | {"search": search}


TUNED = tuned(lr=0.1, weight_decay=0.01)


@pytest.mark.parametrize(
    ("method", "settings", "baseline", "clause"),
    [
        ("mart", TUNED, TUNED, None),
        ("at", TUNED | {"augment": "cutmix"}, TUNED, None),
        ("trades", TUNED | {"kl_weight": 6.0}, TUNED, None),
        ("mart", TUNED | {"epochs": 600}, TUNED, "the terms are unequal: epochs=600 against 200"),
        ("at", TUNED | {"arch": "wrn"}, TUNED, "the terms are unequal: arch=wrn against small-cnn"),
        ("mart", TUNED | {"ema": 0.99}, TUNED, "the terms are unequal: ema=0.99 against none"),
        ("mart", tuned(9, lr=0.1, weight_decay=0.01), TUNED, "the terms are unequal: 9 trials against 2"),
        ("trades", TUNED | {"kl_weight": 1.0}, TUNED, "kl_weight=1 was fixed for TRADES + MSGD (kl_weight=1)"),
        ("trades", tuned(lr=1, weight_decay=1, kl_weight=1.5), TUNED, "tuning gave TRADES + MSGD kl_weight=1.5"),
        ("mart", tuned(weight_decay=0.1, fixed={"lr": 0.002}), TUNED, "lr=0.002 was fixed for MART + MSGD"),
        ("mart", tuned(lr=0.1) | {"weight_decay": 0.01}, TUNED, "the weight decay was not tuned for MART + MSGD"),
        ("mart", {}, {}, "the learning rate was not tuned for either side"),
        (
            "mart",
            TUNED | {"passes": 1000},
            TUNED | {"passes": 4000},
            "AT + MSGD takes 4.0 times the training passes of MART + MSGD",
        ),
    ],
)
def test_the_verdicts_sentence_gives_its_terms(method, settings, baseline, clause):
    finding = only(recipe("at", *LOW, settings=baseline), recipe(method, *HIGH, settings=settings)).finding
    assert finding.removesuffix(".").split("; ")[1:] == ([clause] if clause else [])


def test_robustness_that_was_bought_with_clean_accuracy_says_so():
    dear, cheap = recipe("mart", *HIGH, clean=ones(160)), recipe("at", *LOW)
    assert "MART + MSGD pays for it with 20.00 points of clean accuracy" in only(cheap, dear).finding
    assert "MART + MSGD pays for its lead with 20.00 points" in only(dear, cheap).finding
    assert "pays" not in only(cheap, recipe("mart", *HIGH, clean=ones(199))).finding


def test_the_json_has_each_sides_tuning_and_cost():
    settings = tuned(lr=0.1, fixed={"weight_decay": 5e-5}) | {"passes": 2_500_000}
    report = bench.compare(recipe("at", *LOW, settings={"passes": 2_000}), recipe("mart", *HIGH, settings=settings))
    (found,) = json.loads(json.dumps(report.to_dict()))["comparisons"]
    ours, theirs = found["tuning"][found["name"]], found["tuning"][found["baseline"]]
    assert (ours["chosen"], ours["fixed"], theirs["trials"]) == ({"lr": 0.1}, {"weight_decay": 5e-5}, [])
    assert ours["trials"][0] == {"settings": {"lr": 0.1}, "score": 50, "origin": "default", "clean": None}
    assert found["passes"] == {found["name"]: 2_500_000, found["baseline"]: 2_000}
    assert "2.5 million passes against 2,000" in found["sentence"]


def test_a_question_that_only_tuning_keeps_open_asks_for_trials_of_the_side_behind():
    doubtful = tuned(lr=0.1, headroom=30)
    found = only(recipe("at", *LOW, settings=doubtful), recipe("mart", *HIGH, settings=doubtful))
    assert (found.verdict, found.to_settle) == ("not distinguishable", "more trials of AT + MSGD")
    assert only(recipe("at", *LOW), recipe("mart", *HIGH, settings=doubtful)).verdict == "better"


def test_a_question_that_no_number_of_seeds_would_settle_asks_for_trials_first():
    close = (101, 104, 98)
    assert "trials" not in only(recipe("at", *LOW), recipe("mart", *close)).to_settle
    doubtful = tuned(lr=0.1, headroom=30)
    found = only(recipe("at", *LOW, settings=doubtful), recipe("mart", *close, settings=doubtful))
    assert (found.needs, found.to_settle) == ([], "more trials, and then more seeds")


@pytest.mark.parametrize(
    ("attack", "verdict"), [(None, "worse"), ("best_known", "worse"), ("pgd20", "no verdict: flagged")]
)
def test_a_flag_blocks_only_a_verdict_that_uses_its_attack(attack, verdict):
    sides = recipe("at", *HIGH, pgd20=ones(140)), recipe("natural", 10, 11, 9, pgd20=ones(80), flags=[WEAK_PGD])
    assert only(*sides, attack=attack).verdict == verdict
    assert [row.rank for row in make_boards([*sides[0], *sides[1]])[0].rows] == [1, 2]


def test_a_flag_on_pgd_blocks_a_best_known_figure_that_only_pgd_stands_behind():
    sides = result("a", pgd20=ones(100)), result("b", pgd20=ones(190), flags=[WEAK_PGD])
    assert only(*sides, attack="best_known").verdict == "no verdict: flagged"


def diverge(folder, **settings):
    run = training(**settings)
    config = RunConfig("0.2.0", run.settings, run.command, Invocation({}, []), "cpu", run.code or {}, run.data_sha256)
    Run(folder).write_config(config)
    write_divergence(folder, Divergence(2, 40, "The loss stopped being finite."))


def store(folder, *results):
    for made in results:
        save(folder / made.name, made)


def board_of(folder, results):
    (board,) = make_boards(results, lost=read_lost_seeds([folder]))
    return board


@pytest.mark.parametrize(
    ("survivors", "verdict", "reversed_verdict"),
    [(HIGH, "no verdict: seeds diverged", "no verdict: seeds diverged"), ((60, 62, 61), "worse", "better")],
)
def test_a_side_that_lost_seeds_can_only_lose(tmp_path, survivors, verdict, reversed_verdict):
    results = recipe("at", *LOW) + recipe("mart", *survivors)
    store(tmp_path, *results)
    diverge(tmp_path / "mart-3", method="mart", seed=3)
    sides = tmp_path / "at-*", tmp_path / "mart-*"
    assert (only(*sides).verdict, only(*sides[::-1]).verdict) == (verdict, reversed_verdict)
    assert "1 of the 4 seeds of MART + MSGD, which diverged" in only(*sides).finding
    assert only(*sides, weights=True).decided
    last = board_of(tmp_path, results).rows[-1]
    assert (last.method, last.rank) == ("MART", None) and "seed 3 in epoch 2" in last.flags[0].message


def test_naming_only_the_survivors_of_a_study_does_not_hide_the_rest(tmp_path):
    store(tmp_path, *recipe("at", *LOW), *recipe("mart", *HIGH))
    diverge(tmp_path / "mart-3", method="mart", seed=3)
    (tmp_path / "board.json").write_text("{}")
    assert only(tmp_path / "at-*", tmp_path / "mart-[012]").blocked


def test_a_recipe_whose_every_seed_diverged_is_told_of(tmp_path):
    store(tmp_path, *recipe("at", *LOW))
    for seed in range(2):
        diverge(tmp_path / f"mart-{seed}", method="mart", seed=seed)
    (warning,) = board_of(tmp_path, recipe("at", *LOW)).warnings
    assert warning.startswith("MART + MSGD") and "seed 0 in epoch 2, seed 1 in epoch 2. The loss" in warning
    with pytest.raises(bench.UsageError, match="diverged"):
        bench.compare(tmp_path / "at-*", tmp_path / "mart-*")


def test_only_a_rows_own_missing_seeds_count_against_it(tmp_path):
    diverge(tmp_path / "trials/at", seed=1000)
    diverge(tmp_path / "faster", seed=5, lr=9.0)
    diverge(tmp_path / "before-an-edit", seed=6, code={"arch": "old"})
    results = [replace(made, training=replace(made.training, code={"arch": "new"})) for made in recipe("at", *LOW)]
    diverge(tmp_path / "evaluated-all-the-same", seed=0, code={"arch": "new"})
    board = board_of(tmp_path, results)
    assert (board.rows[0].rank, [run.name for run in board.lost]) == (1, ["before-an-edit", "faster"])
