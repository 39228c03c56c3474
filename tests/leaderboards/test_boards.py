from dataclasses import replace
from pathlib import Path

import pytest

from bench.leaderboards.boards import FastAudit, make_boards
from bench.leaderboards.render.answer import answer
from bench.leaderboards.render.contents import board_tables
from bench.records.identity import defining
from bench.records.result import Flag
from bench.records.store import read_result
from bench.training.settings import train_settings
from tests.leaderboards.synthetic import SOFTMAX, ones, result, searched, training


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
    (entry,) = row.checkpoints
    expected = {"clean": "1111", "pgd20": "1100", "fast": "1101", "autoattack": "100", "best_known": "1000"}
    assert entry.outcomes == expected | {"combined": "1100"}
    assert (row.label, row.flags) == ("AT + MSGD", [SOFTMAX])


def test_identical_weights_are_not_further_seeds_but_keep_a_row_per_recipe():
    recipes = [training(), training(seed=1), training(outer="engm", alpha=float("inf"))]
    assert [len(row.checkpoints) for row in board(*(result(run=each, weights="w") for each in recipes)).rows] == [1, 1]


def test_the_last_checkpoint_is_not_a_further_seed():
    last = result("a", training(last_pgd20=None), weights="lastlast", pgd20="1000")
    found = board(last, run(), run(seed=1), run(outer="engm"))
    assert {row.label: len(row.checkpoints) for row in found.rows} == {
        "AT + MSGD": 2,
        "AT + ENGM": 1,
        "AT + MSGD (seed 0, epoch 3, weights lastlast)": 1,
    }
    assert [pair.robust.mean for pair in found.optimisers] == [0]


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
        ([{"method": "trades", "kl_weight": 1.0}], ["TRADES + MSGD (kl_weight=1)"]),
        ([{"method": "mart-awp", "kl_weight": 6.0, "awp_gamma": 0.01}], ["MART-AWP + MSGD"]),
        ([{}, {"inner": "quick", "steps": 1}], ["AT + MSGD", "AT + MSGD (inner=quick)"]),
        ([{}, {"label_smoothing": 0.1}], ["AT + MSGD", "AT + MSGD (label_smoothing=0.1)"]),
        ([{"inner": "/a/my.py:hop:n=2", "outer": "/a/my.py:sam"}], ["AT + my.py:sam (inner=my.py:hop:n=2)"]),
        (
            [{"method": "/a/my.py:loss:share=0"}, {"method": "/a/my.py:loss:share=0.3"}],
            ["my.py:loss:share=0 + MSGD", "my.py:loss:share=0.3 + MSGD"],
        ),
        ([searched(0.1), searched(0.3) | {"outer": "engm"}], ["AT + ENGM", "AT + MSGD"]),
        ([searched(0.1), searched(0.3)], ["AT + MSGD (lr=0.1)", "AT + MSGD (lr=0.3)"]),
        (
            [{"augment": "flip"}, {"augment": ["flip", "a/my.py:cut"], "optimizer": "muon", "mix_alpha": 1.0}],
            ["AT + MSGD (augment=flip, optimizer=sgd)", "AT + MSGD (augment=flip,my.py:cut, optimizer=muon)"],
        ),
        ([{}, {"other_threats": "l1=12"}], ["AT + MSGD", "AT + MSGD (other_threats=l1=12)"]),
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


def test_optimisers_are_paired_by_recipe():
    msgd = [run("0000", seed=0), run("1000", seed=1), run("1100", seed=2)]
    engm = [run(kept, outer="engm", seed=seed) for seed, kept in [(1, "1100"), (2, "1110"), (3, "1111")]]
    (pair,) = board(*msgd, *engm, run(outer="engm", lr=0.01)).optimisers
    assert (pair.robust.mean, pair.robust.seeds, pair.clean.mean) == (50, 3, 0)


def test_a_flagged_pair_gets_no_verdict():
    engm = result("e", training(outer="engm"), flags=[SOFTMAX], pgd20="1" * 100)
    assert board(run("0" * 100), engm).optimisers[0].verdict == "no verdict: flagged"


def test_the_fast_attack_is_audited_where_autoattack_ran():
    both = result("a", clean="01111111", fast="01100100", autoattack="000011")
    assert board(both, result("b", fast="1" * 8)).fast_audit == FastAudit(1, autoattack_breaks=3, missed=2, added=1)


@pytest.mark.parametrize(
    ("epochs", "outer", "data", "warned"),
    [
        (4, "engm", "cifar10", True),
        (200, "engm", "cifar10", False),
        (4, "msgd", "cifar10", False),
        (4, "engm", "digits", False),
    ],
)
def test_only_short_runs_of_the_papers_comparison_mention_the_paper(epochs, outer, data, warned):
    found = board(*(result("r", training(epochs=epochs, outer=step), data=data) for step in ("msgd", outer)))
    assert ("neither confirm nor refute" in " ".join(found.warnings)) == warned


def test_a_released_result_pools_with_one_of_todays_defaults():
    (path,) = (Path(__file__).parents[1] / "formats/1/finished/results").glob("*.result.json")
    old = replace(training(), settings=read_result(path).training.settings)
    new = replace(old, settings=defining(train_settings(old.settings | {"seed": 1, "keep_every": 2})), code={})
    assert [len(row.checkpoints) for row in board(result(run=old), result(run=new)).rows] == [2]


@pytest.mark.parametrize("key", ["method", "inner", "outer", "arch", "schedule"])
def test_seeds_are_one_row_only_if_their_code_is_the_same(key):
    def seed(number, folder, code):
        return run(seed=number, code=code and {key: code}, **{key: f"/{folder}/my.py:mine"})

    rows = board(seed(0, "here", "aaaaaaa"), seed(1, "moved", "aaaaaaa"), seed(2, "here", "bbbbbbb")).rows
    assert sorted((len(row.checkpoints), row.details[-1]) for row in rows) == [(1, "code bbbbbb"), (2, "code aaaaaa")]
    assert len(board(seed(0, "one", None), seed(1, "two", None)).rows) == 2
    assumed = board(seed(0, "here", None), seed(1, "here", "aaaaaaa"))
    assert len(assumed.rows) == 1 and "no hash of your code" in " ".join(assumed.warnings)


def test_the_same_weights_in_another_layout_are_two_models():
    first, other = result(pgd20="1111"), result(pgd20="0000")
    rows = board(first, replace(other, model=replace(other.model, layout="hwc"))).rows
    assert [(row.label, row.scores["pgd20"].mean) for row in rows] == [
        ("model (layout as given)", 100),
        ("model (layout hwc)", 0),
    ]


def test_seeds_that_a_search_spread_over_several_settings_are_one_row():
    def side(method, rates, search_seed=100):
        spread = [{"lr": rate} for rate in rates]
        for seed in range(4):
            given = searched(rates[seed % len(rates)])
            given["search"] = replace(given["search"], spread=spread, seeds=[search_seed])
            yield result(str(search_seed), training(method=method, seed=seed, **given), fast="1100")

    rows = board(*side("at", [0.1, 0.3]), *side("at", [0.1, 0.3], 101), *side("mart", [0.3])).rows
    assert [(len(row.checkpoints), row.tuned_values["lr"]) for row in rows] == [(4, [0.1, 0.3])] * 2 + [(4, [0.3])]
    assert len({row.label for row in rows}) == 3


def test_overfit_gets_an_interval_and_a_verdict():
    def side(outer, lost):
        for seed in range(3):
            run = training(outer=outer, seed=seed)
            run = replace(run, last_outcomes=ones(1000 - lost - seed, 2000), overfit=(lost + seed) / 10)
            yield result("r", run, pgd20=ones(1000, 2000))

    found = board(*side("msgd", 120), *side("engm", 30))
    (pair,) = found.optimisers
    assert pair.overfit.low < pair.overfit.mean == pytest.approx(-9)
    assert (pair.verdict, pair.overfit_verdict) == ("equivalent", "better")
    (table,) = (table for table in board_tables(found) if table.title == "Robust overfitting")
    assert [field.text for field in table.lines[0]] == ["AT: ENGM − MSGD", "3.1", "12.1", "−9.00", "less"]
    assert "overfits less" in answer(make_boards([*side("msgd", 120), *side("engm", 30)], "msgd")[0]).findings[-1]


def test_the_same_weights_under_edited_code_are_two_models():
    before, after = (replace(result(weights="w", pgd20=kept), code={"network": kept}) for kept in ("1110", "1000"))
    rows = board(before, after).rows
    assert [row.scores["pgd20"].mean for row in rows] == [75, 25]
    assert rows[0].label != rows[1].label


def test_weights_in_an_edited_network_neither_count_as_a_seed_nor_block_the_real_one():
    edited = replace(run("1111"), flags=[Flag("other_network", "It gives other logits.")])
    rows = board(run(), run(seed=1), edited).rows
    assert [(row.label, row.rank, len(row.checkpoints)) for row in rows] == [
        ("AT + MSGD", 1, 2),
        ("AT + MSGD (edited network)", None, 1),
    ]


def test_a_weaker_pgd_cannot_top_a_board_until_it_is_measured_alike():
    weak, others = result("weak", step=0.001, pgd20="1111"), [result("a", pgd20="1110"), result("b")]
    found = board(weak, *others)
    assert [(row.label, row.rank) for row in found.rows] == [("a", 1), ("b", 2), ("weak", None)]
    assert "step 0.001" in found.rows[-1].flags[0].message
    again = board(weak, result("weak", pgd20="1000"), *others)
    assert [row.rank for row in again.rows] == [1, 2, 3]
    assert "protocols" not in " ".join(again.warnings)


def test_a_break_by_any_attack_that_all_rows_met_counts_in_the_ranking():
    strong = {"pgd20": "1111", "my.py:hop": "1111"}
    fooled = result("fooled", **strong | {"my.py:hop": "1101"}, fast="1011", autoattack="1111")
    sound = result("sound", **strong, fast="1110", deep="0000", autoattack="1110")
    found = board(fooled, sound)
    assert (found.ranked_by, found.criterion.attacks) == ("combined", ["my.py:hop", "pgd20", "fast", "autoattack"])
    figures = [(row.label, row.scores["combined"].mean, row.scores["autoattack"].mean) for row in found.rows]
    assert figures == [("sound", 75, 75), ("fooled", 50, 100)]
    assert board(fooled).ranked_by == "best_known"


def test_an_own_attack_of_edited_code_is_not_one_that_all_rows_met():
    edits = [replace(result(name, fast="1110", hop="1000"), code={"hop": name}) for name in "ab"]
    assert board(*edits).criterion.attacks == ["fast"]


def test_a_model_that_met_two_versions_of_an_own_attack_keeps_both():
    edits = [replace(result(fast="1110", hop=kept), code={"hop": kept}) for kept in ("1000", "0110")]
    scores = board(*edits).rows[0].scores
    assert (scores["hop (code 1000)"].mean, scores["hop (code 0110)"].mean) == (25, 50)


def seeds(count=100, number=3, **settings):
    return [result("r", training(seed=seed, **settings), fast=ones(count + seed)) for seed in range(number)]


def test_tuned_rows_pair_as_optimisers_whatever_rates_they_chose():
    found = board(
        *seeds(**searched(0.1)), *seeds(150, outer="engm", **searched(0.3)), *seeds(method="mart", **searched(0.3))
    )
    assert [(pair.name, pair.baseline, pair.verdict) for pair in found.optimisers] == [
        ("AT + ENGM", "AT + MSGD", "better")
    ]
    assert found.warnings == []


CLIPPED = {"outer": "engm", "history": [{"epoch": 1, "mean_weight": 0.3}]}


@pytest.mark.parametrize(
    ("first", "second", "warning"),
    [
        (
            searched(0.1),
            searched(1.0) | {"method": "mart"},
            "may lie beyond: lr=1 for MART",
        ),
        (
            searched(0.1),
            searched(0.1, (0.03, 0.1, 0.3)) | {"method": "mart"},
            "3 trials for MART + MSGD; 4 trials for AT",
        ),
        (searched(0.1), searched(0.1, epochs=5) | {"method": "mart"}, "4 trials with epochs=5 for MART"),
        (searched(0.1), {"method": "mart"}, "no search for MART"),
        (
            {},
            {"method": "mart", "epochs": 400},
            "more than the thing compared, so a gap may have another cause: epochs",
        ),
        ({}, {"lr": 0.2, "batch_size": 256}, "batch_size and lr for"),
        ({}, CLIPPED, "effective step 0.30 times"),
        ({}, CLIPPED | {"lr": 0.05}, "effective step 0.15 times"),
        (searched(0.1), CLIPPED | searched(0.1), None),
        ({}, {"method": "trades", "kl_weight": 6.0}, None),
        ({}, {"lr": 0.2}, None),
        ({}, {"eps": 0.25, "step": 0.03}, None),
    ],
)
def test_an_unfair_comparison_is_warned_of(first, second, warning):
    text = " ".join(board(*seeds(**first), *seeds(**second)).warnings)
    assert warning in text if warning else not text


@pytest.mark.parametrize(("optimizer", "is_warned"), [("sgd", True), ("adam", True), ("adamw", False), ("muon", False)])
def test_clipping_is_called_a_stronger_decay_only_where_it_is_one(optimizer, is_warned):
    shared = {"optimizer": optimizer, "weight_decay": 0.01}
    text = " ".join(board(*seeds(**shared), *seeds(**shared, **CLIPPED)).warnings)
    assert ("acts as a stronger decay" in text) == is_warned
