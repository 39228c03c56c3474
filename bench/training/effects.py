"""How much Friendly Training, AWP and ENGM really did in a run, so that it can say when they did nothing."""

import torch
from torch import Tensor

from bench.hardware.cluster import Cluster
from bench.methods import AWP_GAMMA, method_named, outer_named
from bench.records.run import History
from bench.threats import Threat, make_threat
from bench.threats.threat import CIFAR_VALUES
from bench.training.settings import TrainSettings

_LEAST_SHARE_OF_RADIUS = 0.01
_LEAST_SHARE_OF_LOSS = 0.001
_LEAST_SHARE_CLIPPED = 0.01
_KEYS = ("simplified_by", "awp_rise")


class Effects:
    """Sums an epoch's effects on the device, so that nothing waits for it."""

    def __init__(self, threat: Threat, device: torch.device) -> None:
        self._threat = threat
        self.sums = torch.zeros(len(_KEYS), 2, device=device)  # Each key has a numerator and a denominator.
        self._simplification, self._perturbation = self.sums

    def add_simplification(self, x: Tensor, simple: Tensor) -> None:
        distance, examples = self._simplification
        distance += self._threat.distance(simple.detach(), x).sum()
        examples += len(x)

    def add_perturbation(self, rise: Tensor, losses: Tensor) -> None:
        self._perturbation += torch.stack([rise, losses.detach().abs().sum()])

    def end_epoch(self, cluster: Cluster) -> dict[str, float]:
        """Return the history's entries for the epoch, over all processes, and start the sums again."""
        fractions = zip(_KEYS, cluster.sum(self.sums).tolist(), strict=True)
        self.sums.zero_()
        return {key: numerator / denominator for key, (numerator, denominator) in fractions if denominator}


def idle_parts(settings: TrainSettings, history: History) -> list[str]:
    """Return a sentence for each of Friendly Training, AWP and ENGM that had no measurable effect in a finished run."""

    def largest(key: str) -> float:
        return max(entry.get(key, 0) for entry in history)

    moved, rise, clipped = largest("simplified_by"), largest("awp_rise"), largest("clipped_share")
    radius = make_threat(settings.norm, settings.eps or None).as_ball(CIFAR_VALUES).eps
    curriculum = method_named(settings.method).curriculum
    sentences = []
    if curriculum and moved < _LEAST_SHARE_OF_RADIUS * radius:
        sentences.append(
            f"Friendly Training had no measurable effect: it moved an input by {moved:.2g} on average, beside "
            f"{'a' if settings.eps else 'the usual'} radius of {radius:.2g}. Raise --{curriculum}-rate or --ft-ratio."
        )
    if settings.value_of(AWP_GAMMA) and rise < _LEAST_SHARE_OF_LOSS:
        sentences.append(
            f"AWP had no measurable effect: it raised the loss by {rise:.2%}. Raise --awp-gamma, or lower --awp-warmup."
        )
    if outer_named(settings.outer).clips and clipped < _LEAST_SHARE_CLIPPED:
        sentences.append(
            f"ENGM had no measurable effect: it clipped at most {clipped:.2%} of an epoch's examples. Lower --alpha."
        )
    return sentences
