import errno
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

import bench
from bench.cli.main import main
from bench.data.split import Split
from bench.errors import RunError, UsageError
from bench.files import locked
from bench.records.divergence import Divergence, read_divergence
from bench.records.identity import defining
from bench.records.run import Run
from bench.training.flow import train
from bench.training.settings import train_settings
from tests.training.helpers import QUICK, QUICK_FLAGS, interrupt, weights, without_times

pytestmark = pytest.mark.usefixtures("no_plots")
FOUR_EPOCHS = QUICK | {"epochs": 4}  # the rate drops after the second and the third


def contents(folder, pattern="[!.]*.*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


def assert_same_run(folder, other):
    assert contents(folder, "[bl]*.safetensors") == contents(other, "[bl]*.safetensors") != {}
    assert without_times(Run(folder).history()) == without_times(Run(other).history())


@pytest.mark.parametrize(
    "given",
    [
        {"method": "at", "norm": "linf", "augment": "crop-flip", "label_noise": 0.2},
        {"method": "trades-awp", "outer": "engm", "awp_warmup": 2, "ema": 0.9},
        {"method": "nft", "ft_ratio": 1, "nft_labels": True, "nft_rate": 0.01},
        {"method": "ft", "ft_ratio": 0.75, "outer": "engm-fast", "momentum": 0},
        {"method": "mart", "optimizer": "adam", "arch": "cnn-a", "schedule": "cosine"},
        {"method": "fat", "preset": "rapid", "augment": "randaugment,mixup,cutmix", "eps_warmup": 0.5},
        {"method": "awp", "norm": "l2,linf", "freeze": "batchnorm", "backbone_lr_ratio": 0.1, "warmup": 0.5},
    ],
    ids=lambda given: given["method"],
)
def test_a_run_stopped_twice_ends_bit_for_bit_like_an_unbroken_one(tmp_path, monkeypatch, notes, given):
    train(tmp_path / "whole", **FOUR_EPOCHS | given)
    for update in (4, 8):
        interrupt(monkeypatch, update)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "broken", **FOUR_EPOCHS | given)
    train(tmp_path / "broken", progress=notes, **FOUR_EPOCHS | given)
    assert "2 of 4 epochs are done" in notes.text
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_sigkill_and_a_second_process(tmp_path, capsys):
    words = ["train", *QUICK_FLAGS, "--epochs", "12", "--outer", "engm", "--out"]
    command = [sys.executable, "-m", "bench", *words, tmp_path / "killed"]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            next(line for line in process.stderr if line.startswith("epoch 1/"))
            process.send_signal(signal.SIGSTOP)
            assert main([*words, str(tmp_path / "killed")]) == 2
            assert "Another process is working in" in capsys.readouterr().err
        finally:
            process.kill()
    assert 1 <= len(Run(tmp_path / "killed").history()) < 12
    assert main([*words, str(tmp_path / "killed")]) == main([*words, str(tmp_path / "whole")]) == 0
    assert_same_run(tmp_path / "whole", tmp_path / "killed")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_and_says_how_to_go_on(tmp_path, monkeypatch, capsys, number):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    interrupt(monkeypatch, 4, lambda _: signal.raise_signal(number))
    status = main(["train", *QUICK_FLAGS, "--out", str(tmp_path)])
    signal.signal(signal.SIGINT, before)
    assert status == 130
    assert "same command again" in capsys.readouterr().err
    assert len(Run(tmp_path).history()) == 1


@pytest.mark.parametrize("name", ["resume.safetensors", "last.safetensors", "best.safetensors", "history.jsonl"])
def test_a_full_disk_at_any_file_leaves_a_run_that_loads_and_goes_on(tmp_path, monkeypatch, name):
    given, sync = QUICK | {"method": "nft", "ft_ratio": 0.5}, os.fsync  # so that the second epoch is the best
    train(tmp_path / "whole", **given)

    def full(descriptor):
        if (tmp_path / "run" / f".{name}.partial").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    interrupt(monkeypatch, 3, lambda _: monkeypatch.setattr(os, "fsync", full))
    with pytest.raises(RunError, match=f"{name}: No space left"):
        train(tmp_path / "run", **given)
    assert weights(tmp_path / "run")
    assert len(Run(tmp_path / "run").history()) == 1
    monkeypatch.setattr(os, "fsync", sync)
    train(tmp_path / "run", **given)
    assert_same_run(tmp_path / "whole", tmp_path / "run")


@pytest.mark.parametrize("outer", ["msgd", "engm", "engm-fast"])
@pytest.mark.parametrize("spoiled", ["loss", "gradient"])
def test_a_non_finite_step_is_named_and_the_last_good_checkpoint_stays(tmp_path, monkeypatch, spoiled, outer):
    before = {}

    def spoil(stepper):
        before.update(contents(tmp_path))
        weight = stepper.model.network[0].weight
        weight.data.fill_(torch.nan) if spoiled == "loss" else weight.register_hook(lambda g: g * torch.inf)

    interrupt(monkeypatch, 4, spoil)
    with pytest.raises(RunError, match=r"finite at step 5 \(epoch 2\)"):
        train(tmp_path, **QUICK, outer=outer)
    assert read_divergence(tmp_path) == Divergence(2, 5, "The loss or its gradient stopped being finite.")
    assert contents(tmp_path) == before | contents(tmp_path, "diverged.json")


def test_a_rate_that_overflows_the_weights_saves_nothing(tmp_path):
    with pytest.raises(RunError, match="finite after step 1"):
        train(tmp_path, **QUICK | {"batch_size": 100, "lr": 1e30})
    assert not contents(tmp_path, "*.safetensors")
    assert read_divergence(tmp_path).epoch == 1 and Run(tmp_path).config().settings["lr"] == 1e30


def test_a_last_batch_of_one_with_batch_norm(tmp_path):
    train(tmp_path, **QUICK | {"train_size": 72, "val_size": 7, "outer": "engm"})
    assert weights(tmp_path)["1.num_batches_tracked"] == 2 * 2


@pytest.fixture
def finished(tmp_path):
    train(tmp_path / "run", **QUICK)
    return tmp_path / "run"


def test_other_settings_or_data_are_refused_by_name_and_nothing_changes(finished, tmp_path):
    np.savez(tmp_path / "other.npz", x_train=np.ones((80, 8, 8), "uint8"), y_train=np.arange(80) % 10)
    before = contents(finished)
    for given, message in [
        ({"epochs": 3}, "--epochs is 2 there and 3 here"),
        ({"eps": "64/255"}, "--eps is 128/255 there and 64/255 here"),
        ({"ema": 0.9}, "--ema is not set there and 0.9 here"),
        ({"outer": "engm"}, "--outer is msgd there and engm here"),
        ({"data": tmp_path / "other.npz", "arch": "small-cnn"}, r"training data \(digits\) differs"),
    ]:
        with pytest.raises(UsageError, match=message):
            train(finished, **QUICK | given)
    assert contents(finished) == before


def test_the_same_settings_spelled_otherwise_find_the_run_finished(finished):
    before = contents(finished)
    train(finished, **QUICK, method="Vanilla", eps="128/255", data="DIGITS", plain=True)
    assert contents(finished) == before


def test_a_finished_run_does_not_need_its_resume_state(finished):
    (finished / "resume.safetensors").unlink()
    before = contents(finished)
    assert train(finished, **QUICK).history == Run(finished).history()
    assert contents(finished) == before


def test_an_unfinished_run_without_it_is_not_overwritten(tmp_path, monkeypatch):
    interrupt(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, **QUICK)
    (tmp_path / "resume.safetensors").unlink()
    with pytest.raises(UsageError, match=r"resume\.safetensors is missing"):
        train(tmp_path, **QUICK)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("resume.safetensors", lambda content: content[:-100], "is damaged"),
        ("config.json", lambda content: content[:20], "no readable config.json"),
        ("config.json", lambda content: json.dumps(json.loads(content) | {"format": 99}).encode(), "Upgrade bench"),
    ],
)
def test_damaged_or_newer_files_are_named(finished, name, damage, message):
    (finished / name).write_bytes(damage((finished / name).read_bytes()))
    with pytest.raises(UsageError, match=message):
        train(finished, **QUICK)


def test_a_users_network_edited_since_is_refused(tmp_path):
    source = "from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10){})"
    (tmp_path / "net.py").write_text(source.format(""))
    train(tmp_path / "run", **QUICK, arch=f"{tmp_path}/net.py:net")
    (tmp_path / "net.py").write_text(source.format(", nn.Linear(10, 10)"))
    with pytest.raises(UsageError, match=r"code of .*net\.py:net has changed"):
        train(tmp_path / "run", **QUICK, arch=f"{tmp_path}/net.py:net")


def test_a_users_method_edited_since_is_refused_unless_only_its_comments_changed(tmp_path):
    source = "def loss(model, x, x_adv, y): return model(x_adv).square().mean(1){}"
    given = QUICK | {"method": f"{tmp_path}/mine.py:loss"}
    histories = []
    for ending in ("", "  # a remark"):
        (tmp_path / "mine.py").write_text(source.format(ending))
        histories.append(train(tmp_path / "run", **given).history)
    assert histories[0] == histories[1]
    (tmp_path / "mine.py").write_text(source.format(" / 2"))
    with pytest.raises(UsageError, match=r"code of .*mine\.py:loss has changed"):
        train(tmp_path / "run", **given)


def test_running_out_of_device_memory_is_one_message_and_the_run_goes_on_later(tmp_path, monkeypatch):
    def exhaust(stepper):
        raise torch.OutOfMemoryError

    interrupt(monkeypatch, 4, exhaust)
    with pytest.raises(RunError, match=r"ran out of memory.*--batch-size below 32"):
        train(tmp_path, **QUICK)
    assert not read_divergence(tmp_path)
    assert len(train(tmp_path, **QUICK).history) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only there are images loaded by other processes")
@pytest.mark.parametrize("inside_a_plugin", [False, True])
def test_a_dead_loader_is_one_message_and_no_divergence(tmp_path, inside_a_plugin):
    others = set(multiprocessing.active_children())

    def kill_a_loader(x, y):
        for loader in list(set(multiprocessing.active_children()) - others)[:1]:
            loader.kill()
            time.sleep(10 if inside_a_plugin else 0)  # torch's signal handler cuts this short.
        return x, y

    given = QUICK | {"arch": "fc-a", "batch_size": 4, "augment": ["resized-crop", kill_a_loader]}
    with pytest.raises(RunError, match=r"^A process that loads the images died[^\n]*$"):
        train(tmp_path, **given)
    assert not read_divergence(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="only there are images loaded by other processes")
def test_after_a_broken_handover_no_loader_is_left_to_raise_a_second_error(tmp_path, monkeypatch):
    def broken(descriptor):
        raise ConnectionResetError

    monkeypatch.setattr("multiprocessing.resource_sharer.DupFd.detach", broken)
    others = set(multiprocessing.active_children())
    with pytest.raises(RunError, match="loads the images died") as held:
        train(tmp_path, **QUICK | {"arch": "fc-a", "batch_size": 4, "augment": ["resized-crop"]})
    assert set(multiprocessing.active_children()) <= others, held


def test_someone_elses_files_and_a_held_lock_are_respected(tmp_path):
    (tmp_path / "best.safetensors").write_text("theirs")
    with pytest.raises(UsageError, match=r"already holds best\.safetensors"):
        train(tmp_path, **QUICK)
    with pytest.raises(UsageError, match="folder"):
        train(tmp_path / "best.safetensors", **QUICK)
    with locked(tmp_path / "held"), pytest.raises(UsageError, match="Another process"):
        train(tmp_path / "held", **QUICK)
    assert contents(tmp_path) == {"best.safetensors": b"theirs"}


STATEFUL = """import torch
from torch import nn
class Cooling(nn.Linear):
    calls = 0
    def get_extra_state(self): return {"calls": self.calls}
    def set_extra_state(self, state): self.calls = state["calls"]
    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * (1 + self.calls / 10)
def net(): return nn.Sequential(nn.Flatten(), Cooling(64, 10))
"""


def test_a_layers_extra_state_survives_a_resume_and_the_average(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(STATEFUL)
    given = QUICK | {"arch": f"{tmp_path}/net.py:net", "ema": 0.9}
    train(tmp_path / "whole", **given)
    interrupt(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "broken", **given)
    train(tmp_path / "broken", **given)
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert bench.load(tmp_path / "broken/last.safetensors").network[1].calls >= 6


@pytest.mark.parametrize(
    ("typed", "former"),
    [
        ({"method": "ft", "norm": "linf"}, {"ft_rate": 0.01, "eps": 8 / 255, "step": 2 / 255}),
        ({"preset": "ft/fc-a/mn-rot"}, {"val_size": None, "val_share": None, "weight_decay": 0}),
    ],
)
def test_a_run_of_the_first_release_goes_on_with_its_defaults_and_its_examples(tmp_path, monkeypatch, typed, former):
    """That release took the first --train-size examples even of a sorted file."""
    np.savez(tmp_path / "d.npz", x_train=np.random.rand(120, 28, 28), y_train=np.arange(120) // 60)
    typed = QUICK | typed | {"arch": "fc-a", "data": tmp_path / "d.npz"}
    with monkeypatch.context() as patch:
        patch.setattr(Split, "part", lambda self, count: self.select(torch.arange(len(self))[:count]))
        then = defining(train_settings(typed)) | former | {"device": "cpu"}
        train(tmp_path / "whole", **then)
        interrupt(patch, 4)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "old", **then)
    old = Run(tmp_path / "old")
    old.write_config(replace(old.config(), version="0.1.0", behaviour=None))
    train(old.folder, **typed)
    torch.testing.assert_close(weights(old.folder), weights(tmp_path / "whole"), rtol=0, atol=0)
