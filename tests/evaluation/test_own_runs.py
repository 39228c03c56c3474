"""Runs of a user's own network and data, from training to evaluation and `bench.load`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import bench
from bench.data.loading import load_dataset
from bench.training import loop

DIGITS = load_dataset("digits").train
X, Y = DIGITS.examples[:300], DIGITS.labels[:300]
QUICK = {"arch": "net.py:Net", "data": "d.npz", "optimizer": "adam", "lr": 0.03, "batch_size": 32, "epochs": 3}
QUICK |= {"steps": 1, "norm": "linf", "eps": 0.02, "device": "cpu"}
SYNSETS = "n01440764 n02102040 n02979186 n03000684 n03028079 n03394916 n03417042 n03425413 n03445777 n03888257"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(loop, "plot_history", lambda *_: None)
    write_net()
    write_data()


def write_net(layers="nn.Linear(64, 10)", forward="self[0](x.flatten(1))"):
    Path("helper.py").write_text("def prepare(x): return x")
    Path("net.py").write_text(
        "from torch import nn\nfrom helper import prepare\nclass Net(nn.Sequential):\n"
        f"    def __init__(self): super().__init__({layers})\n"
        f"    def forward(self, x):\n        x = prepare(x)\n        return {forward}\n"
    )


def write_data(x=X, y=Y):
    np.savez("d.npz", x_train=x[:200], y_train=y[:200], x_test=x[200:], y_test=y[200:])


def write_folder(root, names, x, y):
    for number, (image, label) in enumerate(zip(x, y.tolist(), strict=True)):
        Path(root, names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(Path(root, names[label], f"{number:03}.png"))


def clean(source="run", **given):
    return bench.evaluate_checkpoint(source, eps=0, **given)


def codes(result):
    return [flag.code for flag in result.flags]


@pytest.mark.parametrize(
    ("layers", "forward", "shape", "classes", "given"),
    [
        ("nn.LazyLinear(10), nn.LazyBatchNorm1d()", "self[1](self[0](x.flatten(1)))", (1, 8, 8), 10, {}),
        ("nn.Linear(64, 1)", "self[0](x.flatten(1)).squeeze()", (1, 8, 8), 2, {}),
        ("nn.Linear(64, 10)", "self[0](x)", (64,), 10, {}),
        ("nn.Conv1d(2, 10, 32)", "{'logits': self[0](x).squeeze(2)}", (2, 32), 10, {"outer": "engm"}),
        ("nn.Conv3d(1, 10, 4)", "self[0](x).flatten(1)", (1, 4, 4, 4), 10, {}),
        ("nn.GRU(32, 32, batch_first=True), nn.Linear(32, 10)", "self[1](self[0](x)[0][:, -1])", (2, 32), 10, {}),
        (
            "nn.Linear(64, 10), nn.Linear(64, 10)",
            "(self[1](x).detach(), self[0](x)) if self.training else self[0](x)",
            (64,),
            10,
            {"method": "trades-awp", "outer": "engm"},
        ),
    ],
)
def test_ordinary_networks_train_and_load(layers, forward, shape, classes, given):
    x, y = X.view(-1, *shape), Y % classes
    write_net(layers, forward)
    write_data(x, y)
    bench.train("run", **QUICK, **given)
    state, model = torch.get_rng_state(), bench.load("run")
    correct = model(x[200:]).argmax(1) == y[200:]
    assert clean().outcomes["clean"] == "".join(map(str, correct.int().tolist())) and correct.sum() > 58
    assert not model.training and torch.equal(state, torch.get_rng_state())


def test_load_normalises_and_takes_outside_files_with_their_flags():
    bench.train("run", **QUICK | {"epochs": 1}, normalize="half")
    model = bench.load("run/last.safetensors")
    torch.testing.assert_close(model(X), model.network(2 * X - 1))
    torch.save(model.network.state_dict(), "outside.pt")
    torch.testing.assert_close(
        bench.load("outside.pt", arch="net.py:Net", normalize="half", shape=(1, 8, 8))(X), model(X)
    )
    with pytest.raises(bench.UsageError, match="normalize="):
        bench.load("outside.pt", arch="net.py:Net")
    with pytest.raises(bench.UsageError, match="not a run folder"):
        bench.load(".")


def test_training_on_a_dataset_equals_training_on_its_file():
    train, test = (torch.utils.data.TensorDataset(X[part], Y[part]) for part in (slice(200), slice(200, None)))
    bench.train("run", **QUICK | {"epochs": 1})
    bench.train("given", **QUICK | {"epochs": 1, "data": (torch.utils.data.DataLoader(train, 7, shuffle=True), test)})
    given, stored = clean("given"), clean()
    assert (given.model.sha256, given.data.sha256) == (stored.model.sha256, stored.data.sha256)


def test_a_backward_pass_that_fails_is_one_message():
    write_net(forward="self[0](x.flatten(1)).exp().add_(1)")
    with pytest.raises(bench.UsageError, match=r"net.py:Net, in training mode, failed on an input of 8×1×8×8.*inplace"):
        bench.train("run", **QUICK)


def test_evaluation_has_its_own_step():
    bench.train("run", **QUICK | {"epochs": 1}, step=1e-4)
    assert bench.evaluate_checkpoint("run", suite="pgd", n=5).threat.step == pytest.approx(0.02 / 4)


def test_a_network_that_was_edited_since_training_is_refused_or_flagged():
    bench.train("run", **QUICK)
    before = clean()
    Path("helper.py").write_text("def prepare(x): return -x")
    with pytest.raises(bench.UsageError, match="no longer gives the logits"):
        clean()
    after = clean(arch=QUICK["arch"])
    assert after.accuracy["clean"] < 20 < before.accuracy["clean"]
    assert before.training.code["arch"] == before.code["network"] != after.code["network"]
    assert "other_network" in [flag.code for flag in after.flags]


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_project_that_has_moved_finds_its_code_and_data(move, tmp_path, monkeypatch):
    bench.train("runs/one", **QUICK)
    before = clean("runs/one")
    monkeypatch.chdir(tmp_path)
    move("project", "elsewhere")
    if move is shutil.copytree:
        Path("project/helper.py").write_text("def prepare(x): return -x")
    after = clean("elsewhere/runs/one")
    assert (after.outcomes, after.code, after.model.arch) == (before.outcomes, before.code, before.model.arch)


def test_data_split_again_after_training_is_flagged():
    bench.train("run", **QUICK)
    assert not clean().flags
    write_data(X.flip(0), Y.flip(0))
    assert codes(clean()) == ["seen_in_training"]
    write_folder("again", "0123456789", X[150:250], Y[150:250])
    assert "50 of the 100" in clean(data="again").flags[0].message


def test_a_narrow_range_is_flagged_and_training_warns_of_it(notes):
    write_data((16 * X).byte())
    bench.train("run", **QUICK | {"epochs": 1}, progress=notes)
    assert "bottom of its range" in notes.text and "narrow_range" in codes(clean())


def test_a_run_remembers_its_class_names():
    kept = Y[200:] != 3
    write_folder("all/train", "abcdefghij", X[:200], Y[:200])
    write_folder("named", "aBcdefghiJ", X[200:][kept], Y[200:][kept])
    write_folder("numbered", "0123456789", X[200:][kept], Y[200:][kept])
    bench.train("run", **QUICK | {"data": "all"})
    shutil.rmtree("all")
    assert json.loads(Path("run/config.json").read_bytes())["class_names"]["d"] == 3
    assert clean(data="named").data.sha256 == clean(data="numbered").data.sha256
    torch.save(bench.load("run").network.state_dict(), "outside.pt")
    assert "unmatched_classes" in codes(clean("outside.pt", arch="net.py:Net", data="named", normalize="none"))


def test_ten_imagenet_folders_suit_a_network_of_ten_outputs():
    write_folder("ten/train", SYNSETS.split(), X[:200], Y[:200])
    write_folder("ten/val", SYNSETS.split(), X[200:], Y[200:])
    bench.train("run", **QUICK | {"data": "ten"})
    torch.save(bench.load("run").network.state_dict(), "outside.pt")
    outside = clean("outside.pt", arch="net.py:Net", data="ten", normalize="none")
    assert outside.outcomes == clean().outcomes and outside.accuracy["clean"] > 65
