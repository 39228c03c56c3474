"""Named sets of training settings, which flags override."""

import csv
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from bench.data.headers import dataset_name, is_table
from bench.errors import UsageError
from bench.wording import guess_or_choices

Settings = dict[str, Any]

_RAPID: Settings = {
    "inner": "quick",
    "optimizer": "muon",
    "momentum": 0.8,
    "weight_decay": 0.15,
    "schedule": "linear",
    "warmup": 0.1,
    "epochs": 3,
}
_RAPID_ON_A_CPU: Settings = {"arch": "rapid-cnn", "augment": "light", "batch_size": 64}
# Whoever asks for one epoch wants it soon. Each image is seen once, so mirroring it would gain nothing.
_RAPID_IN_ONE_EPOCH: Settings = {"arch": "patch-cnn", "augment": "none", "lr": 0.04, "weight_decay": 0.1}
_RAPID_ON_A_GPU: Settings = {"arch": "preact-resnet18-silu", "batch_size": 512, "epochs": 12}
_FINE_TUNE: Settings = {
    "augment": "resized-crop,flip",
    "optimizer": "adamw",
    "lr": 1e-3,
    "backbone_lr_ratio": 0.1,
    "init_head": "probe",
    "weight_decay": 0.05,
    "schedule": "cosine",
    "warmup": 0.1,
    "epochs": 10,
    "batch_size": 32,
}
# A preset's rate, say, suits only the preset's optimiser. If the user changes a key here, its dependants are dropped.
_DEPENDANTS = {"optimizer": ("lr", "momentum", "weight_decay"), "val_size": ("val_share",)}


def preset_settings(name: str, given: Mapping[str, Any]) -> Settings:
    """Give the settings that the preset adds to those that are `given`."""
    presets: dict[str, Settings] = {"none": {}, "rapid": _RAPID, "fine-tune": _FINE_TUNE, **paper_presets()}
    name = name.strip().lower().replace("_", "-").replace("finetune", "fine-tune")
    if name not in presets:
        raise UsageError(f"There is no preset {name!r}. {guess_or_choices(name, presets)}")
    chosen = dict(presets[name])
    if name == "rapid":
        chosen |= _RAPID_ON_A_GPU if _on_a_gpu(given.get("device")) else _RAPID_ON_A_CPU
        if chosen["arch"] == "rapid-cnn" and _is_one_epoch_of_our_network(given):
            chosen |= _RAPID_IN_ONE_EPOCH
        if "init" in given:
            del chosen["arch"]
    if name in ("rapid", "fine-tune") and is_table(str(given.get("data"))):
        chosen = {key: value for key, value in chosen.items() if key not in ("arch", "augment")}  # They need images.
    if name == "fine-tune" and dataset_name(str(given.get("data"))) in ("digits", "mnist", "svhn"):
        chosen["augment"] = "resized-crop"  # A mirrored digit is no digit.
    for setting, dependants in _DEPENDANTS.items():
        if setting in given and setting in chosen and str(given[setting]).strip().lower() != str(chosen[setting]):
            chosen = {key: value for key, value in chosen.items() if key not in dependants}
    return {key: value for key, value in chosen.items() if key not in given}


def _is_one_epoch_of_our_network(given: Mapping[str, Any]) -> bool:
    has_other_network = "init" in given or given.get("arch", "patch-cnn") != "patch-cnn"
    return str(given.get("epochs")).strip() == "1" and not has_other_network and not is_table(str(given.get("data")))


def _on_a_gpu(device: str | None) -> bool:
    if device:
        return device.lower().startswith("cuda")
    import torch

    return torch.cuda.is_available()


# Marullo, Tiezzi, Gori and Melacci (AAAI 2022): the best settings of the supplement's Tables 3 and 4, and the rest of
# each run from the command lines in sailab-code/friendly-training.
_TABLES = {"ft": "friendly.csv", "nft": "neural-friendly.csv"}
_SETTING_OF_COLUMN = {
    "arch": "arch",
    "ratio": "ft_ratio",
    "first_steps": "ft_steps",
    "input_rate": "ft_rate",
    "confidence": "ft_confidence",
    "classifier_rate": "lr",
    "simplifier_rate": "nft_rate",
    "eta_max": "nft_eta",
    "filters": "nft_filters",
    "blocks": "nft_blocks",
}
_ADAM: Settings = {"optimizer": "adam", "schedule": "constant", "weight_decay": 1e-4}
_SMALL_NETWORK = _ADAM | {"batch_size": 32, "epochs": 200, "augment": "none"}
_RESNET: dict[str, Settings] = {
    "ft": _ADAM | {"epochs": 250},
    "nft": {"optimizer": "sgd", "schedule": "delayed-cosine", "epochs": 250},
}
_BY_DATA: dict[str, Settings] = {
    "cifar10": {"val_size": 10_000},
    "cifar10-n10": {"val_size": 10_000, "data": "cifar10", "label_noise": 0.1},
    "imdb": {"val_size": 5000, "epochs": 30},
    "wines": {"val_size": 30_000, "epochs": 30},
}
_SEES_LABELS = {
    "fc-a": ("mn-back", "mn-rot-back"),
    "fc-b": ("imdb", "wines"),
    "cnn-a": ("rectangles", "convex"),
    "cnn-b": ("mn-back", "mn-rot-back"),
}


def paper_presets() -> dict[str, Settings]:
    """Give the published runs of Friendly Training, by names such as ft/cnn-a/convex."""
    presets = {}
    for method, table in _TABLES.items():
        for row in csv.DictReader((files(__package__) / "presets" / table).read_text().splitlines()):
            data, arch = row.pop("dataset"), row["arch"]
            settings: Settings = {
                "method": method,
                "data": data,
                "eps": 0,
                "seed": 2,
                "val_size": 2000,
                "val_share": 0.4,  # No published run reaches this limit, which is for a smaller copy of the data.
            }
            settings |= {_SETTING_OF_COLUMN[column]: value for column, value in row.items() if value}
            settings |= (_RESNET[method] if arch == "resnet18" else _SMALL_NETWORK) | _BY_DATA.get(data, {})
            if method == "nft":
                settings["nft_eta"] = 2 * float(settings["nft_eta"])  # The authors' code adds that term twice.
                settings |= {"nft_weight_decay": 1e-4, "nft_labels": data in _SEES_LABELS.get(arch, ())}
            presets[f"{method}/{arch}/{data}"] = settings
    return presets
