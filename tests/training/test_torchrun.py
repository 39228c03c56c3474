import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.hardware.cluster import ALONE
from bench.records.run import Run
from bench.training.flow import train
from tests.training.helpers import QUICK, QUICK_FLAGS, interrupt, weights, without_times
from tests.training.torchrun_worker import CASES, trained


def torchrun(*words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(port)]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *where, "-m", *words],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_two_processes_make_the_update_of_one(tmp_path):
    torchrun("training.torchrun_worker", tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, {case: trained(*case, ALONE) for case in CASES}, rtol=1e-4, atol=1e-5)


def test_the_command_goes_on_with_a_run_that_one_process_began(tmp_path, monkeypatch, no_plots):
    given = {"arch": "fc-a", "method": "awp", "outer": "engm", "alpha": 2, "ema": 0.9}
    whole = train(tmp_path / "whole", **QUICK | given)
    interrupt(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "run", **QUICK | given)
    flags = [f"--{name}={value}" for name, value in given.items()]
    done = torchrun("bench", "train", *QUICK_FLAGS, *flags, "--out", tmp_path / "run", "--json")
    assert json.loads(done.stdout)["history"] == Run(tmp_path / "run").history()
    assert done.stderr.count("epoch 2/2") == 1
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"))
    assert without_times(Run(tmp_path / "run").history())[1] == pytest.approx(without_times(whole.history)[1], rel=1e-4)
