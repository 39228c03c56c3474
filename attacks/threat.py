"""The former way to build a threat. Use `bench.threats`."""

from dataclasses import replace
from typing import Any

from bench import threats

threats.Threat.geometry = property(lambda self: self)  # type: ignore[attr-defined]
threats.Threat.sparse = property(lambda self: self.pgd_is_weak)  # type: ignore[attr-defined]


class Threat:
    def __new__(cls, norm: str, eps: float, step: float, steps: int, targeted: bool = False) -> Any:
        return replace(threats.make_threat(norm, eps, step, steps), targeted=cls is TargetedThreat)

    @staticmethod
    def start(threat: Any, *arguments: Any) -> Any:
        return threat.start(*arguments)


class TargetedThreat(Threat):
    pass
