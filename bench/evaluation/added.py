"""The attacks that --attack adds. Nothing that they return is taken on trust."""

from typing import Any

from bench.attacks.torchattacks import NamedAttack, named_attack
from bench.evaluation.attacks import Attack, Attempt, Batch
from bench.evaluation.target import Target


class FromTorchattacks(Attack):
    libraries, trusted = ("torchattacks",), False

    def __init__(self, named: NamedAttack) -> None:
        self._named, self.key = named, named.name

    def run(self, target: Target, batch: Batch) -> Attempt:
        network, classes = self.searcher(target).network, target.subject.outputs
        return Attempt(self._named.run(network, target.threat, batch.x, batch.y, classes, batch.seed % 2**31))


def added_attack(spec: Any) -> Attack:
    return FromTorchattacks(named_attack(spec))
