"""A stored sample of what a user's code returned.

No hash sees every file, variable or package that code reads. So the code is also called on fixed inputs, and if it no
longer returns what it did, it is other work. `bench.behaviour` takes the samples.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from bench.records.identity import short_hash


@dataclass(frozen=True)
class Probe:
    """The sizes from which the fixed inputs are made, and the model that a plug-in was given."""

    shape: tuple[int, ...]  # The shape of one input.
    classes: int
    examples: int  # The size of the data set, as a plug-in's context tells it.
    model: str = "stand-in"  # A plug-in that cannot work on the stand-in gets the real network, whose name is here.


@dataclass(frozen=True)
class Sample:
    """What some code returned on a probe. Each output, such as the losses or their gradient, is a few numbers."""

    probe: Probe
    outputs: list[list[float]]
    tolerances: list[float]  # For each output, the distance that rounding and chance can explain.

    def contradicts(self, other: "Sample | None") -> bool:
        """Return whether the two show different behaviour. Samples on different probes show nothing."""
        if other is None or self.probe != other.probe or _sizes(self) != _sizes(other):
            return False
        distances = map(math.dist, self.outputs, other.outputs)
        tolerances = map(max, self.tolerances, other.tolerances)
        return any(distance > tolerance for distance, tolerance in zip(distances, tolerances, strict=False))

    def rough_hash(self) -> str:
        """Return a name for saved work. Rounding may change it too, which only costs doing the work again."""
        return short_hash([f"{number:.4g}" for output in self.outputs for number in output])


def _sizes(sample: Sample) -> list[int]:
    return [len(output) for output in sample.outputs]


def setting_of(name: str) -> str:
    """Return the setting that a run's sample belongs to. A second augmentation's sample is called `augment 2`."""
    return name.partition(" ")[0]


def changed_behaviour(before: Mapping[str, Sample] | None, now: Mapping[str, Sample] | None) -> list[str]:
    """Return the names under which the samples contradict each other."""
    return [name for name, sample in (before or {}).items() if sample.contradicts((now or {}).get(name))]
