"""What a run starts from: the seed's weights, a probe for the head, and networks that are awkward to open."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import bench
from bench.errors import ModelError
from bench.models.sources import open_model

DIGITS = load_digits()
X, Y = (DIGITS.images[:300, None] / 16).astype("float32"), DIGITS.target[:300]
STILL = {"data": "data.npz", "epochs": 1, "eps": 0, "lr": 1e-12}
CODE = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

def plain(num_classes=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, num_classes))

class Seeded(nn.Sequential):
    def __init__(self):
        torch.manual_seed(7)
        super().__init__(*plain())
        self.order = torch.randperm(8)  # in no checkpoint
    def forward(self, x): return super().forward(x[..., self.order])

class Masked(nn.Sequential):
    def __init__(self): super().__init__(*plain(12))
    def forward(self, x): return super().forward(x).masked_fill(torch.arange(12) >= 10, -torch.inf)

class Checkpointed(nn.Sequential):
    def __init__(self): super().__init__(*plain())
    def forward(self, x):
        hidden = self[1](x.flatten(1))
        return checkpoint(self[3], hidden, use_reentrant=True) if self.training else self[3](hidden)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, no_plots):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(CODE)
    Path("seeds_on_import.py").write_text(CODE + "torch.manual_seed(42)")
    np.savez("data.npz", x_train=X[:200], y_train=Y[:200], x_test=X[200:], y_test=Y[200:])


def network_after(folder, **settings):
    bench.train(folder, **STILL | settings)
    return bench.load(folder).network


@pytest.mark.parametrize("arch", ["seeds_on_import.py:plain", "net.py:Seeded"])
def test_a_seed_in_the_networks_file_gives_way_to_the_runs(arch):
    first, second = (network_after(f"run{seed}", arch=arch, seed=seed) for seed in (0, 1))
    assert (first[1].weight - second[1].weight).abs().max() > 0.1
    torch.testing.assert_close(second.state_dict(), network_after("plain", arch="net.py:plain", seed=1).state_dict())


@pytest.mark.parametrize("classes", [2, 10])
def test_fine_tuning_starts_from_a_logistic_regression_on_the_training_features(classes):
    # Every image comes three times, so that the one held out for validation hardly changes the regression.
    x, y = np.tile(X[:100], (3, 1, 1, 1)), np.tile(Y[:100] % classes, 3)
    np.savez("other.npz", x_train=x, y_train=y, x_test=X[200:], y_test=(Y[200:] + 1) % classes)
    trunk = network_after("pretrained", arch="net.py:plain")[:3]  # Its head knows no class.
    tuned = network_after("tuned", init="pretrained", preset="fine-tune", augment="none", data="other.npz", val_size=1)
    with torch.no_grad():
        probe = LogisticRegression().fit(trunk(torch.tensor(x)), y)
        expected, found = probe.predict_proba(trunk(torch.tensor(X))), tuned(torch.tensor(X)).softmax(1)
    assert np.abs(found.numpy() - expected).max() < 0.03


@pytest.mark.parametrize(("lead", "best_epoch"), [(1, 0), (2, 2)])
def test_the_probe_stays_the_best_until_an_epoch_leads_by_two_examples(lead, best_epoch, monkeypatch):
    first = network_after("pretrained", arch="net.py:plain")
    scores = iter([80, 70, 80 + 5 * lead])  # Each of the 20 validation examples is worth five points.
    monkeypatch.setattr("bench.training.loop.validate", lambda *_: {"val_clean": next(scores)})
    given = {"init": "pretrained", "preset": "fine-tune", "augment": "none", "data": "data.npz", "eps": 0, "epochs": 2}
    trained = bench.train("tuned", **given)
    assert trained.best_epoch == bench.train("tuned", **given).best_epoch == best_epoch
    assert trained.best["val_clean"] == (90 if best_epoch else 80)
    assert torch.equal(bench.load("tuned").network[1].weight, first[1].weight) == (best_epoch == 0)
    assert bench.evaluate_checkpoint("tuned", n=10).training.epoch == best_epoch


def test_a_head_that_knows_the_classes_is_kept():
    trained = network_after("trained", arch="net.py:plain", optimizer="adam", lr=0.02, epochs=4, batch_size=16)
    tuned = network_after("tuned", init="trained", preset="fine-tune", augment="none")
    torch.testing.assert_close(tuned.state_dict(), trained.state_dict())


def test_masked_classes_are_trained_and_attacked_as_if_they_were_absent():
    recipe = {"method": "trades", "optimizer": "adam", "lr": 0.02, "epochs": 3, "batch_size": 32, "steps": 2}
    network = network_after("run", arch="net.py:Masked", norm="linf", eps=0.05, **recipe)
    without = torch.nn.Sequential(*network.children(), torch.nn.ZeroPad1d((0, -2)))
    masked, expected = (
        bench.evaluate(model, X[200:], Y[200:], norm="linf", eps=0.05, suite="pgd").accuracy
        for model in (network, without)
    )
    assert masked["clean"] == expected["clean"] > masked["pgd20"] + 5
    assert masked["pgd20"] == pytest.approx(expected["pgd20"], abs=2)


def test_reentrant_checkpointing_trains_the_layers_before_it():
    moved = network_after("moved", arch="net.py:Checkpointed", lr=0.1, weight_decay=0)
    assert (moved[1].weight - network_after("still", arch="net.py:Checkpointed")[1].weight).abs().max() > 1e-4


@pytest.mark.parametrize("with_index", [True, False])
def test_a_folder_of_shards_opens_and_a_missing_one_is_named(with_index):
    state = network_after("run", arch="net.py:plain").state_dict()
    shard_of = {key: f"model-0000{1 if key.startswith('1') else 2}-of-00002.safetensors" for key in state}
    Path("shards").mkdir()
    Path("shards/config.json").write_text("{}")
    for shard in set(shard_of.values()):
        safetensors.torch.save_file({key: state[key] for key in state if shard_of[key] == shard}, f"shards/{shard}")
    if with_index:
        Path("shards/model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    options = {"arch": "net.py:plain", "normalize": "none"}
    torch.testing.assert_close(network_after("tuned", init="shards", **options).state_dict(), state)
    result = bench.evaluate_checkpoint("shards", "out", data="data.npz", eps=0, **options)
    assert result.model.sha256 == bench.evaluate_checkpoint("run").model.sha256
    Path("shards/model-00001-of-00002.safetensors").unlink()
    with pytest.raises(ModelError, match="lacks 1 of the model's 2 shards: model-00001"):
        bench.load("shards", **options)


def test_a_timm_transformer_takes_another_size(monkeypatch):
    create, name = timm.create_model, "test_vit.r160_in1k"
    torch.save(create(name).state_dict(), "weights.pt")
    local = {"pretrained_cfg_overlay": {"file": "weights.pt", "custom_load": False}}
    monkeypatch.setattr(timm, "create_model", lambda *names, **options: create(*names, **options, **local))
    network, _ = open_model(f"timm:{name}").build((3, 32, 32), 1000)
    assert network(torch.rand(2, 3, 32, 32)).shape == (2, 1000)
    assert network.head.weight.equal(torch.load("weights.pt")["head.weight"])
