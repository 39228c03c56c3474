import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import bench
from bench.cli.main import main
from bench.plugins import consent
from bench.records.run import Run
from bench.training.feed import Feed
from bench.training.parameters import tunable
from bench.training.passes import counting_passes_of_any_model
from bench.training.same_run import stored_settings
from bench.training.settings import train_settings

SMALL = {"train_size": 80, "steps": 2, "device": "cpu"}  # 72 examples are trained on.
LAYERS = """
from torch import nn
import knobs

class Net(nn.Module):
    def __init__(self, num_classes=10):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.BatchNorm1d(10), nn.Linear(10, num_classes))

    def forward(self, x):
        return self.body(x * knobs.GAIN)
"""
LOOP = """
import json, os, torch
from torch import nn
from layers import Net

def fit(x, y, threat, *, seed, lr=0.1, weight_decay=0.0, share=0.5, epochs=3):
    with open("calls.txt", "a") as log:
        print(seed, lr, epochs, file=log)
    file = "recipe" + ".json"
    momentum = json.load(open(file))["momentum"] + float(os.environ.get("MORE_MOMENTUM", 0))
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum)
    for _ in range(epochs):
        optimizer.zero_grad()
        nn.CrossEntropyLoss()(model(threat.random_point(x)), y).backward()
        optimizer.step()
        torch.save(model.state_dict(), "best.pt")
    model.load_state_dict(torch.load("best.pt"))
    torch.save(model.eval()(torch.ones(2, 1, 8, 8)).detach(), "logits.pt")
    return model
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(LOOP)
    Path("layers.py").write_text(LAYERS)
    Path("knobs.py").write_text("GAIN = 2\nTOKEN = 'a secret'\n")
    Path("recipe.json").write_text('{"momentum": 0.5}')
    return tmp_path


def train(**given):
    return bench.train("run", **{"trainer": "mine.py:fit"} | SMALL | given)


def calls():
    return Path("calls.txt").read_text().splitlines()


def as_a_stranger(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))
    monkeypatch.setattr(consent, "_PICKLES_MADE_HERE", set())


def test_a_loop_fills_a_run_folder_once_and_it_opens_without_the_users_files(project, no_plots, capsys):
    flags = ["--trainer", "mine.py:fit", "--train-size", "80", "--steps", "2", "--device", "cpu", "--out", "run"]
    assert main(["train", *flags, "--seed", "3", "--epochs", "2", "--lr", "0.05", "--outer", "engm"]) == 0
    assert "has no use for --outer." in capsys.readouterr().err
    run = Run(Path("run"))
    assert main([*run.config().command.split()[1:], "--out", "run"]) == 0
    assert calls() == ["3 0.05 2"]
    (entry,) = run.history()
    assert entry["passes"] == 2 * 2 * 72 + 2 and entry["val_robust"] <= entry["val_clean"]
    assert not any(run.config().settings[name] for name in ("method", "outer", "lr", "epochs", "arch"))

    for file in project.glob("*.py"):
        file.unlink()
    assert torch.equal(bench.load("run")(torch.ones(2, 1, 8, 8)), torch.load("logits.pt"))
    result = bench.evaluate_checkpoint("run", suite="pgd", n=20)
    assert (result.training.passes, result.training.overfit) == (entry["passes"], None)
    stored = b"".join(file.read_bytes() for file in run.folder.rglob("*") if file.is_file())
    assert str(project).encode() not in stored and b"a secret" not in stored


def test_the_loop_gets_the_examples_that_ours_trains_on_and_the_threat(tmp_path):
    got = {}

    def fit(x, y, threat):
        got.update(x=x, y=y, threat=threat)
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))

    given = SMALL | {"norm": "linf", "eps": 0.1, "label_noise": 0.3}
    bench.train(tmp_path, trainer=fit, **given)
    ours = Feed(train_settings(given), torch.device("cpu"))
    x, y, numbers = next(ours.indexed_batches(1))
    assert len(x) == len(got["x"]) == 72 and got["x"].untyped_storage().nbytes() == 72 * 64 * 4
    assert torch.equal(got["x"][numbers], x) and torch.equal(got["y"][numbers], y)
    assert (got["threat"].norm, got["threat"].eps, got["threat"].steps) == ("linf", 0.1, 2)


def test_the_run_follows_the_code_and_what_it_reads_but_not_what_it_writes(project, monkeypatch):
    train()
    Path("best.pt").write_text("from another run")
    train()
    shutil.copytree(project, moved := project.with_name(f"{project.name}-moved"))
    monkeypatch.chdir(moved)
    train()
    with monkeypatch.context() as patch, pytest.raises(bench.UsageError, match=r"\$MORE_MOMENTUM, which mine.py:fit"):
        patch.setenv("MORE_MOMENTUM", "0.1")
        train()
    with pytest.raises(bench.UsageError, match=r"--trainer is mine.py:fit there and mine.py:fit:lr=0.2 here"):
        train(lr=0.2)
    Path("recipe.json").write_text('{"momentum": 0.9}')
    with pytest.raises(bench.UsageError, match=r"recipe.json, which mine.py:fit reads, has changed"):
        train()
    Path("knobs.py").write_text("GAIN = 3\n")
    with pytest.raises(bench.UsageError, match=r"the code of mine.py:fit has changed"):
        train()
    assert len(calls()) == 1


def test_a_stranger_must_consent_to_the_pickle_or_name_the_network(project, monkeypatch):
    train()
    x, logits = torch.ones(2, 1, 8, 8), torch.load("logits.pt")
    with safe_open("run/best.safetensors", "pt") as file:
        card = file.metadata()
    opens_a_file = b"any\ncbuiltins\nopen\n(Vran.txt\nVw\ntR."
    swapped = {"bench:network": torch.frombuffer(bytearray(opens_a_file), dtype=torch.uint8)}
    save_file(load_file("run/best.safetensors") | swapped, "other.safetensors", card)
    with pytest.raises(bench.UsageError, match="--trust-code"):
        bench.load("other.safetensors")
    assert torch.equal(bench.load("other.safetensors", arch="layers.py:Net")(x), logits)
    assert not Path("ran.txt").exists()

    as_a_stranger(monkeypatch, project)
    with pytest.raises(bench.UsageError, match="--trust-code"):
        bench.load("run")
    assert torch.equal(bench.load("run", trust_code=True)(x), logits)
    with pytest.raises(bench.UsageError, match="name its class with --arch"):
        bench.train("further", init="run", epochs=1, **SMALL)


def test_reading_a_received_run_imports_nothing(project):
    train()
    config = json.loads(Path("run/config.json").read_text())
    config["settings"]["lr"] = 0.3
    Path("run/config.json").write_text(json.dumps(config))
    Path("mine.py").write_text("raise SystemExit('imported')")
    assert stored_settings(Run(Path("run")).config()).trainer == "mine.py:fit"


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.spectral_norm(nn.Linear(64, 10))
        self.listed = [nn.Sequential(nn.Dropout(0.5), nn.Linear(10, 10))]
        self.shift, self.squash = torch.rand(64), lambda x: x.tanh()

    def forward(self, x):
        return {"logits": self.listed[0](self.squash(self.first(x.flatten(1) - self.shift)))}


def test_a_network_is_stored_with_what_its_state_dict_lacks_and_its_class_is_left_alone(tmp_path):
    network, forward, x = Unusual(), Unusual.forward, torch.rand(4, 1, 8, 8)
    bench.train(tmp_path, trainer=lambda x, y, threat: nn.DataParallel(network), **SMALL)
    loaded = bench.load(tmp_path)
    assert torch.equal(loaded(x), network(x)["logits"]) and torch.equal(loaded(x), loaded(x))
    assert Unusual.forward is forward and sys.modules[__name__].Unusual is Unusual


def with_attribute(**attributes):
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    vars(network).update(attributes)
    return network


def with_nan(x, y, threat):
    network = with_attribute()
    nn.init.constant_(network[1].bias, torch.nan)
    return network


@pytest.mark.parametrize(
    ("trainer", "message", "left"),
    [
        (lambda x, y: None, r"must take \(x, y, threat\)", None),
        (lambda x, y, threat: None, "must return the trained torch.nn.Module; it gave nothing", "config.json"),
        (lambda x, y, threat: 1 / 0, "test_own_loop.py, line .*ZeroDivisionError", "diverged.json"),
        (with_nan, "stopped being finite", "diverged.json"),
        (lambda x, y, threat: with_attribute(batches=(row for row in x)), "cannot be pickled", "returned.safetensors"),
        (lambda x, y, threat: nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), "3 outputs", "returned.safetensors"),
    ],
)
def test_a_faulty_loop_gets_one_message_and_no_finished_run(trainer, message, left, tmp_path):
    with pytest.raises((bench.UsageError, bench.RunError), match=message):
        bench.train(tmp_path, trainer=trainer, **SMALL)
    assert (tmp_path / left).exists() if left else not Run(tmp_path).config_path.exists()
    assert not Run(tmp_path).has_begun


def test_its_keywords_are_tuned_except_the_seed_and_the_length(project):
    found = tunable(train_settings({"trainer": "mine.py:fit"}))
    assert list(found) == ["trainer.lr", "trainer.weight_decay", "trainer.share"]
    assert (found["trainer.lr"].low, found["trainer.lr"].high, found["trainer.lr"].grows) == (0.1 / 8, 0.8, True)
    assert 0 < found["trainer.weight_decay"].low < 1e-4 and found["trainer.weight_decay"].high > 1e-2


def test_passes_count_each_call_of_a_whole_model_and_each_gradient_through_it():
    x, y = torch.rand(6, 4), torch.zeros(6, dtype=torch.int64)
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3))

    def passes(work):
        with counting_passes_of_any_model() as count:
            work()
        return count.passes_giving(3)

    assert passes(lambda: nn.CrossEntropyLoss(reduction="none")(nn.LogSoftmax(1)(model(x)), y).sum().backward()) == 12
    assert passes(torch.no_grad()(lambda: [model(x), model(x[:2])])) == 8
    assert passes(lambda: torch.vmap(torch.func.grad(lambda row: model(row[None]).sum()))(x)) == 12
    assert passes(lambda: F.linear(x, model[0].weight)) is None
