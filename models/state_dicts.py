"""Matching someone else's key names to a network's, leaving no weight out."""

import re
from collections.abc import Callable, Collection
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bench.errors import ModelError
from bench.models.normalization import Normalization
from bench.wording import dimensions, listing

Weights = dict[str, Any]  # It holds tensors, and whatever a module keeps as its `_extra_state`.

_WRAPPERS = {"module", "_orig_mod"}  # DataParallel and torch.compile, at any depth
_STATISTICS = [("new_mean", "new_std"), ("mean", "std"), ("mu", "sigma"), ("_mean", "_std"), ("means", "stds")]
_NEVER_THE_NETWORKS = re.compile(
    r"(^|\.)(n_averaged|total_ops|total_params)$|^(module\.)?(criterion|loss|loss_\w+|\w+_loss)\."
)
_MOST_CHANNELS = 4
_AVERAGE = re.compile(r"ema|swa|avg|average|teacher|shadow")


def bare_names(keys: Collection[str]) -> dict[str, str]:
    """Map each key's bare name to the key. A bare name has neither wrappers nor the prefix that all layers share."""
    parts = {key: [part for part in key.split(".") if part not in _WRAPPERS] for key in keys}
    # Taken from the layers alone, so that one stray tensor is reported as itself and not as a mismatch of all keys.
    layers = [path[:-1] for path in parts.values() if len(path) > 1 and path[-1] == "weight"]
    shared = _shared_start(layers)
    names = {".".join(path[len(_shared_start([shared, path[:-1]])) :]): key for key, path in parts.items()}
    return names if len(names) == len(parts) else {key: key for key in parts}


def without_attacker(weights: Weights) -> Weights:
    """Drop the second, exact copy of the network that MadryLab's checkpoints hold."""

    def is_copy(key: str) -> bool:
        original = key.replace("attacker.normalize.", "normalizer.").replace("attacker.", "")
        return original != key and isinstance(weights.get(original), Tensor) and weights[original].equal(weights[key])

    return {key: tensor for key, tensor in weights.items() if not is_copy(key)}


def unpruned(weights: Weights) -> Weights:
    """Multiply out each weight that torch's pruning has stored as NAME_orig and NAME_mask."""
    names = [key.removesuffix("_orig") for key in weights if key.endswith("_orig")]
    products = {name: weights[f"{name}_orig"] * weights[f"{name}_mask"] for name in names if f"{name}_mask" in weights}
    used = {name + end for name in products for end in ("_orig", "_mask")}
    return {key: value for key, value in weights.items() if key not in used} | products


def statistics_keys(weights: Weights) -> list[tuple[str, str]]:
    """List the (mean, deviation) pairs of keys that are small enough to be per-channel input statistics."""
    pairs = [
        (key, key.removesuffix(mean) + std)
        for key in weights
        for mean, std in _STATISTICS
        if key.rpartition(".")[2] == mean and key.removesuffix(mean) + std in weights
    ]
    return [(mean, std) for mean, std in pairs if weights[mean].numel() == weights[std].numel() <= _MOST_CHANNELS]


def split_normalization(weights: Weights) -> tuple[Normalization | None, Weights]:
    """Take the input statistics out of the weights, if they hold exactly one set."""
    pairs = statistics_keys(weights)
    if len(pairs) != 1:
        return None, weights
    mean, std = (weights[key].detach().float().flatten() for key in pairs[0])
    if mean.max() > 1 and std.min() > 1:  # They were stored for pixels up to 255.
        mean, std = mean / 255, std / 255
    rest = {key: tensor for key, tensor in weights.items() if key not in pairs[0]}
    return Normalization(_shortest(mean), _shortest(std)), rest


def stored_classes(network: nn.Module, weights: Weights, classes: int) -> int:
    """Find the class count of `weights`, given a network of the same architecture with `classes` outputs."""
    counts = set()
    for _, wanted, found in _paired(network.state_dict(), weights):
        if _misshapen(wanted, found) and found.ndim == wanted.ndim and len(wanted) == classes and len(found) != classes:
            counts.add(len(found))
    return counts.pop() if len(counts) == 1 else classes


def load_weights(network: nn.Module, weights: Weights) -> None:
    """Fill the network, or raise ModelError with every missing, extra and misshapen key."""
    state = network.state_dict()
    missing, extra = _unmatched(state, weights)
    pairs = _paired(state, weights)
    misshapen = [
        f"{key} ({dimensions(theirs.shape)} in the file, {dimensions(ours.shape)} needed)"
        for key, ours, theirs in pairs
        if _misshapen(ours, theirs)
    ]
    untied = _untied_keys(pairs)
    problems = {"missing": missing, "extra": extra, "wrong shape": misshapen, "tied, but not in the file": untied}
    if any(problems.values()):
        raise ModelError(unfitting_keys(problems))
    network.load_state_dict(state | {key: theirs for key, _, theirs in pairs})  # Lazy layers get their shapes here.


def unfitting_keys(problems: dict[str, list[str]]) -> str:
    """List the keys that have each kind of problem, as in "missing: fc.bias; extra: head.bias"."""
    return "; ".join(f"{kind}: {listing(keys)}" for kind, keys in problems.items() if keys)


def resized_layers(network: nn.Module, weights: Weights) -> set[int]:
    """Give the output counts in `weights` that differ from the network's."""
    return {
        len(theirs)
        for _, ours, theirs in _paired(network.state_dict(), weights)
        if _misshapen(ours, theirs) and theirs.ndim and theirs.shape[1:] == ours.shape[1:]
    }


def copy_what_fits(source: nn.Module, target: nn.Module, keep: Callable[[str], bool] = lambda key: True) -> list[str]:
    """Copy each tensor of the same key and shape that `keep` allows. Return the target's keys that were left."""
    theirs, ours = source.state_dict(), target.state_dict()
    fitting = {
        key: theirs[key] for key in ours if key in theirs and keep(key) and not _misshapen(ours[key], theirs[key])
    }
    target.load_state_dict(ours | fitting)
    return [key for key in ours if key not in fitting]


def network_parts(weights: Weights) -> dict[str, Weights]:
    """Find the parts of a state dict that could each be the whole network. They come by prefix, likeliest first.

    A Lightning checkpoint, say, has `model.*` beside `ema.*`. A part counts if every layer outside it belongs to a copy
    of it. The last entry, with an empty prefix, is everything.
    """
    weights = {key: tensor for key, tensor in weights.items() if not _NEVER_THE_NETWORKS.search(key)}
    layers = [key for key in weights if _is_layer(key, weights)]
    prefixes = {".".join(key.split(".")[:depth]) + "." for key in layers for depth in (1, 2)}
    # A number is a place in a Sequential, and names no network.
    named = [prefix for prefix in prefixes if not prefix.split(".")[-2].isdecimal()]
    named.sort(key=lambda prefix: (bool(_AVERAGE.search(prefix)), prefix.count("."), prefix))
    parts = {prefix: {key: tensor for key, tensor in weights.items() if key.startswith(prefix)} for prefix in named}
    outlines = {prefix: _outline(part) for prefix, part in parts.items()}
    found = {}
    for prefix, part in parts.items():
        copies = tuple(other for other in parts if outlines[other] == outlines[prefix])
        if part and all(key.startswith(copies) for key in layers):
            found[prefix] = part
    return found | {"": weights}


def part_for_network(state: Weights, weights: Weights) -> tuple[Weights, str | None]:
    """Return the weights that are meant for a network with this state, and a sentence that names what is left out."""
    if _keys_fit(state, weights):
        return weights, None
    for prefix, part in network_parts(weights).items():
        # If the file uses the network's very key names, a tensor beside the part is an extra key, and no leftover.
        if _keys_fit(state, part) and not (prefix and part.keys() & state.keys()):
            left_out = [key for key in weights if key not in part]
            which = f"Using the weights under '{prefix.rstrip('.')}' (choose with --key). " if prefix else ""
            return part, f"{which}Not the network's, and left out: {listing(left_out, 4)}."
    return weights, None


def _untied_keys(pairs: list[tuple[str, Any, Any]]) -> list[str]:
    """List the keys that share a tensor with an earlier key in the network, but differ from it in the file."""
    first_values: dict[object, Tensor] = {}
    untied = []
    for key, ours, theirs in pairs:
        if (storage := _storage(ours)) and not _same(first_values.setdefault(storage, theirs), theirs):
            untied.append(key)
    return untied


def _is_layer(key: str, weights: Weights) -> bool:
    return key.endswith("running_mean") or ("weight" in key.rpartition(".")[2] and weights[key].ndim > 1)


def _outline(part: Weights) -> dict[str, tuple[int, ...]]:
    """Give the layers' shapes by their bare names, which are the same for two copies of a network."""
    return {name: tuple(part[key].shape) for name, key in bare_names(part).items() if _is_layer(key, part)}


def _keys_fit(state: Weights, weights: Weights) -> bool:
    return not any(_unmatched(state, weights))


def _unmatched(state: Weights, weights: Weights) -> tuple[list[str], list[str]]:
    """List the network's keys that the weights lack, and the keys of the weights that the network lacks."""
    wanted, found = _names(state, weights)
    filled = {_storage(state[key]) for name, key in wanted.items() if name in found} - {None}
    # Old checkpoints lack BatchNorm's step counter, and TRADES's WideResNet saves a block that it never runs.
    missing = [
        key
        for name, key in wanted.items()
        if name not in found and not name.endswith(".num_batches_tracked") and _storage(state[key]) not in filled
    ]
    return missing, [key for name, key in found.items() if name not in wanted and not name.startswith("sub_block1.")]


def _paired(state: Weights, weights: Weights) -> list[tuple[str, Any, Any]]:
    """List each of the network's keys that the weights have too, with the network's value and the file's."""
    wanted, found = _names(state, weights)
    return [(key, state[key], weights[found[name]]) for name, key in wanted.items() if name in found]


def _names(state: Weights, weights: Weights) -> tuple[dict[str, str], dict[str, str]]:
    """Map the names by which the two sides are matched to their keys. Keys that match as they are stay so."""
    if weights.keys() <= state.keys():
        return {key: key for key in state}, {key: key for key in weights}
    return bare_names(state), bare_names(weights)


def _misshapen(ours: Any, theirs: Any) -> bool:
    return isinstance(ours, Tensor) and isinstance(theirs, Tensor) and not is_lazy(ours) and ours.shape != theirs.shape


def _storage(value: Any) -> object:
    """Give a value that is equal for tied weights, which safetensors stores once. None if there is no storage."""
    dense = isinstance(value, Tensor) and not is_lazy(value) and value.layout == torch.strided and value.numel()
    return (value.data_ptr(), value.shape, value.stride()) if dense else None


def _same(first: Tensor, second: Tensor) -> bool:
    return first is second or (first.shape == second.shape and bool(first.isclose(second, equal_nan=True).all()))


def _shared_start(paths: list[list[str]]) -> list[str]:
    return [level[0] for level in takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))]


def _shortest(values: Tensor) -> tuple[float, ...]:
    """Write float32 values in the fewest digits: 0.4914, and not 0.49140000343."""
    return tuple(float(str(value)) for value in values.numpy())
