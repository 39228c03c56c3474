"""Finding how to get logits from a network, and checking that it fits the data, before any long work."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from bench.attacks.attack_model import are_probabilities
from bench.attacks.modes import no_reentrant_checkpoints
from bench.errors import ModelError, out_of_memory
from bench.hardware.devices import own_random_state
from bench.models.normalization import NONE, Calling, Normalized
from bench.models.outputs import LOGIT_NAMES, as_rows, failure, has_masked_classes, network_cause, tensors_in
from bench.wording import dimensions

_COMMON_SHAPES = [(3, 32, 32), (1, 28, 28), (3, 64, 64), (3, 96, 96), (3, 224, 224), (1, 8, 8), (784,), (3072,)]


@dataclass(frozen=True)
class Probed:
    """What a first call has shown about a network."""

    calling: Calling
    outputs: int  # logits for each example; a single one counts as two
    notices: list[str]
    single: bool = False  # It has one output, which speaks for class 1.

    def check_covers(self, classes: int, class_order: str | None = None) -> None:
        """Refuse a network with fewer outputs than the labels need."""
        if self.outputs >= classes:
            return
        outputs = "1 output" if self.single else f"{self.outputs} outputs"
        message = f"The model {self.calling.name} has {outputs}, but the labels need {classes}."
        if class_order in ("numeric", "imagenet"):
            message += " To count the folders from 0 as ImageFolder does, pass --class-order sorted."
        raise ModelError(message)


def probe(network: nn.Module, name: str, x: Tensor, classes: int, *, hint: bool = True) -> Probed:
    """Call `network`, which is in eval mode, and find its logits. Among several outputs, `classes` tells which.

    With `hint`, a refusal names an input size that the network does take.
    """
    calling, size = Calling(name), dimensions(x.shape[1:])
    try:
        calling, output = _first_output(network, calling, x)
    except Exception as error:
        if out_of_memory(error):
            raise failure(error, name, x) from error
        advice = _hint(network, x) if hint else ""
        raise ModelError(
            f"The model {name} cannot take this data's inputs of {size} ({network_cause(error)}).{advice}"
        ) from error
    if not (found := _rows_in(output, x)):
        gave = f"shape {tuple(output.shape)} of {output.dtype}" if isinstance(output, Tensor) else _described(output)
        raise ModelError(
            f"For {len(x)} inputs of {size} the model {name} must return {len(x)} rows of logits; it gave {gave}."
            + (_hint(network, x) if hint else "")
        )
    place = _likeliest(found, classes)
    notices = [f"The model returns {_described(output)}: '{place}' is taken for the logits."] if place else []
    single = found[place].shape[1] == 1
    sigmoid = single and _ends_in_sigmoid(network, calling, x, place)
    if single and classes <= 2:
        notices.append(f"The model has one output: above {0.5 if sigmoid else 0} means class 1, and otherwise class 0.")
    needs_two = len(x) > 1 and not _gives_logits(network, calling, x[:1])
    calling = replace(
        calling,
        place=place,
        place_in_training=place,
        sigmoid=sigmoid,
        needs_two=needs_two,
        masks_classes=has_masked_classes(found[place]),
    )
    return Probed(calling, max(2, found[place].shape[1]), notices, single)


def probe_training(network: nn.Module, probed: Probed, x: Tensor) -> Probed:
    """Find the logits among the outputs of training mode, and try a backward pass. The network is left as found."""
    calling = probed.calling
    try:
        with _in_training(network, x.device):
            output = Normalized(network, NONE, calling).output(x.clone())
            found = {place: rows for place, rows in _rows_in(output, x).items() if _width(rows) == probed.outputs}
            trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
            if differentiable := [rows.sum() for rows in found.values() if rows.requires_grad]:
                torch.autograd.grad(differentiable, trained, allow_unused=True)
    except Exception as error:
        reported = failure(error, f"{calling.name}, in training mode,", x)
        raise (reported if out_of_memory(error) else ModelError(str(reported))) from error
    if not differentiable:
        raise ModelError(f"In training mode the model {calling.name} gives no logits that depend on its weights.")
    place = _same_as_in_evaluation(network, calling, x, list(found)) or _likeliest(found, probed.outputs)
    notice = f"In training the model returns {_described(output)}: the loss is computed from '{place}' alone."
    notices = [notice] if len(tensors_in(output)) > 1 else probed.notices
    masks_classes = calling.masks_classes or has_masked_classes(found[place])
    calling = replace(calling, place_in_training=place, masks_classes=masks_classes)
    return replace(probed, calling=calling, notices=notices)


def _first_output(network: nn.Module, calling: Calling, x: Tensor) -> tuple[Calling, Any]:
    """Call the network without gradients, or with them if it differentiates inside its forward pass."""
    try:
        return calling, _output(network, calling, x)
    except RuntimeError as error:
        if "require grad" not in str(error):
            raise
    calling = replace(calling, needs_gradients=True)
    return calling, _output(network, calling, x)


def _output(network: nn.Module, calling: Calling, x: Tensor) -> Any:
    with torch.no_grad():
        return Normalized(network, NONE, calling).output(x.clone())


def _rows_in(output: Any, x: Tensor) -> dict[str, Tensor]:
    """Give the outputs that could be logits, by their place. A single output stays one column."""
    found = {}
    for place, tensor in tensors_in(output).items():
        rows = as_rows(tensor, x) if tensor.is_floating_point() else tensor.flatten()
        if rows.ndim == 2 and len(rows) == len(x):
            found[place] = tensor.reshape(len(x), -1)
    return found


def _width(rows: Tensor) -> int:
    return max(2, rows.shape[1])


def _likeliest(found: dict[str, Tensor], classes: int) -> str:
    """Choose the output that is named as logits, or else the narrowest that is wide enough. Features are wider."""

    def objections(place: str) -> tuple[bool, bool, int, bool, bool]:
        rows, name = found[place], place.rpartition(".")[2].lower()
        is_unnamed, is_too_narrow, is_single = name not in LOGIT_NAMES, _width(rows) < classes, rows.shape[1] == 1
        is_secondary = "aux" in name or are_probabilities(rows)
        return is_unnamed, is_too_narrow, _width(rows), is_single, is_secondary  # The gravest comes first.

    return min(found, key=objections)


def _same_as_in_evaluation(network: nn.Module, calling: Calling, x: Tensor, places: list[str]) -> str | None:
    """Find the main head: while torch's layers stay in eval mode, it gives the same logits as evaluation does."""
    if len(places) < 2:
        return None
    expected = _rows_in(_output(network, calling, x), x)[calling.place or ""]
    with _in_training(network, x.device):
        for layer in network.modules():
            layer.training = not type(layer).__module__.startswith("torch.nn.")
        found = _rows_in(_output(network, calling, x), x)
    return next((place for place in places if place in found and torch.equal(found[place], expected)), None)


@contextmanager
def _in_training(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Put the network in train mode for a trial. Afterwards it is in eval mode, with its buffers as they were."""
    buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
    try:
        with own_random_state(device), torch.enable_grad(), no_reentrant_checkpoints():
            network.train()
            yield
    finally:
        network.eval()
        for name, buffer in network.named_buffers():
            if name in buffers and buffer.shape == buffers[name].shape:
                buffer.data.copy_(buffers[name])


class _Sigmoids(TorchDispatchMode):
    """Keeps the output of every sigmoid."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.outputs: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if func.overloadpacket in (torch.ops.aten.sigmoid, torch.ops.aten.sigmoid_):
            self.outputs.append(output)
        return output


def _ends_in_sigmoid(network: nn.Module, calling: Calling, x: Tensor, place: str) -> bool:
    with _Sigmoids() as sigmoids:
        values = tensors_in(_output(network, calling, x))[place].flatten()
    return any(torch.equal(values, output.flatten()) for output in sigmoids.outputs)


def _gives_logits(network: nn.Module, calling: Calling, x: Tensor) -> bool:
    with suppress(Exception):  # A user's model may refuse an input in any way.
        return bool(_rows_in(_output(network, calling, x), x))
    return False


def _described(output: Any) -> str:
    parts = [f"{place} ({dimensions(tensor.shape)})" for place, tensor in tensors_in(output).items()]
    return f"a {type(output).__name__}" + (f" of {', '.join(parts[:6])}" if parts else "")


def _hint(network: nn.Module, x: Tensor) -> str:
    """Name an input size that works. A layer's complaint names only that layer's sizes."""
    taken = (shape for shape in _COMMON_SHAPES if _gives_logits(network, Calling(), x.new_zeros(len(x), *shape)))
    return next((f" It does take {dimensions(shape)}." for shape in taken), "")
