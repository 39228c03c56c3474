"""Ways to search a model other than by its own outputs and gradients. Only the verifier says what they achieve."""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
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
    """A way to take gradients. The default is the model as it is."""

    bridges: str | None = None  # BPDA bridges either the "cuts" or "everywhere".
    attached: bool = True  # The model may see that its input asks for a gradient.
    forced: bool = False  # Gradients are recorded even where the model turns them off.
    inner_logits: int | None = None  # Of the tensors that have the logits' shape, this one replaces the outputs.
    classes: int = 0
    smoothed: bool = False
    # These name the places in the user's code, where they are known. They change only the description.
    bridged_steps: str = field(default="", compare=False)
    last_step: str = field(default="", compare=False)

    def __str__(self) -> str:
        parts = []
        if self.bridges == "cuts":
            parts.append(f"BPDA (gradients passed straight through {self.bridged_steps or 'the steps that have none'})")
        elif self.bridges:
            parts.append(f"BPDA (gradients passed around {self.bridged_steps or 'the steps between the layers'})")
        if self.inner_logits is not None:
            outputs = f"what {self.last_step} makes of them" if self.last_step else "its outputs"
            parts.append(f"the logits inside the model, in place of {outputs}")
        if self.smoothed:
            parts.append("EOT (gradients averaged over nearby points)")
        return ", and ".join(parts) or "the model's own gradients"

    def network(self, model: Network) -> Network:
        """Return the network as it is before any smoothing."""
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

    def run(self, model: Network, x: Tensor, watcher: "InnerLogits | None", bpda: Bpda | None = None) -> Tensor:
        """Run the model under `watcher`. A `bpda` that is given takes the place of the usual one."""
        # The model gets a clone, since it may normalise its input in place.
        given = x.clone() if self.attached else x.detach().clone()
        with ExitStack() as stack:
            if self.bridges and x.requires_grad:
                bpda = bpda or Bpda(x, self.bridges == "everywhere", self.forced)
                bpda.trust(given)
                stack.enter_context(bpda)
            if watcher:
                stack.enter_context(watcher)
            try:
                return model(given)
            except _Reached as reached:
                return reached.logits


def reattached(model: Network) -> Network:
    """Return the model with its own true gradients, where it runs a part under `no_grad` or detaches a tensor."""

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
        """Choose the last layer's logits, the next (an ensemble's mean, say), and the first of a model's many runs."""
        agreement = [(logits.argmax(1) == outputs.argmax(1)).float().mean() for logits in self.seen]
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
