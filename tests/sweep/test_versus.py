import json
import math
import shlex
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bench.cli.main import main
from bench.data.loading import load_dataset
from bench.errors import RunError, UsageError
from bench.leaderboards.comparing import compare
from bench.leaderboards.generating import leaderboard
from bench.leaderboards.study import study_in
from bench.records.store import read_results
from bench.settings import command_line
from bench.sweep.cell_maker import CellMaker
from bench.sweep.cells import Cell
from bench.sweep.estimate import SECONDS_TO_START
from bench.sweep.forecast import Forecast
from bench.sweep.job import Job, _never_seen
from bench.sweep.planning import asked_of
from bench.sweep.questions import repeated_on_each
from bench.sweep.sides import HeldOut, Side
from bench.sweep.spelling import differing_settings
from bench.sweep.sweeping import run_sweep
from bench.sweep.versus import versus, versus_spec
from bench.training.feed import Feed
from bench.tuner.fit import Fit
from tests.sweep.helpers import METHODS, Notes, contents, run_in_this_process, write_data

SMALL = {"arch": "fc-a", "epochs": 2, "batch_size": 16, "steps": 1, "eps": 0.1, "suite": "pgd", "device": "cpu"}
TOO_SLOW = "at lr=0.002 weight-decay=0"
ON_DIGITS = SMALL | {"train_size": 200, "val_size": 16, "n": 100, "eps": 0.3}


@pytest.mark.parametrize(
    ("sides", "given", "message"),
    [
        (["at"], {}, "at least one other"),
        (["at", "trads"], {}, "Did you mean trades"),
        (["at", "vanilla msgd"], {}, "one recipe"),
        (["at", "at trades"], {}, "method twice"),
        (["at", "at alpha=2"], {}, "one recipe|no use"),
        (["at", "trades alpha=2"], {}, "no use for alpha"),
        (["at", "at data=mnist"], {}, "must share --data"),
        (["at", "trades"], {"seed": 3}, "--max-seeds"),
        (["at", "trades"], {"max_seeds": 2}, "at least 3"),
        (["at", "trades"], {"max_seeds": 10**9}, "at most 2,000"),
        (["at", "trades"], {"tune": {"alpha": [1, 2]}}, "No side leaves alpha"),
        (["at", "trades"], {"tune": {"seed": [1, 2]}}, "cannot be tuned"),
        (["at", "trades"], {"tune": {"method.share": [1, 2]}}, "has none"),
        (["at", f"{METHODS}:absent"], {}, "absent"),
        (["at", "trades"], {"ablate": "engm"}, "takes one side"),
        (["at"], {"ablate": "awp-gamma"}, "one recipe|no use"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(sides, given, message, data, nothing_runs):
    with pytest.raises(UsageError, match=message):
        versus(*sides, data=data, **SMALL, **given)
    assert not Path("runs").exists()


def flags(settings):
    return shlex.split(command_line([], settings))


def side_of(words, tune=None, **given):
    spec = versus_spec(["natural", words], tune or {}, given)
    side = Side(CellMaker(spec, Path("out")), spec.sides[words], [0], attacked_as={})
    side.plan_search(asked_of(spec, side), HeldOut(1000, 200))
    return side


def first_trial(side):
    return side.trial_jobs(side.plan.opening[0][0])[0].cell


@pytest.mark.parametrize(
    ("words", "given", "tuned", "fixed"),
    [
        ("at", {}, ["lr", "weight_decay"], {}),
        ("trades engm", {"lr": 0.2}, ["weight_decay", "kl_weight", "alpha"], {"lr": 0.2}),
        ("awp awp-gamma=0.02", {"preset": "rapid"}, ["lr", "weight_decay"], {"awp_gamma": 0.02}),
        (f"{METHODS}:bounded", {}, ["lr", "weight_decay", "method.share"], {}),
        (f"{METHODS}:bounded:share=0.4", {}, ["lr", "weight_decay"], {"method.share": 0.4}),
        ("at lr=0.2 weight-decay=0", {}, [], {}),
    ],
)
def test_a_side_tunes_what_matters_and_leaves_what_is_fixed(words, given, tuned, fixed):
    side = side_of(words, device="cpu", **given)
    assert (side.tuned, side.plan.fixed) == (tuned, fixed)


def test_the_published_defaults_are_a_trial_even_outside_the_asked_values():
    side = side_of("trades", {"kl_weight": [1, 2], "lr": "0.3:3", "fat_tau": "0:4"})
    assert side.plan.opening[0] == ({"lr": 0.1, "weight_decay": 0.0005, "kl_weight": 6}, "default")
    assert all(point["kl_weight"] in (1, 2) and 0.3 <= point["lr"] <= 3 for point, _ in side.plan.opening[1:])
    assert side_of("fat", {"fat_tau": "0:4"}).plan.space.values["fat_tau"].whole


def test_only_sides_that_are_compared_share_a_budget(data):
    Path("s.toml").write_text(f"planned = [['at', 'mart'], ['natural', 'at muon']]\n[versus]\n[train]\ndata = '{data}'")
    trials = [cell.settings for cell in run_sweep("s.toml", dry_run=True, arch="fc-a").cells if cell.trial]
    assert Counter((settings["method"], settings["optimizer"]) for settings in trials) == {
        ("at", "sgd"): 16,
        ("mart", "sgd"): 16,
        ("natural", "sgd"): 12,
        ("at", "muon"): 12,
    }


@pytest.mark.parametrize("train_size", [None, 300])
@pytest.mark.parametrize("sorted_by_class", [False, True])
def test_a_trial_is_judged_on_training_images_that_it_never_saw(train_size, sorted_by_class):
    x, y = np.linspace(0, 1, 1100, dtype=np.float32).reshape(-1, 1, 1, 1).repeat(4, 2).repeat(4, 3), np.arange(1000) % 4
    np.savez("d.npz", x_train=x[:1000], y_train=np.sort(y) if sorted_by_class else y, x_test=x[1000:], y_test=y[:100])
    trial = first_trial(side_of("at", data="d.npz", train_size=train_size))
    feed, dataset = Feed(trial.training, torch.device("cpu")), load_dataset("d.npz")
    held_out = _never_seen(trial, dataset).part(trial.evaluation.n)

    def images(split):
        return set(split.inputs(torch.arange(len(split)))[:, 0, 0, 0].tolist())

    assert len(images(held_out) - images(feed.train) - images(feed.validation) - images(dataset.test)) == 200
    assert len(feed.train) + len(feed.validation) == (train_size or 800)
    assert held_out.labels.bincount().min() >= 45


def test_a_side_that_trains_under_another_threat_meets_the_shared_one():
    side = side_of("at norm=linf", norm="l2", eps=0.3)
    assert {(cell.evaluation.norm, cell.evaluation.eps) for cell in (side.run(0), first_trial(side))} == {("l2", 0.3)}


@pytest.fixture(scope="module")
def settled(tmp_path_factory, one_thread):
    out, notes = tmp_path_factory.mktemp("versus"), Notes()
    with pytest.MonkeyPatch.context() as monkeypatch:
        performed = run_in_this_process(monkeypatch)
        report = versus("at", TOO_SLOW, "trades", out=out, trials=2, max_seeds=5, progress=notes, **ON_DIGITS)
    return out, report, performed, notes.text


def test_each_side_is_one_row_and_stops_once_more_seeds_cannot_help(settled):
    out, report, performed, notes = settled
    assert [(c.name, c.baseline, c.verdict, c.seeds, c.exploratory) for c in report.comparisons] == [
        (TOO_SLOW, "at", "no verdict: flagged", 3, False),
        ("trades", "at", "not distinguishable", 5, False),
    ]
    trials = [job.cell.training.method for job in performed if job.cell.trial]
    assert trials.count("at") == trials.count("trades") == 2
    assert len(read_results([out])) == 5 + 3 + 5 == len(performed) - len(trials)
    assert notes.index("may take") < notes.index("too small for --gap 1") < notes.index("held-out")
    assert [line.split()[1] for line in notes.splitlines() if line.startswith("trades  ")] == ["3", "5"]


def test_the_same_command_trains_nothing_and_agrees_with_compare_and_the_page(settled, nothing_runs, capsys):
    out = shutil.copytree(settled[0], Path("out"))
    words = ["versus", "at", TOO_SLOW, "trades", *flags(ON_DIGITS), "--out", "out", "--trials", "2"]
    before = contents(out / "leaderboard")
    assert main([*words, "--max-seeds", "5", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads(json.dumps(settled[1].to_dict()))
    assert contents(out / "leaderboard").items() >= before.items()

    assert main([*words, "--max-seeds", "5", "--dry-run", "--json"]) == 0
    assert [cell["settings"]["lr"] for cell in json.loads(capsys.readouterr().out)["cells"] if cell["passes"]] == [
        0.002
    ] * 2

    folders = [[out / run for run in runs if (out / run).exists()] for runs in study_in(out).runs.values()]
    assert json.loads(json.dumps(compare(*folders).to_dict())) == printed
    (board,) = leaderboard([out]).boards
    assert sorted(row.name for row in board.rows) == ["at", TOO_SLOW, "trades"]
    assert {(c.low, c.high) for c in board.planned} == {(c["low"], c["high"]) for c in printed["comparisons"]}


def test_another_tuning_takes_the_earlier_runs_off_the_page(settled, performed):
    out = shutil.copytree(settled[0], Path("out"))
    versus("at", TOO_SLOW, out=out, lr=0.123, weight_decay=0, max_seeds=3, **ON_DIGITS)
    assert sorted(result.training.settings["lr"] for result in read_results([out])) == [0.002] * 3 + [0.123] * 3
    assert len(performed) == 3


def test_a_settled_pair_gets_no_further_seeds_and_an_open_one_says_what_to_type(performed, capsys):
    words = ["versus", "at", "trades", *flags(ON_DIGITS), "--trials", "1"]
    assert main([*words, "--gap", "100"]) == 0
    assert len(performed) == 6 and "Next" not in capsys.readouterr().out
    assert main([*words, "--gap", "1", "--max-seeds", "3"]) == 0
    (advice,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Next: bench "))
    assert main(shlex.split(advice)[2:]) == 0
    assert len(performed) == len(set(performed)) > 6


def test_a_side_whose_run_fails_gets_no_verdict(data, performed):
    with pytest.raises(RunError, match="a bug of the user's"):
        versus("at", f"{METHODS}:raises", data=data, trials=1, **SMALL)
    assert len(performed) == 6


def test_a_trial_at_a_value_that_the_users_code_refuses_only_loses(data, performed):
    notes, given = Notes(), SMALL | {"lr": 0.1, "weight_decay": 0, "trials": 3, "max_seeds": 3}
    report = versus("at", f"{METHODS}:bounded", data=data, progress=notes, **given)
    assert "share is out of bounds" in notes.text
    assert [comparison.seeds for comparison in report.comparisons] == [3]


def test_a_side_whose_defaults_fail_stops_the_tuning(data, performed):
    with pytest.raises(RunError, match=r"could not be tuned.*a bug of the user's"):
        versus("at", f"{METHODS}:raises", data=data, trials=2, **SMALL)
    assert all(job.cell.trial for job in performed)


def test_a_dry_run_lists_the_most_that_it_may_run(data, nothing_runs, capsys):
    assert main(["versus", "at", "at engm", *flags(SMALL), "--data", str(data), "--dry-run", "--json"]) == 0
    assert [cell["trial"] for cell in json.loads(capsys.readouterr().out)["cells"]] == [True] * 32 + [False] * 24
    assert not Path("runs").exists()


@pytest.fixture
def scored(monkeypatch):
    """Trials cost nothing, and score as this says: 60 at a rate of 0.3, and less to either side."""
    monkeypatch.setattr(Job, "is_done", lambda job, real=Job.is_done: job.cell.trial or real(job))
    monkeypatch.setattr(Cell, "held_out_accuracy", lambda cell: 60 - 8 * abs(math.log(cell.training.lr / 0.3)))


def test_a_round_goes_to_trials_where_tuning_is_the_doubt(scored, performed, monkeypatch):
    monkeypatch.setattr(Fit, "headroom", property(lambda fit: 60.0 if len(fit._tried) < 20 else 0.0))
    notes, given = Notes(), ON_DIGITS | {"gap": 40, "weight_decay": 0, "kl_weight": 6, "out": "out"}
    (comparison,) = versus("at", "trades", progress=notes, **given).to_dict()["comparisons"]
    rounds = [line for line in notes.text.splitlines() if line.startswith("trades  ")]
    assert [line.rpartition("  ")[2] for line in rounds[:-1]] == ["more trials"] * 3
    assert comparison["verdict"] != "not distinguishable" and comparison["seeds"] == 3
    searches = [result.training.search for result in read_results([Path("out")])]
    assert [(search.trials, search.fixed["weight_decay"]) for search in searches] == [(24, 0)] * 6
    assert all(0.2 < search.chosen["lr"] < 0.45 for search in searches)

    performed.clear()
    assert versus("at", "trades", **given).to_dict()["comparisons"] == [comparison]
    assert not performed


def test_a_budget_that_the_user_set_stays_and_the_advice_is_to_raise_it(scored, performed, monkeypatch, capsys):
    monkeypatch.setattr(Fit, "headroom", 60.0)
    assert main(["versus", "at", "trades", *flags(ON_DIGITS), "--trials", "4", "--max-seeds", "3"]) == 0
    assert {result.training.search.trials for result in read_results([Path("runs")])} == {4}
    assert "--trials 8" in capsys.readouterr().out.partition("Next: ")[2]


def test_one_question_is_settled_on_each_data_set(data, performed):
    other, notes = write_data(Path("more, bars.npz"), seed=1), Notes()
    given = SMALL | {"data": [data, other], "trials": 1, "max_seeds": 3, "epochs": 1, "n": 4}
    report = versus("at", "natural", out="out", progress=notes, **given)
    assert len(performed) == 2 * 2 * 3 and len(report.comparisons) == 2
    for comparison in report.comparisons:
        ours, theirs = (row.checkpoints[0].training.settings for row in (comparison.row, comparison.control))
        assert (ours["method"], theirs["method"]) == ("natural", "at")
        assert (ours["data"], ours["arch"]) == (theirs["data"], theirs["arch"])
    assert study_in(Path("out")).chances == 2
    assert "natural on more, bars.npz" in notes.text


def test_each_network_meets_each_data_set():
    spec = repeated_on_each(versus_spec(["at", "trades"], {}, {"data": "cifar10,mnist", "arch": "fc-a,fc-b"}))
    assert [[(spec.sides[name]["data"], spec.sides[name]["arch"]) for name in pair] for pair in spec.planned] == [
        [(data, arch)] * 2 for data in ("cifar10", "mnist") for arch in ("fc-a", "fc-b")
    ]


def test_each_data_set_keeps_its_own_usual_radius():
    spec = repeated_on_each(versus_spec(["at", "trades"], {}, {"data": "cifar10,mnist", "norm": "linf"}))
    maker = CellMaker(spec, Path("out"))
    runs = [Side(maker, words, [0], spec.conditions[name]).run(0) for name, words in spec.sides.items()]
    assert [(run.training.eps, run.evaluation.eps) for run in runs] == [(8 / 255, None)] * 2 + [(0.3, None)] * 2


@pytest.mark.parametrize("full", [f"{METHODS}:bounded engm share=0.4", f"{METHODS}:bounded:share=0.4 engm"])
def test_an_ablation_switches_off_one_part_at_a_time(full):
    spec = versus_spec([full], {}, {"augment": "flip"}, ["share", "msgd", "augment=none", "at"])
    maker = CellMaker(spec, Path("out"))
    whole, *lacking = (maker.settings(words) for words in spec.sides.values())
    assert [differing_settings(whole, side) for side in lacking] == [
        {"method.share"},
        {"outer", "alpha"},
        {"augment"},
        {"method", "method.share"},
    ]
    assert spec.planned == [(side, full) for side in spec.ablation.values()]
    assert spec.ablation["share"] == f"{full} without share"


def test_the_estimate_is_corrected_by_the_pace_so_far(monkeypatch):
    clock, notes = [0.0], Notes()
    monkeypatch.setattr("bench.sweep.forecast.time", SimpleNamespace(monotonic=lambda: clock[0]))
    ten_seconds_each = SimpleNamespace(on_the_clock=lambda jobs: 10 * len(jobs))
    forecast = Forecast(ten_seconds_each, SECONDS_TO_START + 100, notes)
    clock[0] = SECONDS_TO_START + 20
    forecast.correct(20, ["job"] * 8)
    assert not notes.text
    clock[0] = 3 * (SECONDS_TO_START + 40)
    forecast.correct(20, ["job"] * 6)
    assert "in about 3.0 min" in notes.text
