"""What the updates of one epoch saw, reduced to the numbers in the history."""

import torch

from bench.errors import Diverged
from bench.hardware.cluster import Cluster
from bench.training.step import Observed

# Looking at the values makes the host wait for the device, so it is done only this often.
_UPDATES_BETWEEN_CHECKS = 25
_QUANTILES = {"norm_p10": 0.1, "norm_median": 0.5, "norm_p90": 0.9}


class Tally:
    def __init__(
        self, epoch: int, first_update: int, alpha: float | None, cluster: Cluster, suspects: list[str]
    ) -> None:
        """`suspects` are the user's pieces, for a message about a value that is not finite."""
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
