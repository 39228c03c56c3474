"""Any attack of the torchattacks package, by name."""

import inspect
import re
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from bench.attacks.attack_model import Network
from bench.attacks.modes import seeded
from bench.errors import AttackError, out_of_memory
from bench.plugins.naming import parameter_value
from bench.threats import Threat
from bench.wording import guess_or_choices

_RADII = {"eps", "max_epsilon"}
_EXAMPLE = "torchattacks:CW, torchattacks:CW:c=1,steps=50 or FILE.py:callable"


@dataclass(frozen=True)
class NamedAttack:
    name: str  # The result stores this one spelling.
    kind: Any
    options: dict[str, Any]

    def run(self, network: Network, threat: Threat, x: Tensor, y: Tensor, classes: int, seed: int) -> Tensor:
        """The attack is told the threat as far as it has parameters for it. Its points may lie anywhere."""
        accepted = inspect.signature(self.kind).parameters
        limits = threat.limits
        known: dict[str, Any] = {"norm": threat.peer_name, "n_classes": classes, "seed": seed}
        for radius in _RADII.intersection(accepted):
            known[radius] = eps = self.options.get(radius, threat.eps / limits.width)
            if "steps" in accepted:
                known["alpha"] = threat.step * (eps / threat.eps)
            elif "alpha" in accepted:  # A single step keeps its ratio to the radius.
                known["alpha"] = eps * accepted["alpha"].default / accepted[radius].default
        if "norm" in accepted and not known["norm"]:
            raise AttackError(f"{self.name} has no version for the threat {threat.label}.")
        options = {name: value for name, value in known.items() if name in accepted} | self.options
        try:
            with seeded(seed):
                model = AsModule(lambda unit: network(limits.from_unit_range(unit)), x.device)
                points: Tensor = self.kind(model, **options)(limits.to_unit_range(x).clone(), y)
        except (TypeError, ValueError, LookupError, ArithmeticError, NameError, RuntimeError, AssertionError) as error:
            if out_of_memory(error):
                raise
            raise AttackError(f"{self.name} failed on this model and data: {error}") from error
        return limits.moved_like(points.detach().to(x), x)


class AsModule(nn.Module):
    def __init__(self, network: Network, device: torch.device) -> None:
        super().__init__()
        self.forward = network
        # torchattacks finds the device by the first parameter.
        self.anchor = nn.Parameter(torch.zeros((), device=device), requires_grad=False)


def named_attack(spec: str) -> NamedAttack:
    match = re.fullmatch(r"torchattacks:(\w+)[\s:,(]*(.*?)\)?", spec.strip(), re.IGNORECASE)
    if not match:
        raise AttackError(f"Cannot read --attack {spec}. Write {_EXAMPLE}.")
    try:
        package = import_module("torchattacks")
    except ModuleNotFoundError:
        raise AttackError(
            '--attack needs an extra. In your clone of bench, run: pip install ".[torchattacks]"'
        ) from None
    kinds = {
        name.lower(): kind
        for name, kind in vars(package).items()
        if inspect.isclass(kind) and issubclass(kind, package.attack.Attack)
    }
    kind = kinds[_one_of(match[1].lower(), list(kinds), "torchattacks has no attack")]
    accepted = list(inspect.signature(kind).parameters)[1:]
    options = {}
    for pair in filter(None, re.split(r"[\s,:]+", re.sub(r"\s*=\s*", "=", match[2]))):
        name, equals, value = pair.partition("=")
        if not equals:
            raise AttackError(f"Cannot read '{pair}' in --attack {spec}. Write {_EXAMPLE}.")
        options[_one_of(name, accepted, f"{kind.__name__} has no parameter")] = parameter_value(value)
    listed = ",".join(f"{name}={value}" for name, value in sorted(options.items()))
    return NamedAttack(f"torchattacks:{kind.__name__}" + (f":{listed}" if listed else ""), kind, options)


def _one_of(word: str, known: list[str], complaint: str) -> str:
    if word not in known:
        raise AttackError(f"{complaint} '{word}'. {guess_or_choices(word, known)}")
    return word
