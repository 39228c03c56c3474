"""The resume state: everything a run needs to go on, in one file that is replaced whole after each epoch."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from bench.errors import UsageError
from bench.files import write_file
from bench.models.checkpoint import load_state_tensors, state_tensors
from bench.records.run import FORMAT, History, check_format
from bench.training.curricula import Part


def snapshot(parts: Mapping[str, Part]) -> dict[str, Tensor]:
    return {f"{name}/{key}": tensor for name, part in parts.items() for key, tensor in _tensors(part).items()}


def restore(parts: Mapping[str, Part], tensors: Mapping[str, Tensor]) -> None:
    for name, part in parts.items():
        saved = {key.partition("/")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{name}/")}
        if isinstance(part, nn.Module):
            load_state_tensors(part, saved)
        else:
            _restore_optimizer(part, saved)


class WholeState(nn.Module):
    """Saves all of a user's optimiser, which may keep anything in its state and its groups."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self.optimizer = optimizer

    def get_extra_state(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)


def save_state(path: Path, parts: Mapping[str, Part], history: History) -> None:
    metadata = {"format": str(FORMAT), "history": json.dumps(history)}
    write_file(path, safetensors.torch.save(snapshot(parts), metadata))


def load_state(path: Path, parts: Mapping[str, Part]) -> History:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_format(metadata.get("format"), path)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path} is damaged ({error}). Fine-tune from last.safetensors with --init.") from None
    try:
        restore(parts, tensors)
    except RuntimeError:
        raise UsageError(f"{path} no longer fits the network: has its code changed?") from None
    history: History = json.loads(metadata["history"])
    return history


def _tensors(part: Part) -> dict[str, Tensor]:
    if isinstance(part, nn.Module):
        return state_tensors(part)
    state = part.state_dict()["state"]
    return {
        f"{index}/{key}": value.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for index, entry in state.items()
        for key, value in entry.items()
    }


def _restore_optimizer(optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    for full_key, tensor in tensors.items():
        index, _, key = full_key.partition("/")
        parameter = parameters[int(index)]
        # Fused optimisers insist on the parameter's own memory layout.
        state[int(index)][key] = tensor.clone() if key == "step" else torch.empty_like(parameter).copy_(tensor)
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
