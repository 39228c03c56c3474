"""Runs each case in two processes with no torchrun to stop them, as on two machines. They share one import of torch."""

import gc
import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

import torch
import torch._dynamo
from torch import distributed, nn

from bench.cli.main import main
from bench.hardware.cluster import joined

FAULTY = [f"--arch={__file__}:Faulty", "--device=cpu", "--plain"]


class Faulty(nn.Linear):
    def __init__(self, *_, **__):
        super().__init__(64, 10)

    def forward(self, x):
        if len(x) == 13:  # each one's share of the batch, and no probe's size
            if os.environ["RANK"] == "1":
                raise ZeroDivisionError("only the second process")
            time.sleep(int(os.environ.get("BUSY_SECONDS", 0)))
        return super().forward(x.flatten(1))


def training():
    return main(["train", "--batch-size=26", "--epochs=1", *FAULTY])


def evaluation():
    os.environ["BUSY_SECONDS"] = "100"
    return main(["eval", "weights.pt", "--data=digits", "--n=26", "--normalize=none", "--suite=pgd", *FAULTY])


def leaving():
    new_group, started = distributed.new_group, set()

    def watched(**given):
        before, group = threads(), new_group(**given)
        started.update(threads() - before)
        return group

    gc.disable()
    distributed.new_group = watched
    for _ in range(2):
        with joined(torch.device("cpu")) as cluster:
            model = nn.Linear(1, 1)
            averaged = cluster.averaging(model)
            averaged(model(torch.tensor([float(cluster.rank)])).sum).backward()
            assert model.weight.grad.item() == 0.5
        assert started and not started & threads()


def threads():
    return set(Path("/proc/self/task").iterdir())


def as_rank(case, rank, port):
    os.environ.update(TORCHELASTIC_RUN_ID="test", TORCHELASTIC_USE_AGENT_STORE="True", WORLD_SIZE="2", RANK=rank)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=rank)
    os.dup2(os.open(f"{case.__name__}-{rank}.log", os.O_CREAT | os.O_WRONLY), 2)
    sys.exit(case())


def serve_store(listening):
    port, descriptor = listening.getsockname()[1], listening.fileno()
    _store = distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=descriptor)
    time.sleep(170)


if __name__ == "__main__":
    torch.save(nn.Linear(64, 10).state_dict(), "weights.pt")
    fork = multiprocessing.get_context("fork")
    for case in (leaving, training, evaluation):
        with socket.create_server(("127.0.0.1", 0)) as listening:
            ranks = [fork.Process(target=as_rank, args=(case, r, listening.getsockname()[1])) for r in "01"]
            everyone = [fork.Process(target=serve_store, args=(listening,)), *ranks]
            for process in everyone:
                process.start()
            for rank, process in enumerate(ranks):
                process.join(60)
                Path(f"{case.__name__}-{rank}.status").write_text(str(process.exitcode))
            for process in everyone:
                process.kill()
