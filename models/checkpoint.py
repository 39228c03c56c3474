"""Our own checkpoints: safetensors, with a card that says how to rebuild the network."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from bench.errors import ModelError
from bench.records.run import Card

_CARD_ENTRY = "bench"  # There is one entry only, because safetensors writes several in a random order.
_PACKED = ":packed"


def checkpoint_bytes(network: nn.Module, card: Card) -> bytes:
    """Serialise a checkpoint. The same weights and card always give the same bytes."""
    return tensors_as_checkpoint(state_tensors(network), card)


def tensors_as_checkpoint(tensors: dict[str, Tensor], card: Card) -> bytes:
    return safetensors.torch.save(tensors, {_CARD_ENTRY: card.to_json()})


def read_card(metadata: Mapping[str, str], file: str) -> Card | None:
    """Read the card in a safetensors file's metadata. A file that bench did not write has none."""
    return Card.from_json(metadata[_CARD_ENTRY], file) if _CARD_ENTRY in metadata else None


def state_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Copy the module's state to the CPU, which unties shared weights. Other extra state is packed into a tensor."""
    tensors = {}
    for name, value in module.state_dict().items():
        if isinstance(value, Tensor):
            tensors[name] = value.to("cpu", memory_format=torch.contiguous_format, copy=True)
        else:
            torch.save(value, file := io.BytesIO())
            tensors[name + _PACKED] = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
            _unpacked(name, tensors[name + _PACKED])  # What could not be loaded is refused before the run is over.
    return tensors


def unpacked_state(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the state dict that `state_tensors` was made from."""
    return {
        name.removesuffix(_PACKED): _unpacked(name, tensor) if name.endswith(_PACKED) else tensor
        for name, tensor in tensors.items()
    }


def load_state_tensors(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    module.load_state_dict(unpacked_state(tensors))


def _unpacked(name: str, packed: Tensor) -> Any:
    try:
        return torch.load(io.BytesIO(packed.numpy().tobytes()), "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise ModelError(f"{name} may hold only tensors, numbers, text, and lists and dicts of them.") from None
