"""Finding the weights among everything else that a training script saved."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from bench.errors import ModelError
from bench.wording import did_you_mean, listing

Weights = dict[str, Tensor]

_TOP = "."
_PREFERRED = ("state_dict", "model", "model_state_dict", "net", "best", "state_dict_ema", "model_ema")


def find_weights(content: Any, key: str | None, file: str) -> tuple[Weights | nn.Module, list[str]]:
    """The state dict or whole model that `key` names, or else the likeliest one; and notices about the choice."""
    candidates = dict(_candidates(content, ()))
    if not candidates:
        raise ModelError(f"{file} holds no weights, only a {type(content).__name__} of other things.")
    if key is not None:
        return _named(candidates, key, file), []
    chosen, *others = sorted(candidates, key=lambda name: _rank(name, candidates[name]))
    notice = f"Using the weights under '{chosen}'; the file also has {listing(others)} (choose with --key)."
    return candidates[chosen], [notice] if others else []


def _candidates(content: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Weights | nn.Module]]:
    name = ".".join(path) or _TOP
    if isinstance(content, nn.Module):
        yield name, content
    elif isinstance(content, Mapping) and "param_groups" not in content and len(path) < 4:  # not an optimiser's state
        tensors = {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
        if any(tensor.ndim > 1 for tensor in tensors.values()):
            yield name, tensors
        for key, value in content.items():
            yield from _candidates(value, (*path, str(key)))
    elif isinstance(content, list | tuple) and len(path) < 2:
        yield from _candidates(dict(enumerate(content)), path)


def _rank(name: str, candidate: Weights | nn.Module) -> tuple[bool, int]:
    has_layers = isinstance(candidate, nn.Module) or any(key.endswith("weight") for key in candidate)
    outermost = name.partition(".")[0]
    return not has_layers, _PREFERRED.index(outermost) if outermost in _PREFERRED else len(_PREFERRED)


def _named(candidates: dict[str, Weights | nn.Module], key: str, file: str) -> Weights | nn.Module:
    if key in candidates:
        return candidates[key]
    # One state dict can hold several networks, such as Lightning's `model.*` beside `ema.*`.
    for container, candidate in candidates.items():
        prefix = key.removeprefix(f"{container}.").rstrip(".") + "."
        if isinstance(candidate, dict) and (part := {k: v for k, v in candidate.items() if k.startswith(prefix)}):
            return part
    found = "at its top level" if list(candidates) == [_TOP] else f"under {listing(list(candidates))}"
    raise ModelError(f"{file} has no weights under '{key}'.{did_you_mean(key, candidates)} It has some {found}.")
