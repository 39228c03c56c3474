"""Input normalisation. It belongs to the model, so that attacks work on pixels in [0, 1]."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from bench.errors import BenchError, ModelError
from bench.models.outputs import as_rows, failure, tensors_in, with_finite_masks
from bench.wording import did_you_mean, dimensions

fx.wrap("as_rows")  # It looks at shapes, which a trace cannot.


@dataclass(frozen=True)
class Normalization:
    """Inputs become (x − mean) / std, with one value for each channel or one for all."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        mean, std = tuple(map(float, self.mean)), tuple(map(float, self.std))
        if not mean or len(mean) != len(std):
            raise ModelError(f"A normalisation needs as many means as deviations, not {len(mean)} and {len(std)}.")
        if not all(map(math.isfinite, mean + std)) or min(std) <= 0:
            raise ModelError("A normalisation needs finite means and deviations above zero.")
        if len(set(mean)) == len(set(std)) == 1:  # One meaning has one spelling, so that 0,0,0/1,1,1 is NONE.
            mean, std = mean[:1], std[:1]
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "std", std)

    def __str__(self) -> str:
        return next((name for name, known in NAMED.items() if known == self), self.numbers)

    @property
    def numbers(self) -> str:
        return "/".join(",".join(map(repr, values)) for values in (self.mean, self.std))

    def check_fits(self, shape: tuple[int, ...]) -> None:
        """Refuse inputs that the means would silently broadcast over."""
        if len(self.mean) > 1 and (len(shape) != 3 or shape[0] != len(self.mean)):
            raise ModelError(
                f"The normalisation {self} is for {len(self.mean)} channels, but the inputs are {dimensions(shape)}."
            )


NONE = Normalization((0.0,), (1.0,))
NAMED = {
    "none": NONE,
    "cifar10": Normalization((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "cifar10-narrow": Normalization((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "cifar100": Normalization((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "imagenet": Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "mnist": Normalization((0.1307,), (0.3081,)),
    "half": Normalization((0.5,), (0.5,)),
}


def parse_normalization(text: str, *, for_pixels: bool = True) -> Normalization:
    """Read a name from NAMED, or `MEAN,MEAN,MEAN/STD,STD,STD`."""
    cleaned = "".join(letter for letter in text.lower() if not letter.isspace() and letter not in "()[]")
    for name, normalization in NAMED.items():
        if name.replace("-", "") == cleaned.replace("-", "").replace("_", ""):
            return normalization
    try:
        mean, std = (tuple(map(float, side.split(","))) for side in cleaned.split("/"))
    except ValueError:
        raise ModelError(
            f"Cannot read the normalisation '{text}'.{did_you_mean(text, NAMED)} "
            f"Write {', '.join(NAMED)} or MEAN,MEAN,MEAN/STD,STD,STD."
        ) from None
    if for_pixels and max(mean) > 1 and min(std) > 1:
        raise ModelError(
            f"The normalisation '{text}' is for pixels up to 255, but images are in [0, 1]: divide by 255."
        )
    if len(mean) == 1:  # A single value stands for every channel.
        mean *= len(std)
    if len(std) == 1:
        std *= len(mean)
    return Normalization(mean, std)


@dataclass(frozen=True)
class Calling:
    """How to get logits from a network, as probing it has shown."""

    name: str = ""  # Messages call the network by this name.
    place: str | None = None  # This says which of its outputs holds the logits. None means the first.
    place_in_training: str | None = None
    sigmoid: bool = False  # Its one output is a probability.
    needs_gradients: bool = False  # It differentiates inside its forward pass.
    needs_two: bool = False  # It fails on a batch of one.
    masks_classes: bool = False  # It rules out some classes with logits such as −inf.


class Normalized(nn.Module):
    """A network that takes pixels in [0, 1] and gives one row of logits for each example."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, normalization: Normalization, calling: Calling | None = None) -> None:
        super().__init__()
        self.network, self.normalization, self.calling = network, normalization, calling or Calling()
        self.name = self.calling.name or type(network).__name__
        self.training = network.training
        self.shifts = normalization != NONE
        if self.shifts:
            device = next((parameter.device for parameter in network.parameters()), None)
            shape = (-1, 1, 1) if len(normalization.mean) > 1 else (1,)  # A single value also suits flat inputs.
            self.register_buffer("mean", torch.tensor(normalization.mean, device=device).view(shape))
            self.register_buffer("std", torch.tensor(normalization.std, device=device).view(shape))

    def forward(self, x: Tensor) -> Tensor:
        if self.calling.needs_two and x.shape[0] == 1:
            return self.forward(torch.cat([x, x]))[:1]
        try:
            output = self.output((x - self.mean) / self.std if self.shifts else x)
            logits = as_rows(output if isinstance(output, Tensor) else self._logits_in(output), x, self.calling.sigmoid)
            return with_finite_masks(logits) if self.calling.masks_classes else logits
        except BenchError:
            raise
        except Exception as error:
            if isinstance(x, fx.Proxy):
                raise
            raise failure(error, self.name, x) from error

    def output(self, x: Tensor) -> Any:
        """Call the network on normalised inputs, and return whatever it gives."""
        if not self.calling.needs_gradients:
            return self.network(x)
        caller_wants_gradients = torch.is_grad_enabled()
        with torch.enable_grad():
            found = tensors_in(self.network(x if x.requires_grad else x.clone()))
        if not caller_wants_gradients:
            found = {place: tensor.detach() for place, tensor in found.items()}
        return found.get("", found)  # A bare tensor stays one.

    def _logits_in(self, output: Any) -> Tensor:
        found = tensors_in(output)
        place = self.calling.place_in_training if self.network.training else self.calling.place
        return found[place] if place in found else next(iter(found.values()))
