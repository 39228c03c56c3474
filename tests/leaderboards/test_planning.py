import json
import shutil
from dataclasses import replace

import pytest

import bench
from bench.leaderboards.planning import adopt_plan, record_attempts
from bench.leaderboards.study import Study, study_in
from tests.leaderboards.synthetic import recipe, save, searched

COUNTS = {"at": (100, 104, 99), "mart": (130, 133, 131), "awp": (90, 99, 120)}


def contest(folder, *rivals, retuned=(), seeds=3, gap=1.0, **settings):
    """Do to a folder what `versus` does, and return the last rival's comparison. `settings` are that rival's."""
    sides = {method: recipe(method, *(COUNTS[method] * 2)[:seeds]) for method in ("at", *rivals)}
    if settings:
        changed = recipe(rivals[-1], *COUNTS[rivals[-1]], settings=settings)
        sides[rivals[-1]] = [replace(made, name=f"{made.name}-{settings['lr']}") for made in changed]
    runs = {words: [made.name for made in results] for words, results in sides.items()}
    plan = Study("at", {words: words for words in sides}, [(rival, "at") for rival in rivals], runs, gap=gap)
    for leaving in adopt_plan(folder, plan, retuned):
        shutil.rmtree(leaving)
    for results in sides.values():
        for made in results:
            save(folder / made.name, made)
    record_attempts(folder)
    return planned(folder)[-1]


def planned(folder):
    return bench.leaderboard([folder]).boards[0].planned


def warnings(folder):
    return " ".join(bench.leaderboard([folder]).boards[0].warnings)


def test_words_in_a_plan_that_fit_no_row_are_named(tmp_path):
    contest(tmp_path, "mart")
    assert warnings(tmp_path) == ""
    edit_plan(tmp_path, planned=[["mart muon", "at"]], names={"mrat": "Ours", "at sgd": "Theirs"})
    assert "fit no row, or name rows that have not run yet: “mart muon”, “mrat”." in warnings(tmp_path)


def edit_plan(folder, **changes):
    file = folder / "board.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_going_on_with_a_plan_is_no_new_attempt(tmp_path):
    first = contest(tmp_path, "mart")
    assert contest(tmp_path, "mart").low == first.low
    assert contest(tmp_path, "mart", seeds=5).study.earlier_attempts == []


def test_dropping_a_rival_does_not_narrow_the_interval(tmp_path):
    both, alone = contest(tmp_path / "a", "awp", "mart"), contest(tmp_path / "b", "mart")
    dropped = contest(tmp_path / "a", "mart")
    assert dropped.low == both.low < alone.low
    assert [attempt.pair for attempt in dropped.study.earlier_attempts] == [("awp", "at")]
    assert "allowing for 1 earlier attempt" in dropped.finding
    assert "awp against at, +1.00 points on 3 seeds" in warnings(tmp_path / "a")
    assert contest(tmp_path / "a", "awp", "mart").low == both.low


def test_editing_the_plan_by_hand_does_not_narrow_the_interval(tmp_path):
    both = contest(tmp_path, "awp", "mart")
    edit_plan(tmp_path, planned=[["mart", "at"]], looks=[3])
    assert planned(tmp_path)[0].low == both.low


def test_each_changed_side_is_another_attempt(tmp_path):
    chances = [contest(tmp_path, "mart", lr=rate).study.chances for rate in (0.1, 0.2, 0.3, 0.1)]
    assert chances == [1, 2, 3, 3]


def test_runs_that_were_deleted_and_came_back_otherwise_are_another_attempt(tmp_path):
    contest(tmp_path, "mart")
    shutil.rmtree(tmp_path / "mart-1")
    save(tmp_path / "mart-1", recipe("mart", 0, 150, weights="edited")[1])
    record_attempts(tmp_path)
    assert study_in(tmp_path).chances == 2


def test_a_setting_that_the_tuner_replaced_is_told_of_and_costs_nothing(tmp_path):
    first = contest(tmp_path, "mart", **searched(0.1))
    second = contest(tmp_path, "mart", retuned=["mart"], **searched(0.3))
    assert second.low == first.low
    assert "earlier figures were: mart (lr=0.1) against at" in warnings(tmp_path)


def test_many_earlier_attempts_are_told_by_their_range(tmp_path):
    contest(tmp_path, "awp")
    for rate in (0.1, 0.2, 0.3, 0.4, 0.5):
        contest(tmp_path, "mart", lr=rate)
    assert "5 differences from +1.00 to +15.17 points, which the folder's attempts.json lists." in warnings(tmp_path)


def test_a_plan_that_never_saw_the_test_set_is_no_attempt(tmp_path):
    adopt_plan(tmp_path, Study(planned=[("awp", "at"), ("ft", "at")], looks=[3]))
    study = contest(tmp_path, "mart").study
    assert (study.chances, study.looks) == (1, [3, 5, 8, 12])


def test_rows_that_a_plan_does_not_compare_are_no_attempt_but_a_plan_made_afterwards_pays(tmp_path):
    plans = {"before": Study(planned=[("mart", "ft")]), "afterwards": Study()}
    for name, plan in plans.items():
        adopt_plan(tmp_path / name, plan)
        for method, counts in COUNTS.items():
            save(tmp_path / name / method, *recipe(method, *counts))
        adopt_plan(tmp_path / name, Study(planned=[("mart", "at")]))
    assert [study_in(tmp_path / name).chances for name in plans] == [1, 2]


def test_what_the_user_wrote_in_the_plan_stays(tmp_path):
    save(tmp_path / "mine", *recipe("ft", 1))
    written = {"names": {"mart": "Wang et al."}, "planned": [["ft", "x"]], "runs": {"x": ["mine"]}, "why": "ours"}
    (tmp_path / "board.json").write_text(json.dumps(written | {"gap": 0.5}))
    contest(tmp_path, "mart")
    edit_plan(tmp_path, baseline="mart")
    contest(tmp_path, "awp")
    found = contest(tmp_path, "mart")
    assert (found.name, found.study.gap, found.study.baseline) == ("Wang et al.", 0.5, "mart")
    assert found.study.planned == [("mart", "at"), ("ft", "x")]
    assert (tmp_path / "mine").exists() and "ours" in (tmp_path / "board.json").read_text()
    assert contest(tmp_path, "mart", gap=2).study.gap == 2


def test_a_contest_without_a_record_is_remembered_from_its_results(tmp_path):
    both = contest(tmp_path, "awp", "mart")
    (tmp_path / "attempts.json").unlink()
    assert contest(tmp_path, "mart").low == both.low
    assert not (tmp_path / "awp-0").exists()


@pytest.mark.parametrize("name", ["../kept", "{kept}", "link", "."])
def test_a_plan_names_no_run_outside_its_folder(tmp_path, name):
    kept, folder = save(tmp_path / "kept", *recipe("ft", 1)), tmp_path / "out"
    adopt_plan(folder, Study(runs={"older": [name.format(kept=kept)]}))
    (folder / "link").symlink_to(kept)
    assert adopt_plan(folder, Study()) == []
