"""The verifier of every attack: the user's unmodified model, in fp32."""

import torch
from torch import Tensor

from bench.attacks.attack_model import Network
from bench.attacks.modes import autotuned_convolutions, full_precision
from bench.errors import AttackError
from bench.threats import Threat

# A random model is drawn this often to choose between points, and then this often afresh to give the figure.
_DRAWS = (32, 64)


class Verifier:
    def __init__(self, model: Network, rows: int = 250) -> None:
        self.model = model
        self.rows = rows

    def logits(self, x: Tensor) -> Tensor:
        # The batches come in ever new sizes, and cuDNN would time every convolution again for each.
        with torch.no_grad(), full_precision(x.device), autotuned_convolutions(False):
            # The model gets a clone, since it may normalise its input in place.
            batches = [part.clone(memory_format=torch.contiguous_format) for part in x.split(self.rows)]
            logits = torch.cat([self.model(batch) for batch in batches]).float()
        if not logits.isfinite().all():
            raise AttackError("The model gives NaN or infinite logits, so it has no accuracy. Check its weights.")
        return logits

    def chances(self, x: Tensor, y: Tensor) -> Tensor:
        """Return two independent estimates of a random model's chance of the right answer.

        Each draw is a call of its own, since a model may draw once for a whole batch.
        """
        correct = torch.stack([self.logits(x).argmax(1) == y for _ in range(sum(_DRAWS))], 1).float()
        return torch.stack([part.mean(1) for part in correct.split(list(_DRAWS), 1)], 1)

    def breaks(self, threat: Threat, points: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Say which points the threat allows and the model misclassifies as the threat asks."""
        broken = torch.zeros_like(y, dtype=torch.bool)
        moved = (points != x).flatten(1).any(1).nonzero()[:, 0]
        if len(moved):
            wrong = moved[threat.succeeds(self.logits(threat.clip(points[moved].nan_to_num(0.0))), y[moved])]
            if len(wrong):
                broken[wrong] = threat.contains(points[wrong], x[wrong])
        return broken
