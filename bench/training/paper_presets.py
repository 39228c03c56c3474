"""The best settings of Marullo, Tiezzi, Gori and Melacci (AAAI 2022, supplement, Tables 3 and 4), by name."""

import csv
from importlib.resources import files
from typing import Any

from bench.errors import UsageError
from bench.wording import guess_or_choices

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
_SMALL_RECIPE = {"optimizer": "adam", "schedule": "constant", "batch_size": 32, "weight_decay": 0, "augment": "none"}
_RESNET_RECIPE = {"optimizer": "sgd", "schedule": "cosine", "lr": 0.1, "epochs": 250}
_NOISY_DATA = {"cifar10-n10": {"data": "cifar10", "label_noise": 0.1}}


def paper_presets() -> dict[str, dict[str, Any]]:
    presets = {}
    for method, table in _TABLES.items():
        for row in csv.DictReader((files(__package__) / "presets" / table).read_text().splitlines()):
            data = row.pop("dataset")
            settings: dict[str, Any] = {_SETTING_OF_COLUMN[column]: value for column, value in row.items() if value}
            if "nft_eta" in settings:
                settings["nft_eta"] = 2 * float(settings["nft_eta"])  # the authors' code adds that term twice
            recipe = _RESNET_RECIPE if row["arch"] == "resnet18" else _SMALL_RECIPE
            settings |= {"method": method, "eps": 0, "seed": 2, **recipe, **_NOISY_DATA.get(data, {"data": data})}
            presets[f"{method}/{row['arch']}/{data}"] = settings
    return presets


def paper_preset(name: str) -> dict[str, Any]:
    presets = paper_presets()
    if name.lower() not in presets:
        raise UsageError(f"There is no preset {name!r}. {guess_or_choices(name.lower(), presets)}")
    return presets[name.lower()]
