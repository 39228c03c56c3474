"""Which folder holds which cell."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bench.errors import UsageError
from bench.runs import Run
from bench.settings import flag, spelled
from bench.training.settings import CIRCUMSTANCES, TrainSettings, train_settings

_IN_EVERY_NAME = ("data", "method", "outer", "norm", "seed")
_LONGEST_WORD, _LONGEST_RECIPE = 40, 120


def fingerprint(settings: TrainSettings) -> str:
    return hashlib.sha256(json.dumps(settings.identity(), sort_keys=True).encode()).hexdigest()


def readable_name(settings: TrainSettings, axes: Mapping[str, Any]) -> str:
    """The usual name of a run, with the cell's other `axes` before the seed."""
    words = [Path(settings.data).stem, settings.method.rpartition(":")[2], settings.outer, settings.norm]
    for name in sorted(axes.keys() - {*_IN_EVERY_NAME, *CIRCUMSTANCES}):
        value = getattr(settings, name, axes[name])
        if isinstance(value, str | bool):
            words.append(f"{name}_{str(value)[-_LONGEST_WORD:]}")
        elif value is not None:
            words.append(name + spelled(value).removesuffix(".0"))
    safe = [re.sub(r"[^\w.-]+", "_", word.lower()).strip("._-") or "data" for word in words]
    return "-".join(safe).encode()[:_LONGEST_RECIPE].decode(errors="ignore") + f"-seed{settings.seed}"


def assign_folders(out: Path, names: Mapping[str, str]) -> dict[str, Path]:
    """By fingerprint. A run that has begun keeps its folder, whatever the grid would call it now."""
    begun = {fingerprint(_stored(path.parent)): path.parent for path in sorted(out.glob("*/config.json"))}
    folders = {key: begun[key] for key in names if key in begun}
    taken = set(folders.values())
    for key, name in names.items():
        if key not in folders:
            folders[key] = out / (f"{name}-{key[:8]}" if out / name in taken else name)
            taken.add(folders[key])
    return folders


def refuse_other_run(folder: Path, settings: TrainSettings) -> None:
    if not Run(folder).config_path.exists():
        return
    before = _stored(folder).identity()
    differences = [
        f"{flag(name)} is {spelled(before[name])} there and {spelled(value)} here"
        for name, value in settings.identity().items()
        if before[name] != value and name not in ("data", "extra_data")  # training compares these by content
    ]
    if differences:
        raise UsageError(f"{folder} holds another run: {'; '.join(differences)}. Choose another --out.")


def _stored(folder: Path) -> TrainSettings:
    return train_settings(Run(folder).config()["settings"])
