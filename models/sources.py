"""Opening a model: a checkpoint file, a name on a hub, or code that returns a trained network."""

import contextlib
import hashlib
import math
from pathlib import Path

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from bench.errors import ModelError
from bench.models.checkpoint import unpacked_state
from bench.models.heads import resize_head
from bench.models.huggingface import filled_hf_network, holds_hf_network, is_hf_folder, open_hf_model
from bench.models.image_format import trained_format
from bench.models.libraries import open_timm_model
from bench.models.model_source import Images, ModelSource
from bench.models.normalization import NONE, Normalization
from bench.models.recognition import recognise, recognise_variant
from bench.models.registry import build_network, build_user_network, is_hub_model, is_user_code
from bench.models.state_dicts import (
    Weights,
    load_weights,
    network_parts,
    part_for_network,
    resized_layers,
    split_normalization,
    statistics_keys,
    stored_classes,
    unpruned,
    without_attacker,
)
from bench.models.weight_files import find_weights, program_kind, read_file
from bench.models.zoo import open_zoo_model
from bench.plugins.consent import consented_code
from bench.plugins.naming import plugin_in
from bench.plugins.stored_network import consented_structure, is_stored_arch, rebuilt, without_structure
from bench.plugins.user_code import classes_digest, code_digest
from bench.records.run import Card
from bench.wording import dimensions, listing


def open_model(
    source: str,
    *,
    arch: str | None = None,
    key: str | None = None,
    trust_pickle: bool = False,
    trust_code: bool = False,
    norm: str | None = None,
    dataset: str | None = None,
) -> ModelSource:
    """Open a file, a model's folder, a name on a hub or FILE.py:callable.

    `norm` and `dataset` only tell apart names that the RobustBench zoo lists more than once.
    """
    hub, _, name = source.strip().partition(":")
    if name and hub.lower() == "torchvision":
        raise ModelError(f"{source} is an architecture. Give a file of its weights, and --arch {source}.")
    path = Path(source).expanduser()
    brings_its_network = is_hub_model(source) or (name and not path.exists() and plugin_in(source))
    if not brings_its_network:
        if not (arch or key) and is_hf_folder(path):
            return open_hf_model(str(path))
        return _open_file(path, arch, key, trust_pickle, trust_code)
    if key or arch not in (None, source):
        raise ModelError(f"--arch and --key are for checkpoint files; {source} brings its own network.")
    match hub.lower():
        case "timm":
            return open_timm_model(name)
        case "hf":
            return open_hf_model(name)
        case "robustbench":
            return open_zoo_model(name, norm, dataset, trust_pickle)
    return _open_code(source)


def _open_code(spec: str) -> ModelSource:
    """Open the trained network that a callable returns. Weights that differ between two calls were never loaded."""
    networks = []
    for seed in range(2):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            networks.append(build_user_network(spec, None))
    first, second = (list(network.parameters()) for network in networks)
    repeated = [one for one, other in zip(first, second, strict=True) if not is_lazy(one) and one.equal(other)]
    has_random_weights = len(repeated) < len(first)
    # Constants, such as BatchNorm's ones and zeros, repeat in an untrained network too.
    if has_random_weights and all(len(parameter.unique()) == 1 for parameter in repeated):
        raise ModelError(
            f"{spec} returns a network with random weights. Give a file of its weights, and --arch {spec}."
        )
    return ModelSource(
        spec.rpartition(":")[2],
        lambda shape, classes, images: (networks[0], spec),
        normalization=NONE if statistics_keys(networks[0].state_dict()) else None,
        code_sha256=code_digest(spec),
        has_head=not has_random_weights,
    )


def _open_file(path: Path, arch: str | None, key: str | None, trust_pickle: bool, trust_code: bool) -> ModelSource:
    content, card = read_file(path, trust_pickle, arch if arch and is_user_code(arch) else None)
    if card and key is None:
        return _open_ours(path, content, card, arch, trust_code)
    found, notices = find_weights(content, key, str(path))
    if not isinstance(found, nn.Module):
        return _open_weights(path, found, arch, notices)
    if arch:
        return _open_weights(path, found.state_dict(), arch, notices)
    whole = found.module if isinstance(found, nn.DataParallel) else found
    if program_kind(path):
        code: str | None = hashlib.sha256(path.read_bytes()).hexdigest()
    else:
        code = classes_digest(map(type, whole.modules()))
    name = type(whole).__name__
    return ModelSource(path.stem, lambda shape, classes, images: (whole, name), notices=notices, code_sha256=code)


def _open_ours(path: Path, weights: Weights, card: Card, arch: str | None, trust_code: bool) -> ModelSource:
    trained = card.training.code.get("arch") if card.training else None
    chosen, notices = arch or card.arch, []
    if not arch and chosen.strip().lower().startswith("hf:") and not holds_hf_network(weights):
        raise ModelError(f"{path} lacks the configuration of its network. Say where it is with --arch hf:NAME.")
    if not arch and is_user_code(chosen):
        if not (plugin := plugin_in(chosen)):
            raise ModelError(f"{path} names its network as {chosen!r}, which is no name that bench writes.")
        chosen = consented_code(plugin, trained, path, trust_code)
        notices.append(f"{path.name} names its own code: running {chosen} (--arch overrides it).")
    code = code_digest(chosen) if is_user_code(chosen) else None
    structure = None
    if is_stored_arch(chosen):  # A user's own loop returned this network, so the loop's code defines it.
        structure = consented_structure(weights, path, trust_code)
        code = card.training.code.get("trainer") if card.training else None
    weights = without_structure(weights)

    def load(shape: tuple[int, ...], classes: int, images: Images | None) -> tuple[nn.Module, str]:
        if math.prod(shape) != math.prod(card.shape):
            trained, given = dimensions(card.shape), dimensions(shape)
            raise ModelError(f"{path} was trained on inputs of {trained}, but the data's are {given}.")
        if structure:
            return rebuilt(structure, weights, path), chosen
        return _filled(chosen, card.shape, card.classes, unpacked_state(weights), path, notices), chosen

    normalization = Normalization(card.normalization.mean, card.normalization.std)
    return ModelSource(
        path.stem,
        load,
        card,
        normalization,
        trained_format(card),
        notices=notices,
        code_sha256=code,
        arch_was_named=bool(arch),
    )


def _open_weights(path: Path, stored: Weights, arch: str | None, notices: list[str]) -> ModelSource:
    arch = arch or (f"hf:{path.stem}" if holds_hf_network(stored) else None)
    normalization, weights = split_normalization(without_attacker(stored))
    if normalization and arch and is_user_code(arch) and _normalizes_itself(arch):
        notices.append(f"{arch} applies the normalisation stored in the file, so none is added.")
        normalization, weights = NONE, without_attacker(stored)
    elif normalization:
        notices.append(f"Using the normalisation stored in the file: {normalization}.")
    chosen = arch or _recognised(unpruned(weights))
    if chosen is None:
        raise ModelError(
            f"Cannot tell the architecture of {path} from its keys ({listing(list(weights), 3)}). "
            "Pass --arch with a built-in name, timm:NAME, hf:NAME or FILE.py:callable."
        )

    def load(shape: tuple[int, ...], classes: int, images: Images | None) -> tuple[nn.Module, str]:
        network = _filled(chosen, shape, classes, weights, path, notices)
        if arch:
            return network, arch
        variant, notice = recognise_variant(network, chosen, shape, images and images())
        _add_once(notices, notice)
        if variant != chosen:
            network = _filled(variant, shape, classes, weights, path, notices)
        return network, variant

    code = code_digest(chosen) if is_user_code(chosen) else None
    return ModelSource(path.stem, load, normalization=normalization, notices=notices, code_sha256=code)


def _recognised(weights: Weights) -> str | None:
    for part in [weights, *network_parts(weights).values()]:
        if arch := recognise(part):
            return arch
    return None


def _add_once(notices: list[str], notice: str | None) -> None:
    """A source may be built several times, and says each thing once."""
    if notice and notice not in notices:
        notices.append(notice)


def _normalizes_itself(arch: str) -> bool:
    """Say whether the user's network has a place for the stored statistics. The class count plays no part."""
    state = build_user_network(arch, classes=10).state_dict()
    return bool(statistics_keys(state))


def _filled(
    arch: str, shape: tuple[int, ...], classes: int, weights: Weights, path: Path, notices: list[str]
) -> nn.Module:
    """Build `arch` with as many classes as the weights have, and load them. This may add to `notices`."""
    if arch.strip().lower().startswith("hf:"):
        return filled_hf_network(arch.strip()[3:], weights, path)
    network = build_network(arch, shape, classes)
    state = network.state_dict()
    if unpruned(state).keys() == state.keys():  # The network itself is not pruned.
        weights = unpruned(weights)
    weights, notice = part_for_network(state, weights)
    _add_once(notices, notice)
    if (stored := stored_classes(network, weights, classes)) != classes:
        network = build_network(arch, shape, stored)
    # A network whose code takes no class count may have been fine-tuned on other classes.
    if is_user_code(arch) and len(outputs := resized_layers(network, weights)) == 1:
        with contextlib.suppress(Exception):  # If this fails, loading names the keys that do not fit.
            resize_head(network, shape, *outputs)
    try:
        load_weights(network.float(), weights)
    except ModelError as error:
        likely = recognise(weights)
        hint = f" The keys look like {likely}." if likely and not arch.lower().startswith(likely) else ""
        raise ModelError(f"{path} does not fit {arch} on {dimensions(shape)} inputs; {error}.{hint}") from None
    return network
