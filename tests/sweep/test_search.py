import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from bench.records.run import Run
from bench.records.store import read_results
from bench.sweep.sweeping import run_sweep
from tests.sweep.helpers import METHODS, Notes, contents, grid_of, run_in_this_process, write_sweep

TUNED = """
[grid]
eps = 0
epochs = 7
seed = [0, 1]
[search]
seed = 100
lr = {rates}
[search.recipe]
epochs = 6
"""


def ranked(out):
    return sorted((r.training.settings["lr"], r.training.settings["seed"]) for r in read_results([Path(out)]))


def pretend_trained(cell, validation):
    cell.mark_trained(cell.inputs(), validation and list(validation))
    Run(cell.folder).config_path.touch()


@pytest.fixture(scope="module")
def tuned_once(data, tmp_path_factory, one_thread):
    folder = tmp_path_factory.mktemp("tuned")
    with pytest.MonkeyPatch.context() as monkeypatch:
        run_in_this_process(monkeypatch)
        return run_sweep(write_sweep(folder / "s.toml", data, TUNED.format(rates=[1e-9, 0.05])), folder / "out")


@pytest.fixture
def tuned(tuned_once, data):
    """Runs a search over other rates in a copy of that sweep's folder."""
    shutil.copytree(tuned_once.out, "out")
    return lambda rates, **given: run_sweep(write_sweep("s.toml", data, TUNED.format(rates=rates)), "out", **given)


def test_trials_have_their_own_seed_and_recipe_and_only_the_winner_is_reported(tuned_once):
    cells = [(c.trial, c.state, *(c.settings[key] for key in ("lr", "seed", "epochs"))) for c in tuned_once.cells]
    trials = [(True, "trained", rate, 100, 6) for rate in (1e-9, 0.05)]
    assert cells == [*trials, (False, "finished", 0.05, 0, 7), (False, "finished", 0.05, 1, 7)]
    assert ranked(tuned_once.out) == [(0.05, 0), (0.05, 1)]
    poor, good = (max(e["val_clean"] for e in Run(tuned_once.out / c.name).history()) for c in tuned_once.cells[:2])
    assert good > poor
    search = {"chosen": {"lr": 0.05}, "tried": {"lr": [1e-9, 0.05]}, "trials": 2, "seeds": [100]}
    search |= {"recipe": {"epochs": 6}, "validation": pytest.approx(good), "spread": None, "attack": None}
    for result in read_results([tuned_once.out]):
        assert {key: asdict(result.training.search)[key] for key in search} == search
        assert [trial.score for trial in result.training.search.history] == pytest.approx([poor, good])


def test_a_wider_search_that_confirms_the_winner_only_updates_its_record(tuned, performed):
    tuned([1e-9, 1e-8, 0.05])
    assert [(job.cell.trial, job.cell.training.lr) for job in performed] == [(True, 1e-8)]
    assert [result.training.search.trials for result in read_results([Path("out")])] == [3, 3]


def test_an_earlier_winner_leaves_the_board_and_can_return(tuned, performed):
    tuned([1e-9, 1e-8], seeds=[0])
    assert ranked("out") == [(1e-9, 0)]
    assert len(list(Path("out").glob("*lr0.05*/results/*.result.superseded"))) == 2

    performed.clear()
    tuned([1e-9, 0.05], seeds=[0])
    assert ranked("out") == [(0.05, 0), (0.05, 1)]
    assert not performed


@pytest.mark.parametrize("left_behind", ["*.safetensors", "*"], ids=["all but the weights", "the results alone"])
def test_a_finished_search_moves_without_its_weights(left_behind, tuned, tuned_once, performed):
    for path in Path("out").rglob(left_behind):
        if path.is_file() and not path.name.endswith(".result.json"):
            path.unlink()
    assert tuned([1e-9, 0.05]).cells[-2:] == tuned_once.cells[-2:]
    assert not performed
    tuned([1e-9, 0.05], seeds=[0, 1, 2])
    assert [(job.cell.training.lr, job.cell.training.seed) for job in performed] == [(0.05, 2)]


def test_a_dry_run_counts_the_trials_and_one_run_for_each_seed(data):
    report = run_sweep(write_sweep("s.toml", data, TUNED.format(rates=[0.1, 0.2, 0.3])), dry_run=True)
    epoch = 64 * 3 + 16
    assert [cell.passes for cell in report.cells] == [6 * epoch] * 3 + [7 * epoch + 6] * 2
    assert report.cells[-1].name == "bars-at-msgd-l2-epochs7-eps0-tuned-seed1"


def test_a_trial_that_diverges_loses_and_is_not_tried_again(data, performed):
    tables = f"[search]\nseed = 9\nmethod = ['{METHODS}:diverges', 'at']"
    sweep = write_sweep("s.toml", data, tables)
    assert [cell.state for cell in run_sweep(sweep).cells] == ["diverged", "trained", "finished"]
    before = contents("runs")
    assert not run_sweep(sweep).failed
    assert len(performed) == 3 and contents("runs") == before


def test_a_row_without_one_sound_trial_fails(data, performed):
    tables = f"[grid]\nmethod = '{METHODS}:diverges'\n[search]\nseed = 9\nlr = [1, 2]"
    (failed,) = run_sweep(write_sweep("s.toml", data, tables)).failed
    assert failed.error == "Every trial of its search failed or diverged."


def test_without_a_seed_of_its_own_every_candidate_is_trained_on_every_seed(data, performed):
    sweep = write_sweep("s.toml", data, "[grid]\neps = 0\nepochs = 6\nseed = [0, 1]\n[search]\nlr = [1e-9, 0.05]")
    report = run_sweep(sweep)
    assert [(cell.settings["lr"], cell.state) for cell in report.cells] == [(1e-9, "trained")] * 2 + [
        (0.05, "finished")
    ] * 2
    assert ranked(report.out) == [(0.05, 0), (0.05, 1)]
    assert json.loads(Run(report.out / report.cells[-1].name).search_path.read_bytes())["seeds"] == [0, 1]

    performed.clear()
    assert run_sweep(sweep).cells == report.cells
    assert not performed


@pytest.mark.parametrize(
    ("validation", "chosen"),
    [
        ([[(90, 95), (10, 95)], [(60, 70), (50, 70)]], 1),
        ([[(50, 60), (50, 60)], [(50, 60), (50, 60)]], 0),
        ([[(99, 99), None], [(10, 10), (10, 10)]], 1),
    ],
    ids=["mean over seeds", "then the first listed", "no seed may diverge"],
)
def test_the_rule_that_picks_a_searchs_winner(validation, chosen, data):
    search = grid_of(write_sweep("s.toml", data, "[grid]\nseed = [0, 1]\n[search]\nlr = [0.1, 0.2]")).search
    (side,) = search.sides.values()
    for (point, _), by_seed in zip(side.plan.opening, validation, strict=True):
        for job, accuracies in zip(side.trial_jobs(point), by_seed, strict=True):
            pretend_trained(job.cell, accuracies)
    assert search.replay()
    assert side.run(0).training.lr == [0.1, 0.2][chosen]


def test_a_row_searches_only_what_it_reads_in_ranges_of_its_own(data):
    tables = "[grid]\nouter = ['msgd', 'engm']\n[search]\nlr = [1, 2]\nalpha = [3, 4]\n[search.rows.ENGM]\nlr = [5]"
    sides = grid_of(write_sweep("s.toml", data, tables)).search.sides.values()
    assert [[point for point, _ in side.plan.opening] for side in sides] == [
        [{"lr": 1}, {"lr": 2}],
        [{"lr": 5, "alpha": 3}, {"lr": 5, "alpha": 4}],
    ]


@pytest.mark.parametrize(("budget", "trials", "warned"), [("", [2, 4], True), ("trials = 2", [2, 2], False)])
def test_unequal_budgets_are_named_and_one_key_evens_them(budget, trials, warned, data):
    tables = f"[grid]\nouter = ['msgd', 'engm']\n[search]\nseed = 9\nlr = [1, 2]\nalpha = [3, 4]\n{budget}"
    sweep, notes = write_sweep("s.toml", "absent.npz", tables), Notes()
    run_sweep(sweep, dry_run=True, progress=notes)
    assert list(grid_of(sweep).search.budgets.values()) == trials
    assert ("put trials = 2 under [search]" in notes.text) == warned


TUNER = (
    "[grid]\narch = 'fc-a'\nepochs = 4\neps = 0.05\nmethod = ['at', 'trades']\nseed = [0, 1]\n[search]\ntrials = 4\n"
)


def test_a_search_with_a_budget_tunes_what_matters_and_its_results_alone_show_it_done(data, performed):
    sweep = write_sweep("s.toml", data, TUNER + "[search.rows.trades]\nkl-weight = '2:3'")
    Path(sweep).write_text("baseline = 'at'\n" + Path(sweep).read_text())
    assert not run_sweep(sweep, "out").failed
    searches = {r.training.settings["method"]: r.training.search for r in read_results([Path("out")])}
    assert [list(search.chosen) for search in searches.values()] == [
        ["lr", "weight_decay"],
        ["lr", "weight_decay", "kl_weight"],
    ]
    default, *others = searches["trades"].history
    assert (default.origin, default.settings) == ("default", {"lr": 0.1, "weight_decay": 0.0005, "kl_weight": 6})
    assert all(2 <= trial.settings["kl_weight"] <= 3 for trial in others if trial.origin == "proposed")
    assert searches["trades"].ranges["kl_weight"] == (2, 3) and len(others) == 3
    for result in read_results([Path("out")]):
        assert result.training.search.chosen.items() <= result.training.settings.items()

    performed.clear()
    for path in Path("out").rglob("*"):
        if path.is_file() and not path.name.endswith(".result.json"):
            path.unlink()
    assert [cell.state for cell in run_sweep(sweep, "out").cells] == ["finished"] * 4
    assert not performed


def test_a_shorter_trial_gets_the_total_decay_of_the_reported_runs(data):
    sweep = write_sweep("s.toml", data, "[grid]\nepochs = 8\n[search]\n[search.recipe]\nepochs = 2")
    (side,) = grid_of(sweep).search.sides.values()
    (job,) = side.trial_jobs({"lr": 0.1, "weight_decay": 0.001})
    assert (job.cell.training.epochs, job.cell.training.weight_decay) == (2, 0.004)
