import csv
import shlex

import pytest

from bench.cli.main import main
from bench.errors import UsageError
from bench.methods import METHODS
from bench.records.identity import defining
from bench.records.run import Run
from bench.training.presets import paper_presets
from bench.training.settings import train_settings
from tests.training.helpers import QUICK_FLAGS

TOML = 'method = "trades"\nouter = "engm"\nnorm = "linf"\neps = "4/255"\nbatch_size = 64\n'


def test_the_defaults_are_the_usual_recipe():
    s = train_settings({"data": "cifar10", "outer": "engm"})
    assert (s.method, s.arch, s.epochs, s.batch_size, s.alpha) == ("at", "preact-resnet18", 200, 128, 5)
    assert (s.lr, s.momentum, s.weight_decay, s.schedule) == (0.1, 0.9, 5e-4, "step")
    assert (s.norm, s.eps, s.step, s.steps) == ("l2", 128 / 255, 15 / 255, 10)


@pytest.mark.parametrize(
    "content",
    [
        TOML.encode(),
        TOML.replace("\n", "\r\n").encode("utf-8-sig"),
        b'# mine\nMethod="TRADES"\nOUTER=\'Engm\'\nNorm="Linf"\nEps=0.01568627450980392\nBatch-Size="64"',
    ],
)
def test_a_config_file_as_users_save_it(tmp_path, content):
    (tmp_path / "run.toml").write_bytes(content)
    s = train_settings({"config": tmp_path / "run.toml"})
    assert (s.method, s.outer, s.norm, s.batch_size) == ("trades", "engm", "linf", 64)
    assert (s.eps, s.step) == pytest.approx((4 / 255, 1 / 255))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("epoch = 3", "Did you mean epochs?"),
        ('method = "trade"', "Did you mean trades?"),
        ("eps = 8/255", "need quotes"),
        ('norm = "inf"\neps = 8', "did you mean 8/255?"),
        ("epochs = 2.5", "whole number"),
        ("lr = 1\nLR = 2", "given twice"),
        ("[train]\nepochs = 3", "stand at the top level"),
        ('method = "mine.py"', "as in mine.py:my_loss"),
        ("", "holds no settings"),
        ("nft_blocks = 3", "must be even"),
        ('preset = "ft/cnn-b/cifar"', "Did you mean ft/cnn-b/cifar10?"),
    ],
)
def test_a_mistake_in_it_exits_with_one_line_and_leaves_no_folder(tmp_path, capsys, line, message):
    (tmp_path / "run.toml").write_text(line)
    assert main(["train", "--config", str(tmp_path / "run.toml"), "--out", str(tmp_path / "run")]) == 2
    (printed,) = capsys.readouterr().err.splitlines()
    assert message in printed
    assert not (tmp_path / "run").exists()


def test_flags_win_over_the_file_and_the_file_over_a_preset(tmp_path):
    (tmp_path / "run.toml").write_text('preset = "FT/CNN-B/CIFAR10"\nepochs = 7\nseed = 8')
    s = train_settings({"config": tmp_path / "run.toml", "seed": 0})
    assert (s.arch, s.epochs, s.seed) == ("cnn-b", 7, 0)


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        (["--alpha", "2", "--kl-weight", "3"], "no use for --alpha, --kl-weight."),
        (["--alpha", "2", "--outer", "engm", "--ema", "0", "--awp-gamma", "0"], None),
    ],
)
def test_a_flag_that_would_change_nothing_draws_a_warning(tmp_path, capsys, no_plots, flags, warning):
    assert main(["train", "--train-size", "80", "--epochs", "1", *flags, "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().err
    assert warning in printed if warning else "Warning" not in printed


def test_the_file_may_name_the_folder(tmp_path, monkeypatch, no_plots):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.toml").write_text('Out = "named"')
    assert main(["train", "--config", "run.toml", *QUICK_FLAGS]) == 0
    assert main(["train", "--config", "run.toml", *QUICK_FLAGS, "--out", "flag"]) == 0
    assert len(Run(tmp_path / "named").history()) == len(Run(tmp_path / "flag").history()) == 2


@pytest.mark.parametrize(
    "given",
    [
        *({"method": method} for method in METHODS),
        {"method": "awp", "awp_gamma": 0, "outer": "engm", "alpha": "inf", "norm": "linf", "eps": "4/255"},
        {"method": "nft", "nft_labels": True, "optimizer": "adam", "lr": 0.1, "data": "my data.npz", "step": 0.2},
        {"init": "a.pt", "ema": 0.99, "extra_data": "b.npz", "diagnostics": True, "weight_decay": 0},
        {"preset": "nft/resnet18/cifar10-n10"},
        {"preset": "rapid", "augment": "cutmix,flip", "eps_warmup": 0.2, "freeze": "1,0"},
        {"norm": "linf,l2", "eps": "4/255,1"},
        {"data": "mnist", "eps": "128/255"},
        {"init": "timm:resnet18", "warmup": 0},
        {"init": "timm:resnet18", "preset": "none"},
    ],
)
def test_the_recorded_command_and_settings_give_the_same_run(monkeypatch, tmp_path, given):
    monkeypatch.chdir(tmp_path)
    for name in ("my data.npz", "a.pt", "b.npz"):
        (tmp_path / name).touch()
    settings, parsed = train_settings(given), []

    def record(out, progress, **flags):
        parsed.append(train_settings(flags))
        raise KeyboardInterrupt

    monkeypatch.setattr("bench.training.flow.train", record)
    main(shlex.split(settings.command())[1:])
    assert parsed == [settings] == [train_settings(defining(settings))]


@pytest.mark.parametrize(("method", "table"), [("ft", "friendly.csv"), ("nft", "neural-friendly.csv")])
def test_every_published_row_is_a_preset(shared, method, table):
    rows = list(csv.DictReader((shared / "published" / table).read_text().splitlines()))
    assert len(rows) == sum(name.startswith(f"{method}/") for name in paper_presets()) == 24
    for row in rows:
        s = train_settings({"preset": f"{method}/{row['arch']}/{row['dataset']}"})
        assert (s.method, s.arch, s.eps, s.ft_ratio) == (method, row["arch"], 0, float(row["ratio"]))
        assert (s.data, s.label_noise) == (("cifar10", 0.1) if "n10" in row["dataset"] else (row["dataset"], 0))
        data, resnet = row["dataset"], s.arch == "resnet18"
        recipe = (
            ("adam", 1e-4, "constant", 1e-4) if not resnet or method == "ft" else ("sgd", 0.1, "delayed-cosine", 5e-4)
        )
        assert (s.optimizer, s.lr, s.schedule, s.weight_decay) == recipe
        assert (s.batch_size, s.epochs) == ((128, 250) if resnet else (32, 30 if data in ("wines", "imdb") else 200))
        assert s.held_out(100_000) == {"cifa": 10_000, "imdb": 5000, "wine": 30_000}.get(data[:4], 2000)
        assert s.nft_weight_decay == (1e-4 if method == "nft" else None)
        if method == "ft":
            found = {"first_steps": s.ft_steps, "input_rate": s.ft_rate, "confidence": s.ft_confidence}
        else:
            found = {"simplifier_rate": s.nft_rate, "eta_max": s.nft_eta / 2}
            found |= {"filters": s.nft_filters, "blocks": s.nft_blocks} if row["filters"] else {}
        assert found == {column: float(row[column]) for column in found}


def test_the_simplifier_sees_labels_in_the_eight_runs_where_the_authors_did():
    seeing = {name.removeprefix("nft/") for name, preset in paper_presets().items() if preset.get("nft_labels")}
    assert seeing == {
        *("fc-a/mn-back", "fc-a/mn-rot-back", "fc-b/imdb", "fc-b/wines"),
        *("cnn-a/rectangles", "cnn-a/convex", "cnn-b/mn-back", "cnn-b/mn-rot-back"),
    }


@pytest.mark.parametrize(
    ("given", "radii"),
    [
        ({}, [128 / 255]),
        ({"data": "cifar10", "norm": "linf"}, [8 / 255]),
        ({"data": "mnist", "norm": "linf,l2"}, [2, 0.3]),
        ({"norm": ["linf", "l2"], "eps": "4/255, 1"}, [1, 4 / 255]),
    ],
)
def test_each_norms_radius_follows_the_data_unless_it_is_given(given, radii):
    assert [threat.eps for threat in train_settings(given).threats()] == pytest.approx(radii)


@pytest.mark.parametrize("given", [{"eps": 0.1}, {"eps": "0.5,0"}, {"step": 0.1}, {"norm": "l2,L2"}])
def test_several_norms_refuse_what_cannot_be_matched_to_each(given):
    with pytest.raises(UsageError, match="each norm"):
        train_settings({"norm": "l2,linf"} | given)


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("Flip, Crop", "crop-flip"),
        (["cutmix", "crop_flip"], "crop,flip,cutmix"),
        ("a.py:f:k=[1,2],p=0.5,flip", ("flip", "a.py:f:k=[1,2],p=0.5")),
        ("a.py:f", "a.py:f"),
    ],
)
def test_augmentations_have_one_spelling(typed, stored):
    assert train_settings({"augment": typed}).augment == stored == train_settings({"augment": stored}).augment


def test_a_pretrained_start_is_fine_tuned_and_another_optimiser_gets_its_own_rate():
    tuned, other = (train_settings({"init": "timm:resnet18", "optimizer": name}) for name in (None, "sgd"))
    assert (tuned.optimizer, tuned.augment, tuned.warmup) == ("adamw", "resized-crop,flip", 0.1)
    assert (other.lr, other.weight_decay, other.warmup) == (0.1, 5e-4, 0.1)
    assert train_settings({"init": "mine.pt"}).optimizer == "sgd"


def test_the_rapid_preset_chooses_the_network_by_the_device_unless_one_is_named():
    named = [{"device": "cpu"}, {"device": "cuda:1"}, {"arch": "fc-a"}, {"init": "mine.pt"}]
    small, large, *others = (train_settings({"preset": "rapid"} | given).arch for given in named)
    assert small.startswith("rapid-cnn") and large != small and others == ["fc-a", None]
