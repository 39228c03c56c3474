import json
import shutil
from pathlib import Path

import pytest
import torch

from bench.cli.main import main
from bench.errors import UsageError
from bench.evaluation import flow
from bench.files import locked
from bench.leaderboards.study import study_in
from bench.sweep.sweeping import run_sweep
from bench.training.step import Stepper
from tests.sweep.helpers import METHODS, contents, learned, write_data, write_sweep


@pytest.fixture
def finished(unbroken):
    return shutil.copytree(unbroken, Path("out"))


def test_finished_cells_are_skipped(two_seeds, finished, performed, capsys):
    before = contents(finished)
    assert main(["sweep", two_seeds, "--out", str(finished)]) == 0
    assert "Already done: 2 of 2 cells." in capsys.readouterr().err
    after = contents(finished)
    del after[finished / "commands.json"]  # The folder was made from Python, so this is its first command.
    assert not performed and after == before


def test_a_wider_grid_runs_only_its_new_cells(data, performed):
    run_sweep(write_sweep("s.toml", data, ""))
    report = run_sweep(write_sweep("s.toml", data, "[grid]\nlr = [0.1, 0.2]"))
    expected = ["bars-at-msgd-l2-seed0", "bars-at-msgd-l2-lr0.2-seed0"]
    assert [cell.name for cell in report.cells] == [job.cell.name for job in performed] == expected


def test_another_evaluation_reuses_the_training(two_seeds, finished, performed, monkeypatch):
    monkeypatch.setattr(Stepper, "__init__", lambda *_: pytest.fail("trained again"))
    report = run_sweep(two_seeds, finished, n=9)
    assert [cell.state for cell in report.cells] == ["finished"] * 2
    stored = [json.loads(path.read_bytes())["examples"] for path in finished.glob("*/results/*.result.json")]
    assert sorted(stored) == [6, 6, 9, 9]


def test_a_deleted_result_is_made_again(two_seeds, unbroken, finished, performed):
    next(finished.glob("*seed1/results/*.result.json")).unlink()
    run_sweep(two_seeds, finished)
    assert [job.cell.training.seed for job in performed] == [1]
    assert learned(finished) == learned(unbroken)


def test_a_result_counts_without_its_weights_and_unfinished_work_begins_again(two_seeds, unbroken, finished, performed):
    for path in [*finished.rglob("*.safetensors"), *finished.glob("*seed1/results/*.result.json")]:
        path.unlink()
    assert not run_sweep(two_seeds, finished).failed
    assert [job.cell.training.seed for job in performed] == [1]
    assert next(finished.glob("*seed1/best.safetensors")).exists()
    (failed,) = run_sweep(two_seeds, finished, n=9).failed
    assert failed.name.endswith("seed0") and "its weights are gone" in failed.error


def test_a_sweep_folder_of_the_first_release_resumes_without_training(performed, monkeypatch):
    stored = shutil.copytree(Path(__file__).with_name("stored"), "stored")
    monkeypatch.setattr(Stepper, "__call__", lambda *_: pytest.fail("trained again"))
    assert [cell.state for cell in run_sweep(f"{stored}/s.toml", stored).cells] == ["trained", "finished"]
    assert not performed
    assert [cell.state for cell in run_sweep(f"{stored}/s.toml", stored, n=9).cells] == ["trained", "finished"]


def test_a_sweep_hands_its_baseline_and_names_to_the_leaderboard(two_seeds, finished, nothing_runs):
    Path("s.toml").write_text(f"baseline = 'watched'\n{Path(two_seeds).read_text()}\n[names]\nwatched = 'Ours'")
    run_sweep("s.toml", finished)
    assert (study_in(finished).baseline, study_in(finished).names) == ("watched", {"watched": "Ours"})


def test_a_stop_between_training_and_evaluation_goes_on_there(two_seeds, unbroken, performed, monkeypatch):
    def stop(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(flow, "evaluate_and_store", stop)
        run_sweep(two_seeds, "out")
    assert performed[0].cell.work().state == "trained"
    run_sweep(two_seeds, "out")
    assert learned("out") == learned(unbroken)


def test_other_settings_in_the_same_folder_are_refused(two_seeds, finished, nothing_runs):
    before = contents(finished)
    Path("s.toml").write_text(Path(two_seeds).read_text().replace("steps = 1", "steps = 2"))
    with pytest.raises(UsageError, match="--steps is 1 there and 2 here"):
        run_sweep("s.toml", finished)
    assert contents(finished) == before


def test_a_changed_data_file_is_not_taken_for_finished_work(performed):
    sweep = write_sweep("s.toml", write_data("mine.npz"), "")
    before = learned(run_sweep(sweep).out)
    write_data("mine.npz", seed=1)
    report = run_sweep(sweep)
    assert "differs from the data given now" in report.failed[0].error
    assert learned(report.out) == before


def test_a_second_sweep_in_one_folder_is_refused(two_seeds, nothing_runs):
    with locked(Path("out")), pytest.raises(UsageError, match="Another process"):
        run_sweep(two_seeds, "out")


@pytest.mark.parametrize(
    ("tables", "evaluation", "flags", "named"),
    [
        ("[grid]\narch = ['small-cnn', 'resnet81']", "", [], "resnet81"),
        ("[grid]\ndata = 'absent.npz'", "", [], "absent.npz"),
        (f"[grid]\nmethod = ['at', '{METHODS}:absent']", "", [], "absent"),
        ("", "data = 'absent.npz'", [], "absent.npz"),
        ("", "attack = 'CW'", [], "CW"),
        ("", "", ["--device", "abacus"], "abacus"),
    ],
)
def test_what_would_fail_a_cell_is_found_before_any_starts(
    tables, evaluation, flags, named, data, nothing_runs, capsys
):
    assert main(["sweep", write_sweep("s.toml", data, tables, evaluation), *flags]) == 2
    assert named in capsys.readouterr().err.partition("Error: ")[2]
    assert not Path("runs").exists()


def test_failed_cells_are_reported_and_retried_while_the_rest_are_ranked(data, performed, capsys):
    sweep = write_sweep("s.toml", data, f"[grid]\nmethod = ['{METHODS}:raises', '{METHODS}:diverges', 'at']")
    assert main(["sweep", sweep, "--json"]) == 1
    printed = capsys.readouterr()
    raised, diverged, sound = json.loads(printed.out)["cells"]
    assert [cell["state"] for cell in (raised, diverged, sound)] == ["failed", "failed", "finished"]
    assert "ZeroDivisionError: a bug of the user's" in raised["error"]
    assert "Failed: 2 of 3" in printed.err and "Traceback" not in printed.err
    assert "Traceback" in Path("runs/s", raised["name"], "sweep.log").read_text()
    assert Path("runs/s/leaderboard/index.html").exists()
    assert not [path for path, held in contents("runs").items() if str(Path(METHODS).parent).encode() in held]

    Path("mended").touch()
    assert [cell.state for cell in run_sweep(sweep).cells] == ["failed", "finished", "finished"]
    assert [job.cell.name for job in performed[3:]] == [raised["name"], diverged["name"]]


def test_cells_with_one_seed_share_initial_weights_and_batches(data, performed, monkeypatch):
    seen, update = {}, Stepper.__call__

    def record(self, x, y, *rest):
        key = (self.settings.seed, self.settings.method, self.settings.outer)
        cell = seen.setdefault(key, {"weights": [p.detach().clone() for p in self.model.parameters()], "batches": []})
        cell["batches"].append((x.clone(), y.clone()))
        return update(self, x, y, *rest)

    monkeypatch.setattr(Stepper, "__call__", record)
    shared = "epochs = 2\naugment = 'crop-flip'"
    tables = f"[[grid]]\n{shared}\nseed = [0, 1]\n[[grid]]\n{shared}\nmethod = ['trades-awp', 'ft']\nouter = 'engm'"
    run_sweep(write_sweep("s.toml", data, tables))
    first, other_seed = seen[0, "at", "msgd"], seen[1, "at", "msgd"]
    for method in ("trades-awp", "ft"):
        torch.testing.assert_close(seen[0, method, "engm"], first, rtol=0, atol=0)
    assert not torch.equal(other_seed["weights"][0], first["weights"][0])
    assert not torch.equal(other_seed["batches"][0][1], first["batches"][0][1])
