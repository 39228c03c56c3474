"""Ways to search a model other than by its own outputs and gradients. Only the verifier says what they achieve."""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.attacks.attack_model import AttackModel, Network
from bench.attacks.bpda import Bpda, kind_of, recording
from bench.threats import Threat

_NEIGHBOURS = 8


@dataclass(frozen=True)
class Surrogate:
    """The default is the model as it is."""

    bridges: str | None = None  # "cuts" or "everywhere"
    attached: bool = True  # whether the model may see that its input asks for a gradient
    forced: bool = False
    inner_logits: int | None = None  # which of the tensors that have the logits' shape
    classes: int = 0
    smoothed: bool = False

    def __str__(self) -> str:
        bridges = {
            "cuts": "gradients passed straight through the steps that have none",
            "everywhere": "gradients passed around the steps before and between the layers",
        }
        parts = [
            bridges.get(self.bridges or ""),
            self.inner_logits is not None and "the logits inside the model, in place of its outputs",
            self.smoothed and "gradients averaged over nearby points",
        ]
        return ", and ".join(part for part in parts if part) or "the model's own gradients"

    def network(self, model: Network) -> Network:
        """Before any smoothing."""
        stops = self.inner_logits is not None
        return lambda x: self.run(model, x, InnerLogits(len(x), self.inner_logits, self.classes) if stops else None)

    def attack_model(self, model: Network, threat: Threat, rows: int) -> AttackModel:
        network = self.network(model)

        def smoothed(x: Tensor) -> Tensor:
            if not x.requires_grad:
                return network(x)
            noises = [0.5 * threat.start(x) for _ in range(_NEIGHBOURS)]
            mean = torch.stack([network(threat.clip(x + noise)) for noise in noises]).mean(0)
            return network(x.detach()).detach() + (mean - mean.detach())

        return AttackModel(smoothed, max(1, rows // _NEIGHBOURS)) if self.smoothed else AttackModel(network, rows)

    def run(self, model: Network, x: Tensor, watcher: "InnerLogits | None") -> Tensor:
        # A clone, since a model may normalise its input in place.
        given = x.clone() if self.attached else x.detach().clone()
        with ExitStack() as stack:
            if self.bridges and x.requires_grad:
                bpda = Bpda(x, self.bridges == "everywhere", self.forced)
                bpda.trust(given)
                stack.enter_context(bpda)
            if watcher:
                stack.enter_context(watcher)
            try:
                return model(given)
            except _Reached as reached:
                return reached.logits


def reattached(model: Network) -> Network:
    """The model with its own true gradients, where it runs a part under `no_grad` or detaches a tensor."""

    def network(x: Tensor) -> Tensor:
        with _Reattached() if x.requires_grad else nullcontext():
            return model(x.clone())

    return network


class _Reattached(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.detach, Tensor.detach_, torch.detach, Tensor.data.__get__):  # type: ignore[attr-defined]
            return func(*args) if args[0].is_leaf else args[0]
        with recording(getattr(func, "__name__", ""), args):
            return func(*args, **kwargs or {})


class _Reached(BaseException):
    """Ends a forward pass early. A model that catches its own exceptions lets this one through."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits


class InnerLogits(TorchFunctionMode):
    """Notes each new tensor that is shaped like logits, and stops the model at number `which`."""

    def __init__(self, examples: int, which: int | None, width: int) -> None:
        super().__init__()
        self._shape, self._which = (examples, width), which
        self.seen: list[Tensor] = []
        self.after_the_last_layer = 0

    def candidates(self, outputs: Tensor) -> list[int]:
        """The last layer's logits, the next (an ensemble's mean, say), and the first of a model's many runs."""
        agreement = [(own.argmax(1) == outputs.argmax(1)).float().mean() for own in self.seen]
        agreeing = [which for which, share in enumerate(agreement) if share > 0.7]
        late = [which for which in agreeing if which >= self.after_the_last_layer]
        return list(dict.fromkeys([*late[:3], *agreeing[:1]]))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if kind_of(name) == "weighted":
            self.after_the_last_layer = len(self.seen)
        if isinstance(output, Tensor) and output.shape == self._shape and output.is_floating_point():
            if len(self.seen) == self._which:
                raise _Reached(output)
            self.seen.append(output.detach().clone())
        return output
