"""Opening a model: a checkpoint file, `timm:NAME` or `robustbench:NAME`."""

import math
import re
from pathlib import Path

from torch import nn

from bench.errors import ModelError
from bench.wording import dimensions, listing

from .checkpoint import Card
from .containers import Weights, find_weights
from .model_source import ImageFormat, ModelSource
from .normalization import NONE, Normalization
from .recognition import assumptions, recognise
from .registry import build_network, build_user_network, is_user_code
from .state_dicts import load_weights, split_normalization, statistics_keys, stored_classes, without_attacker
from .timm_models import pretrained_timm_network
from .weight_files import read_file
from .zoo import open_zoo_model

__all__ = ["ImageFormat", "ModelSource", "open_model"]


def open_model(
    source: str,
    *,
    arch: str | None = None,
    key: str | None = None,
    trust_pickle: bool = False,
    norm: str | None = None,
    dataset: str | None = None,
) -> ModelSource:
    """`norm` and `dataset` only tell apart names that the RobustBench zoo lists more than once."""
    hub, colon, name = source.partition(":")
    if not colon or hub.lower() not in ("timm", "robustbench"):
        return _open_file(Path(source).expanduser(), arch, key, trust_pickle)
    if arch or key:
        raise ModelError(f"--arch and --key are for checkpoint files; {source} brings its own network.")
    return _open_timm(name) if hub.lower() == "timm" else open_zoo_model(name, norm, dataset, trust_pickle)


def _open_timm(name: str) -> ModelSource:
    network, config = pretrained_timm_network(name)
    image_format = ImageFormat.from_timm(config)
    size = image_format.size

    def load(shape: tuple[int, ...], classes: int) -> tuple[nn.Module, str]:
        if len(shape) != 3 or shape[0] != size[0] or (config["fixed_input_size"] and shape != size):
            raise ModelError(f"{name} takes images of {dimensions(size)}, but the data's are {dimensions(shape)}.")
        return network, f"timm:{name}"

    normalization = Normalization(config["mean"], config["std"])
    return ModelSource(_folder_name(name), load, normalization=normalization, image_format=image_format)


def _open_file(path: Path, arch: str | None, key: str | None, trust_pickle: bool) -> ModelSource:
    content, card = read_file(path, trust_pickle)
    if card and key is None:
        return _open_ours(path, content, card, arch)
    found, notices = find_weights(content, key, str(path))
    if not isinstance(found, nn.Module):
        return _open_weights(path, found, arch, notices)
    if arch:
        return _open_weights(path, found.state_dict(), arch, notices)
    whole = found.module if isinstance(found, nn.DataParallel) else found
    return ModelSource(_folder_name(path.stem), lambda shape, classes: (whole, type(whole).__name__), notices=notices)


def _open_ours(path: Path, weights: Weights, card: Card, arch: str | None) -> ModelSource:
    def load(shape: tuple[int, ...], classes: int) -> tuple[nn.Module, str]:
        if math.prod(shape) != math.prod(card.shape):
            trained, given = dimensions(card.shape), dimensions(shape)
            raise ModelError(f"{path} was trained on inputs of {trained}, but the data's are {given}.")
        return _filled(arch or card.arch, card.shape, card.classes, weights, path)

    runs_code = not arch and is_user_code(card.arch)
    notices = [f"{path.name} names its own code: running {card.arch} (--arch overrides it)."] if runs_code else []
    return ModelSource(_folder_name(path.stem), load, card, card.normalization, notices=notices)


def _open_weights(path: Path, stored: Weights, arch: str | None, notices: list[str]) -> ModelSource:
    normalization, weights = split_normalization(without_attacker(stored))
    if normalization and arch and is_user_code(arch) and _normalizes_itself(arch):
        notices.append(f"{arch} applies the normalisation stored in the file, so none is added.")
        normalization, weights = NONE, without_attacker(stored)
    elif normalization:
        notices.append(f"Using the normalisation stored in the file: {normalization}.")
    chosen = arch or recognise(weights)
    if chosen is None:
        raise ModelError(
            f"Cannot tell the architecture of {path} from its keys ({listing(list(weights), 3)}). "
            "Pass --arch with a built-in name, timm:NAME or FILE.py:callable."
        )
    if not arch:
        notices.append(assumptions(chosen))
    return ModelSource(
        _folder_name(path.stem),
        lambda shape, classes: _filled(chosen, shape, classes, weights, path),
        normalization=normalization,
        notices=notices,
    )


def _normalizes_itself(arch: str) -> bool:
    """Whether the user's network has a place for the stored statistics; the class count plays no part."""
    state = build_user_network(arch, classes=10).state_dict()
    return bool(statistics_keys(state))


def _filled(arch: str, shape: tuple[int, ...], classes: int, weights: Weights, path: Path) -> tuple[nn.Module, str]:
    network = build_network(arch, shape, classes)
    if (stored := stored_classes(network, weights, classes)) != classes:
        network = build_network(arch, shape, stored)
    try:
        load_weights(network.float(), weights)
    except ModelError as error:
        likely = recognise(weights)
        hint = f" The keys look like {likely}." if likely and not arch.lower().startswith(likely) else ""
        raise ModelError(f"{path} does not fit {arch} on {dimensions(shape)} inputs; {error}.{hint}") from None
    return network, arch


def _folder_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", text).strip(".-") or "model"
