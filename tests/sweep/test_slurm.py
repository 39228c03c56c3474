import os
import sys
from pathlib import Path

import pytest

from bench.cli.main import main
from bench.sweep import slurm
from bench.sweep.running import run_sweep

from .helpers import METHODS, learned, write_sweep

pytest.importorskip("submitit")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="submitit needs POSIX")


def test_the_local_executor_computes_what_a_worker_does_and_reports_a_lost_job(two_seeds, unbroken, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    Path("s.toml").write_text(
        Path(two_seeds).read_text().replace(f"'{METHODS}:watched'", f"['{METHODS}:watched', '{METHODS}:dies']")
    )
    report = run_sweep("s.toml", "out", seeds=[0], slurm={"executor": "local"})
    assert [cell.state for cell in report.cells] == ["finished", "failed"]
    assert "ended early" in report.failed[0].error
    assert learned("out") == {key: value for key, value in learned(unbroken).items() if key[0].endswith("seed0")}


@pytest.mark.parametrize(
    ("flags", "present", "absent"),
    [
        (["--device", "cuda", "--slurm"], ["partition=short", "gpus-per-node=1", "time=24:00:00"], "gres"),
        (["--slurm", "partition=long", "time=90"], ["partition=long", "time=90", "cpus-per-task=4"], "gpus"),
        (["--device", "cuda", "--slurm", "gres=gpu:1"], ["gres=gpu:1", "dependency=singleton", "exclusive"], "gpus"),
    ],
)
def test_what_sbatch_is_given_and_its_refusal(flags, present, absent, data, monkeypatch, capsys):
    Path("bin").mkdir()
    for name in ("sbatch", "srun"):
        Path("bin", name).write_text('#!/bin/sh\ncat "$1" > submitted\necho "no such partition" >&2\nexit 1\n')
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")
    assert main(["sweep", write_sweep("s.toml", data, "[slurm]\npartition = 'short'\nexclusive = true"), *flags]) == 1
    assert "Slurm refused the job for bars-at-msgd-l2-seed0: no such partition" in capsys.readouterr().err
    lines = Path("submitted").read_text().splitlines()
    options = [line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")]
    assert set(present) <= set(options)
    assert not any(option.startswith(absent) for option in options)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--slurm"], "no sbatch"),
        (["--slurm", "gpu"], "OPTION=VALUE"),
        (["--slurm", "executor=locl"], "Did you mean local?"),
        (["--workers", "2", "--slurm"], "--workers is for this machine"),
    ],
)
def test_mistakes_are_named(flags, message, two_seeds, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert main(["sweep", two_seeds, *flags]) == 2
    assert message in capsys.readouterr().err


def test_the_missing_extra_is_named(two_seeds, monkeypatch, capsys):
    monkeypatch.setattr(slurm, "find_spec", lambda name: None)
    assert main(["sweep", two_seeds, "--slurm"]) == 2
    assert 'pip install ".[slurm]"' in capsys.readouterr().err
