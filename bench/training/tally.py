"""What the updates of one epoch saw, reduced to the numbers in the history."""

from typing import NamedTuple

import torch
from torch import Tensor

from bench.errors import Diverged
from bench.hardware.cluster import Cluster
from bench.records.divergence import Divergence

# Looking at the values makes the host wait for the device, so it is done only this often.
_UPDATES_BETWEEN_CHECKS = 25
_QUANTILES = {"norm_p10": 0.1, "norm_median": 0.5, "norm_p90": 0.9}


class Observed(NamedTuple):
    """What an update saw, left on the device. All but the last have one value per example."""

    losses: Tensor
    weights: Tensor
    norms: Tensor
    gradient_norm: Tensor


class LossDiverged(Diverged):
    """It is found some updates late, so it carries the step at which it happened."""

    divergence: Divergence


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
            self._check_the_latest()

    def _check_the_latest(self) -> None:
        if unchecked := self._seen[self._checked :]:
            sums = self._cluster.sum(torch.stack([seen.losses.sum() + seen.gradient_norm for seen in unchecked]))
            if len(not_finite := (~sums.isfinite()).nonzero()):
                step = self._first_update + self._checked + int(not_finite[0]) + 1
                error = LossDiverged(
                    f"The loss or its gradient stopped being finite at step {step} (epoch {self._epoch}). "
                    f"The checkpoints of earlier epochs are untouched. {self._advice} a lower --lr, in a new --out."
                )
                error.divergence = Divergence(self._epoch, step, "The loss or its gradient stopped being finite.")
                raise error
        self._checked = len(self._seen)

    def summary(self) -> dict[str, float]:
        self._check_the_latest()
        columns = zip(*[(seen.losses, seen.weights, seen.norms) for seen in self._seen], strict=True)
        of_all_processes = self._cluster.gather(torch.stack([torch.cat(column) for column in columns]).cpu())
        losses, weights, norms = torch.cat(of_all_processes, dim=1).double()
        summary = {"loss": losses.mean()}
        if self._alpha is not None:
            batch_squares = torch.stack([seen.gradient_norm for seen in self._seen]).square().mean().cpu()
            summary |= {name: norms.quantile(share) for name, share in _QUANTILES.items()}
            summary["clipped_share"] = (norms > self._alpha).double().mean()
            summary["mean_weight"] = weights.mean()
            # This is E‖wᵢgᵢ‖² − ‖E wᵢgᵢ‖², the spread of what the optimiser averages.
            summary["gradient_variance"] = ((weights * norms).square().mean() - batch_squares).clamp_min(0)
        return {name: float(value) for name, value in summary.items()}
