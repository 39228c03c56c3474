"""What the updates of one epoch saw, reduced to the numbers in the history."""

from typing import NamedTuple

import torch
from torch import Tensor

from bench.errors import Diverged
from bench.hardware.cluster import Cluster
from bench.methods import method_named
from bench.norms import NORMS
from bench.records.run import History
from bench.training.settings import TrainSettings

# Looking at the values makes the host wait for the device, so it is done only this often.
_UPDATES_BETWEEN_CHECKS = 25
_QUANTILES = {"norm_p10": 0.1, "norm_median": 0.5, "norm_p90": 0.9}
_LEAST_SHARE_OF_RADIUS, _LEAST_SHARE_OF_LOSS, _LEAST_SHARE_CLIPPED = 0.01, 0.001, 0.01


class Observed(NamedTuple):
    """What an update saw, left on the device. All but the last are per example."""

    losses: Tensor
    weights: Tensor
    norms: Tensor
    gradient_norm: Tensor


class Tally:
    def __init__(
        self, epoch: int, first_update: int, alpha: float | None, cluster: Cluster, suspects: list[str]
    ) -> None:
        """`suspects` are the user's plug-ins, for a message about a value that is not finite."""
        self._advice = f"Check {' and '.join(suspects)}, or try" if suspects else "Try"
        self._epoch, self._first_update, self._alpha, self._cluster = epoch, first_update, alpha, cluster
        self._seen: list[Observed] = []
        self._checked = 0

    def add(self, observed: Observed) -> None:
        self._seen.append(observed)
        if len(self._seen) - self._checked == _UPDATES_BETWEEN_CHECKS:
            self._check()

    def _check(self) -> None:
        if unchecked := self._seen[self._checked :]:
            sums = self._cluster.sum(torch.stack([seen.losses.sum() + seen.gradient_norm for seen in unchecked]))
            if len(bad := (~sums.isfinite()).nonzero()):
                raise Diverged(
                    f"The loss or its gradient stopped being finite at step "
                    f"{self._first_update + self._checked + int(bad[0]) + 1} (epoch {self._epoch}). "
                    f"The checkpoints of earlier epochs are untouched. {self._advice} a lower --lr, in a new --out."
                )
        self._checked = len(self._seen)

    def summary(self) -> dict[str, float]:
        self._check()
        own = torch.stack([torch.cat(column) for column in list(zip(*self._seen, strict=True))[:3]]).cpu()
        losses, weights, norms = torch.cat(self._cluster.gather(own), dim=1).double()
        summary = {"loss": losses.mean()}
        if self._alpha is not None:
            batch_squares = torch.stack([seen.gradient_norm for seen in self._seen]).square().mean().cpu()
            summary |= {name: norms.quantile(share) for name, share in _QUANTILES.items()} | {
                "clipped_share": (norms > self._alpha).double().mean(),
                "mean_weight": weights.mean(),
                # E‖wᵢgᵢ‖² − ‖E wᵢgᵢ‖²: the spread of what the optimiser averages.
                "gradient_variance": ((weights * norms).square().mean() - batch_squares).clamp_min(0),
            }
        return {name: float(value) for name, value in summary.items()}


class Effects:
    """How much Friendly Training and AWP really do, summed on the device so that nothing waits for it."""

    def __init__(self, norm: str, device: torch.device) -> None:
        self._norm = NORMS[norm]
        self.sums = torch.zeros(2, 2, device=device)  # distance and examples; rise and loss

    def simplified(self, x: Tensor, simple: Tensor) -> None:
        self.sums[0, 0] += self._norm.size(simple.detach() - x).sum()
        self.sums[0, 1] += len(x)

    def perturbed(self, rise: Tensor, losses: Tensor) -> None:
        self.sums[1] += torch.stack([rise, losses.detach().abs().sum()])

    def summary(self, sums: Tensor) -> dict[str, float]:
        """For the history of the epoch just ended, given all processes' `sums`."""
        pairs = zip(("simplified_by", "awp_rise"), sums.tolist(), strict=True)
        self.sums.zero_()
        return {name: total / count for name, (total, count) in pairs if count}


def idle_parts(settings: TrainSettings, history: History) -> list[str]:
    """A sentence for each of Friendly Training, AWP and ENGM that had no measurable effect in a finished run."""
    keys = ("simplified_by", "awp_rise", "clipped_share")
    moved, rise, clipped = (max(entry.get(key, 0) for entry in history) for key in keys)
    radius, curriculum = settings.eps or NORMS[settings.norm].eps, method_named(settings.method).curriculum
    sentences = []
    if curriculum and moved < _LEAST_SHARE_OF_RADIUS * radius:
        sentences.append(
            f"Friendly Training had no measurable effect: it moved an input by {moved:.2g} on average, beside "
            f"{'a' if settings.eps else 'the usual'} radius of {radius:.2g}. Raise --{curriculum}-rate or --ft-ratio."
        )
    if settings.awp_gamma and rise < _LEAST_SHARE_OF_LOSS:
        sentences.append(
            f"AWP had no measurable effect: it raised the loss by {rise:.2%}. Raise --awp-gamma, or lower --awp-warmup."
        )
    if settings.alpha and settings.outer != "msgd" and clipped < _LEAST_SHARE_CLIPPED:
        sentences.append(
            f"ENGM had no measurable effect: it clipped at most {clipped:.2%} of an epoch's examples. Lower --alpha."
        )
    return sentences
