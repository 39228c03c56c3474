"""The RobustBench model zoo, through the robustbench package."""

import contextlib
import importlib
import importlib.util
import io
import os
import pickle
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from bench.errors import ModelError
from bench.models.image_format import ImageFormat
from bench.models.libraries import imagenet_names, reconnect_hub
from bench.models.model_source import ModelSource
from bench.models.normalization import NONE
from bench.models.weight_files import check_is_checkpoint, explain_load_failure, plain_data_allowed
from bench.wording import cause, did_you_mean, dimensions, listing

_CLASSES = {"cifar10": 10, "cifar100": 100, "imagenet": 1000}
_CIFAR = ImageFormat((3, 32, 32), 1.0, "bilinear")
_PREPROCESSING = {
    "Res256Crop224": ImageFormat((3, 224, 224), 0.875, "bilinear"),
    "BicubicRes256Crop224": ImageFormat((3, 224, 224), 0.875, "bicubic"),
    "Res224": ImageFormat((3, 224, 224), 1.0, "bilinear", "squash"),
    "Crop288": ImageFormat((3, 288, 288), 1.0, "bilinear", "crop"),
}


class _Entry(NamedTuple):
    dataset: str
    threat: str
    name: str
    preprocessing: str | None

    def __str__(self) -> str:
        return f"{self.dataset}/{self.threat}/{self.name}"

    @property
    def image_format(self) -> ImageFormat:
        """Give the zoo's resizing. An entry that the zoo has registered with timm follows timm's configuration."""
        import timm

        if self.dataset != "imagenet":
            return _CIFAR
        registered = f"{self.name}_{self.dataset}_{self.threat}".lower().replace("-", "_")
        if timm.is_model(registered):
            config = timm.models.get_pretrained_cfg(registered)
            return ImageFormat(config.input_size, config.crop_pct, config.interpolation)
        return _PREPROCESSING[self.preprocessing or "Res256Crop224"]


def cache_folder() -> Path:
    return Path(os.environ.get("BENCH_ROBUSTBENCH_DIR") or "~/.cache/bench/robustbench").expanduser()


def open_zoo_model(name: str, norm: str | None, dataset: str | None, trust_pickle: bool) -> ModelSource:
    """Open the model that `name` is. It may be given in full, as DATASET/THREAT/NAME."""
    entries = _matching_entries(name, norm, dataset)
    first = entries[0]

    def load(shape: tuple[int, ...], classes: int, images: object) -> tuple[nn.Module, str]:
        # Where the data's name did not tell the data sets apart, its images and labels do.
        fitting = [entry for entry in entries if entry.image_format.size == shape]
        if not fitting:
            sizes = " or ".join(f"{dimensions(entry.image_format.size)} (robustbench:{entry})" for entry in entries)
            raise ModelError(f"{first.name} takes images of {sizes}, but the data's are {dimensions(shape)}.")
        entry = next((entry for entry in fitting if _CLASSES[entry.dataset] >= classes), fitting[-1])
        return _load(entry, trust_pickle), f"robustbench:{entry}"

    formats = {entry.image_format for entry in entries}
    if len(entries) == 1:
        notice = f"Using the zoo's {first}."
    else:
        notice = f"Using the zoo's {' or '.join(map(str, entries))}, by the data."
    return ModelSource(
        first.name,
        load,
        normalization=NONE,  # The zoo's networks normalise inside.
        image_format=formats.pop() if len(formats) == 1 else None,
        norm=first.threat.lower() if first.threat in ("L2", "Linf") else None,
        notices=[notice],
        class_names=imagenet_names() if all(entry.dataset == "imagenet" for entry in entries) else None,
    )


class _Absent(ModuleType):
    """Lets `from module import name` succeed."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)


def import_robustbench() -> Any:
    """Import the package, with stand-ins for two modules that are usually absent and that its zoo does not use."""
    if importlib.util.find_spec("robustbench") is None:
        raise ModelError('The zoo needs the robustbench extra: run `pip install ".[robustbench]"` in a clone of bench.')
    unused = ("pkg_resources", "autoattack", "autoattack.state")
    absent = [name for name in unused if importlib.util.find_spec(name.partition(".")[0]) is None]
    sys.modules.update({name: _Absent(name) for name in absent})
    try:
        return importlib.import_module("robustbench")
    finally:
        for name in absent:
            del sys.modules[name]


def _matching_entries(name: str, norm: str | None, dataset: str | None) -> list[_Entry]:
    """List the zoo's entries of that name. The data's name and the norm narrow them down where they can."""
    zoo = [
        _Entry(data.value, threat.value, listed, details.get("preprocessing"))
        for data, threats in import_robustbench().model_zoo.model_dicts.items()
        for threat, models in threats.items()
        for listed, details in models.items()
    ]
    entries = [entry for entry in zoo if name.lower() in (entry.name.lower(), str(entry).lower())]
    if not entries:
        hint = did_you_mean(name, [str(entry) if "/" in name else entry.name for entry in zoo])
        raise ModelError(f"The RobustBench zoo has no model '{name}'.{hint}")
    named = re.search("cifar100|cifar10|imagenet", re.sub("[-_ ]", "", dataset or "").lower())
    entries = [entry for entry in entries if named and entry.dataset == named[0]] or entries
    entries = [entry for entry in entries if entry.threat.lower() == norm] or entries
    entries = [entry for entry in entries if entry.threat in ("L2", "Linf")] or entries
    if len({entry.threat for entry in entries}) > 1:
        raise ModelError(f"The zoo lists {listing([str(entry) for entry in entries])}: pass --norm or the full name.")
    return entries


@contextlib.contextmanager
def _unpickling(trusted: bool) -> Iterator[None]:
    """Decide whether torch.load may unpickle. The package passes it no option, so an environment variable must."""
    name = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
    before = os.environ.get(name)
    os.environ[name] = "1" if trusted else "0"
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before


def _load(entry: _Entry, trust_pickle: bool) -> nn.Module:
    path = cache_folder() / f"{entry}.pt"
    for cached in path.parent.glob(f"{path.name}*"):  # An ensemble has one file for each member.
        check_is_checkpoint(cached)
    reconnect_hub()  # Some entries are pretrained timm models.
    try:
        with _unpickling(trust_pickle), plain_data_allowed(), contextlib.redirect_stdout(io.StringIO()):
            network: nn.Module = import_robustbench().load_model(
                entry.name, cache_folder(), entry.dataset, entry.threat
            )
    except pickle.UnpicklingError as error:
        check_is_checkpoint(path)
        raise explain_load_failure(error, str(path)) from error
    except Exception as error:
        raise ModelError(
            f"robustbench could not load {entry} ({cause(error)}). Its weights belong in {path}."
        ) from error
    return network
