import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from bench.cli.main import main
from bench.data.loading import load_dataset
from bench.errors import UsageError
from bench.methods import METHODS
from bench.models.sources import open_model
from bench.records.run import Run
from bench.training import loop
from bench.training.feed import Feed
from bench.training.flow import train
from bench.training.settings import train_settings
from bench.training.step import Stepper
from tests.training.helpers import QUICK, QUICK_FLAGS, interrupt, weights, without_times
from tests.training.oracles import flat


def accuracy(checkpoint, split):
    network = open_model(str(checkpoint)).build(split.shape, 10)[0].eval()
    return 100 * (network(split.inputs(torch.arange(len(split)))).argmax(1) == split.labels).double().mean().item()


def test_the_command_fills_the_run_folder(tmp_path, capsys):
    assert main(["train", *QUICK_FLAGS, "--outer", "engm-fast", "--out", str(tmp_path), "--json"]) == 0
    printed, run = capsys.readouterr(), Run(tmp_path)
    assert json.loads(printed.out)["history"] == run.history()
    assert "epoch 2/2" in printed.err
    assert {path.name for path in tmp_path.glob("[!.]*")} == {
        *("config.json", "history.jsonl", "curves.png", "curves.pdf", "gradients.png", "gradients.pdf"),
        *("best.safetensors", "last.safetensors", "resume.safetensors"),
    }
    assert set(run.history()[0]) == {
        *(
            "epoch",
            "lr",
            "loss",
            "eligible",
            "val_clean",
            "val_robust",
            "val_one_step",
            "passes",
            "seconds",
            "fit_correlation",
        ),
        *("norm_p10", "norm_median", "norm_p90", "clipped_share", "mean_weight", "gradient_variance"),
    }
    assert all(Image.open(tmp_path / name).width > 1000 for name in ("curves.png", "gradients.png"))


@pytest.mark.parametrize("eps", ["0", "0.1"])
def test_no_robust_accuracy_is_printed_or_stored_without_an_attack(tmp_path, capsys, no_plots, eps):
    assert main(["train", *QUICK_FLAGS, "--epochs", "1", "--eps", eps, "--out", str(tmp_path)]) == 0
    assert ["PGD-10" in text for text in capsys.readouterr()] == [eps != "0"] * 2
    assert ("val_robust" in Run(tmp_path).history()[0]) == (eps != "0")


@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_digits(tmp_path, no_plots, method):
    """A sixth of the twelve epochs that each is promised to need at most."""
    train(tmp_path, method=method, epochs=2, schedule="constant", device="cpu")
    assert accuracy(tmp_path / "last.safetensors", load_dataset("digits").test) >= 80


def test_one_seed_gives_every_method_the_same_weights_and_batches(tmp_path, monkeypatch, no_plots):
    original, seen = Stepper.__call__, []

    def watch(self, x, y, update, generator):
        seen[-1] += [x, y] if update else [flat(self.model.parameters()), x, y]
        return original(self, x, y, update, generator)

    monkeypatch.setattr(Stepper, "__call__", watch)
    variants = [{"method": "natural"}, {"method": "nft", "outer": "engm"}, {"method": "mart-awp", "norm": "linf"}]
    for index, given in enumerate([*variants, {"seed": 1}]):
        seen.append([])
        train(tmp_path / str(index), **QUICK | given, augment="crop")
    assert torch.equal(flat(seen[0]), flat(seen[1]))
    assert torch.equal(flat(seen[0]), flat(seen[2]))
    assert not any(map(torch.equal, seen[0], seen[3]))


def test_the_callers_random_state_is_left_alone(tmp_path, no_plots):
    before = torch.get_rng_state()
    train(tmp_path, **QUICK)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_best_checkpoint_is_the_most_robust_epochs(tmp_path, monkeypatch, no_plots):
    scores, states = iter([(99, 10), (60, 30), (50, 30), (99, 20)]), []

    def validate(stepper, *_):
        states.append(stepper.model.network[0].weight.detach().clone())
        return dict(zip(["val_clean", "val_robust"], next(scores), strict=True))

    monkeypatch.setattr(loop, "validate", validate)
    assert train(tmp_path, **QUICK | {"epochs": 4}).best_epoch == 2
    assert torch.equal(weights(tmp_path, "best")["0.weight"], states[1])
    assert torch.equal(weights(tmp_path, "last")["0.weight"], states[3])


def test_the_test_set_plays_no_part(tmp_path, no_plots):
    digits, histories = load_dataset("digits").train, []
    given = QUICK | {"arch": "small-cnn"}
    x, y = digits.inputs(torch.arange(90)).numpy(), digits.labels[:90].numpy()
    for name, test in [("with", {"x_test": 1 - x, "y_test": y[::-1]}), ("without", {})]:
        np.savez(tmp_path / f"{name}.npz", x_train=x, y_train=y, **test)
        histories.append(without_times(train(tmp_path / name, **given, data=tmp_path / f"{name}.npz").history))
    assert histories[0] == histories[1]


def test_the_average_follows_its_formula_and_is_what_is_saved_and_scored(tmp_path, monkeypatch, no_plots):
    original, average = Stepper.__call__, {}

    def follow(self, x, y, update, generator):
        live = {name: value for name, value in self.model.network.state_dict().items() if value.is_floating_point()}
        average.update({} if update else {name: value.clone() for name, value in live.items()})
        observed, decay = original(self, x, y, update, generator), min(0.55, (1 + update) / (10 + update))
        average.update({name: decay * average[name] + (1 - decay) * value for name, value in live.items()})
        return observed

    given = QUICK | {"train_size": 400, "val_size": 150, "schedule": "constant"}
    without = train(tmp_path / "without", **given).history[-1]
    monkeypatch.setattr(Stepper, "__call__", follow)
    entry = train(tmp_path / "run", **given, ema=0.55).history[-1]
    torch.testing.assert_close({name: weights(tmp_path / "run")[name] for name in average}, average)
    torch.testing.assert_close(weights(tmp_path / "run", "last-live"), weights(tmp_path / "without"), rtol=0, atol=0)
    held_out = Feed(train_settings(given), torch.device("cpu")).validation
    assert entry["val_clean"] == pytest.approx(accuracy(tmp_path / "run/last.safetensors", held_out))
    assert (entry["live_val_clean"], entry["live_val_robust"]) == (without["val_clean"], without["val_robust"])
    assert (entry["val_clean"], entry["val_robust"]) != (without["val_clean"], without["val_robust"])


@pytest.mark.parametrize("source", ["first", "first/best.safetensors", "outside.pt"])
def test_fine_tuning_starts_from_the_checkpoint(tmp_path, monkeypatch, no_plots, source):
    train(tmp_path / "first", **QUICK, normalize="half")
    stored, given, started = weights(tmp_path / "first", "best"), {"init": tmp_path / source}, []
    if source == "outside.pt":
        torch.save({"state_dict": stored}, tmp_path / source)
        with pytest.raises(UsageError, match="Pass --normalize"):
            train(tmp_path / "second", **QUICK | given, arch="small-cnn")
        given |= {"arch": "small-cnn", "normalize": "half"}
    interrupt(monkeypatch, 0, lambda stepper: started.append(stepper.model.network[0].weight.detach().clone()))
    train(tmp_path / "second", **QUICK | given, method="trades", seed=3)
    assert torch.equal(started[0], stored["0.weight"])
    card = open_model(str(tmp_path / "second/last.safetensors")).card
    assert (card.arch, card.normalization.std) == ("small-cnn", (0.5,))


def test_tensorboard_holds_the_history(tmp_path, no_plots):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    history = train(tmp_path, **QUICK, tensorboard=True).history
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert {event.step: event.value for event in logged} == pytest.approx({e["epoch"]: e["loss"] for e in history})


def test_a_silu_network_trains_and_loads_as_one(tmp_path, no_plots):
    train(tmp_path, **QUICK, arch="wrn-10-1-silu", outer="engm", schedule="one-cycle")
    network = open_model(str(tmp_path / "best.safetensors")).build((1, 8, 8), 10)[0]
    kinds = {type(layer) for layer in network.modules()}
    assert torch.nn.SiLU in kinds
    assert torch.nn.ReLU not in kinds


@pytest.mark.parametrize(
    ("preset", "features", "simplifier"),
    [("ft/fc-a/convex", 784, None), ("nft/fc-a/convex", 784, "stem"), ("nft/fc-b/wines", 30, "0.weight")],
)
def test_presets_learn_from_amat_images_and_flat_vectors(tmp_path, no_plots, preset, features, simplifier):
    y = np.arange(120) % 2
    x = np.random.default_rng(0).random((120, features)) / 2 + np.equal.outer(y, np.arange(features) % 2) / 2
    np.savetxt(tmp_path / "shapes_train.amat", np.c_[x, y], "%.3f")
    smaller = {"arch": "fc-a", "epochs": 3, "lr": 0.01, "ft_steps": 5, "nft_filters": 2, "device": "cpu"}
    history = train(tmp_path / "run", preset=preset, data=tmp_path / "shapes_train.amat", **smaller).history
    assert history[-1]["val_clean"] == 100
    if simplifier:
        assert any(f"simplifier/body.{simplifier}" in key for key in load_file(tmp_path / "run/resume.safetensors"))
