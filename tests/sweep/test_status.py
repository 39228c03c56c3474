import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench.cli.main import main
from bench.records.run import Run
from bench.sweep.status import status
from bench.sweep.sweeping import run_sweep
from bench.training.step import Stepper
from tests.sweep.helpers import METHODS, write_sweep


def test_status_follows_a_sweep_while_it_runs_and_after_it_is_stopped(data, performed, monkeypatch, capsys):
    seen, update = [], Stepper.__call__

    def look_and_stop(self, x, y, number, *rest, **more):
        if self.settings.method == "trades" and number == 4:
            seen.append(status("out"))
            raise KeyboardInterrupt
        return update(self, x, y, number, *rest, **more)

    monkeypatch.setattr(Stepper, "__call__", look_and_stop)
    tables = f"[grid]\nmethod = ['at', '{METHODS}:raises', 'trades', 'mart']\nepochs = 3"
    with pytest.raises(KeyboardInterrupt):
        run_sweep(write_sweep("s.toml", data, tables), "out")
    (running,) = seen
    done, failed, training, waiting = running.cells
    assert running.running and running.counts_evaluation
    assert [(c.state, c.epoch) for c in running.cells] == [
        ("finished", 3),
        ("failed", 0),
        ("training", 2),
        ("waiting", 0),
    ]
    assert "a bug of the user's" in failed.error
    assert done.robust == json.loads(next(Path("out").rglob("*.result.json")).read_bytes())["accuracy"]["best_known"]
    history = Run(Path("out", training.name)).history()
    assert training.validation == history[1]["val_robust"]
    evaluation = json.loads(Path("out", done.name, "status.json").read_bytes())["evaluation_seconds"]
    assert training.seconds_left == pytest.approx(sum(e["seconds"] for e in history) / 2 + evaluation, abs=0.06)
    assert running.seconds_left == pytest.approx(training.seconds_left + waiting.seconds_left)

    assert main(["status", "out"]) == 0
    printed = capsys.readouterr().out
    assert "out is not running: 1 finished, 1 failed, 1 stopped, 1 waiting." in printed
    assert "a bug of the user's" in printed


def test_status_and_a_finished_sweep_load_no_torch(data, performed):
    sweep = Path(write_sweep("s.toml", data, "[grid]\nseed = [0]")).resolve()
    out = run_sweep(sweep).out.resolve()
    script = "import sys; from bench.cli.main import main; main(['status', sys.argv[1], '--json']);"
    script += "assert main(['sweep', sys.argv[2], '--out', sys.argv[1]]) == 0; assert 'torch' not in sys.modules"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script, out, sweep], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [cell["state"] for cell in json.loads(done.stdout.splitlines()[0])["cells"]] == ["finished"]


def test_a_sweeps_logs_and_status_name_no_folder(data, performed):
    run_sweep(write_sweep("s.toml", data, f"[grid]\nmethod = '{METHODS}:raises'"), Path("out").resolve())
    texts = [path.read_text() for name in ("sweep.log", "status.json") for path in Path("out").rglob(name)]
    assert len(texts) == 3 and all("a bug of the user's" in text for text in texts)
    folders = [Path.cwd(), Path(METHODS).parent, data.parent, Path(sys.prefix)]
    assert not [folder for folder in folders if str(folder) in "".join(texts)]


def test_status_reads_runs_that_no_sweep_made():
    stored = Path(__file__).parents[1] / "formats" / "1"
    states = {cell.name: (cell.state, cell.epoch) for cell in status(stored).cells}
    assert (states["finished"], states["interrupted"]) == (("finished", 3), ("stopped", 1))
    assert [cell.state for cell in status(stored / "interrupted").cells] == ["stopped"]


@pytest.mark.parametrize(("folder", "message"), [(".", "holds no sweep and no run"), ("absent", "is not a folder")])
def test_status_names_a_wrong_folder(folder, message, capsys):
    assert main(["status", folder]) == 2
    assert message in capsys.readouterr().err
