from dataclasses import replace

import pytest

from bench.leaderboards.boards import make_boards
from bench.leaderboards.comparisons import FastAudit

from .synthetic import SOFTMAX, result, training


def board(*results):
    (only,) = make_boards(results)
    return only


def run(outcome="1100", **settings):
    return result("run", training(**settings), pgd20=outcome)


def labels(*results):
    return sorted(row.label for row in board(*results).rows)


def test_data_and_threats_never_share_a_ranking():
    results = [result(), result(sample="other"), result(norm="linf"), result(eps=0.5), result("second")]
    boards = make_boards(results)
    assert sorted(len(each.rows) for each in boards) == [1, 1, 1, 2]
    assert len({each.id for each in boards}) == 4


def test_evaluations_of_one_model_make_one_seed_of_their_common_survivors():
    first = result("a", training(), weights="w", pgd20="1110", autoattack="10")
    second = result("b", None, weights="w", flags=[SOFTMAX], pgd20="1101", fast="1101", autoattack="110")
    (row,) = board(second, first, first).rows
    (entry,) = row.entries
    expected = {"clean": "1111", "pgd20": "1100", "fast": "1101", "autoattack": "100", "best_known": "1000"}
    assert entry.outcomes == expected
    assert (row.label, row.flags) == ("AT + MSGD", [SOFTMAX])


def test_identical_weights_are_not_further_seeds_but_keep_a_row_per_recipe():
    recipes = [training(), training(seed=1), training(outer="engm", alpha=float("inf"))]
    assert [len(row.entries) for row in board(*(result(run=each, weights="w") for each in recipes)).rows] == [1, 1]


def test_the_last_checkpoint_is_not_a_further_seed():
    last = result("a", training(last_pgd20=None), weights="lastlast", pgd20="1000")
    found = board(last, run(), run(seed=1), run(outer="engm"))
    assert {row.label: len(row.entries) for row in found.rows} == {
        "AT + MSGD": 2,
        "AT + ENGM": 1,
        "AT + MSGD (seed 0, epoch 3, weights lastlast)": 1,
    }
    assert [pair.robust.mean for pair in found.comparisons] == [0]


def test_models_of_one_name_stay_apart():
    first = result(weights="a" * 64)
    assert labels(first, result(weights="b" * 64)) == ["model (weights aaaaaaaa)", "model (weights bbbbbbbb)"]
    assert len(set(labels(first, replace(first, model=replace(first.model, normalization="none"))))) == 2


def test_seeds_join_whatever_the_spelling_of_the_data_path():
    (row,) = board(run("1110"), run("1000", seed=1, data="./data/cifar10.npz", diagnostics=True, alpha=5.0)).rows
    assert (row.scores["pgd20"].mean, row.scores["pgd20"].seeds) == (50, 2)


@pytest.mark.parametrize(
    ("recipes", "expected"),
    [
        ([{}, {"outer": "engm"}], ["AT + ENGM", "AT + MSGD"]),
        ([{}, {"lr": 0.05}], ["AT + MSGD (lr=0.05)", "AT + MSGD (lr=0.1)"]),
        ([{}, {"method": "mart", "arch": "wrn"}], ["AT + MSGD (arch=small-cnn)", "MART + MSGD (arch=wrn)"]),
        ([{}, {"method": "mart", "ema": 0.99}], ["AT + MSGD", "MART + MSGD (ema=0.99)"]),
        ([{"awp_gamma": 0.01}], ["AT + MSGD (with AWP)"]),
        ([{"extra_data": "edm"}], ["AT + MSGD (extra data: edm)"]),
        ([{}, {"eps": 64 / 255, "step": 7.5 / 255}], ["AT + MSGD (eps=128/255)", "AT + MSGD (eps=64/255)"]),
        ([{}, {"method": "natural", "eps": 0.0, "steps": 0}], ["AT + MSGD", "Natural + MSGD"]),
        ([{"method": "ft"}, {"method": "ft", "eps": 0.0}], ["FT + MSGD", "FT + MSGD (no adversary)"]),
        (
            [{}, {"outer": "engm"}, {"outer": "engm", "alpha": 1.0}],
            ["AT + ENGM (alpha=1)", "AT + ENGM (alpha=5)", "AT + MSGD"],
        ),
        (
            [{}, {"method": "awp", "awp_gamma": 0.01}, {"method": "trades-awp", "awp_gamma": 0.005}],
            ["AT + MSGD", "AWP + MSGD", "TRADES-AWP + MSGD"],
        ),
        (
            [{}, {"method": "awp", "awp_gamma": 0.01}, {"method": "awp", "awp_gamma": 0.02}],
            ["AT + MSGD", "AWP + MSGD (awp_gamma=0.01)", "AWP + MSGD (awp_gamma=0.02)"],
        ),
    ],
)
def test_labels_show_what_differs(recipes, expected):
    assert labels(*(run(**recipe) for recipe in recipes)) == expected


def test_other_training_data_is_another_row():
    other = result("other", training(data_sha256="abcdef0", seed=1))
    assert labels(run(), other) == ["AT + MSGD (training data abcdef)", "AT + MSGD (training data train)"]


@pytest.mark.parametrize(
    ("second", "attack", "winner"),
    [
        ({"pgd20": "1110", "fast": "1110", "autoattack": "1000"}, "autoattack", "a"),
        ({"pgd20": "1110", "fast": "1110", "autoattack": "10"}, "fast", "b"),
        ({"pgd20": "1110"}, "pgd20", "a"),
    ],
)
def test_ranking_uses_the_strongest_attack_that_covers_every_row(second, attack, winner):
    found = board(result("a", pgd20="1111", fast="1100", autoattack="1100"), result("b", **second))
    assert (found.ranked_by, found.rows[0].label) == (attack, winner)
    assert any("PGD-20 alone" in warning for warning in found.warnings) == (attack == "pgd20")


def test_without_a_shared_attack_nothing_is_ranked():
    found = board(result("a", fast="1100"), result("b", pgd20="1100"))
    assert [row.rank for row in found.rows] == [None, None]
    assert "Not ranked" in found.warnings[0]
    assert board(result(eps=0.0, clean="10")).ranked_by == "clean"


def test_ties_share_a_rank_and_flagged_rows_get_none():
    found = board(result("a", flags=[SOFTMAX], pgd20="1111"), result("b"), result("c"), result("d", pgd20="1000"))
    assert [(row.label, row.rank) for row in found.rows] == [("b", 1), ("c", 1), ("d", 3), ("a", None)]


def test_optimisers_are_paired_by_seed_and_recipe():
    msgd = [run("0000", seed=0), run("1000", seed=1), run("1100", seed=2)]
    engm = [run(kept, outer="engm", seed=seed) for seed, kept in [(1, "1100"), (2, "1110"), (3, "1111")]]
    (pair,) = board(*msgd, *engm, run(outer="engm", lr=0.01)).comparisons
    assert (pair.robust.mean, pair.robust.seeds, pair.clean.mean) == (25, 2, 0)


def test_a_flagged_pair_gets_no_verdict():
    engm = result("e", training(outer="engm"), flags=[SOFTMAX], pgd20="1" * 100)
    assert board(run("0" * 100), engm).comparisons[0].verdict == "no verdict: flagged"


def test_the_fast_attack_is_audited_where_autoattack_ran():
    both = result("a", clean="01111111", fast="01100100", autoattack="000011")
    assert board(both, result("b", fast="1" * 8)).fast_audit == FastAudit(1, autoattack_breaks=3, missed=2, added=1)


@pytest.mark.parametrize(("epochs", "warned"), [(4, True), (200, False)])
def test_short_runs_do_not_judge_the_paper(epochs, warned):
    assert ("neither confirm nor refute" in " ".join(board(run(epochs=epochs)).warnings)) == warned
