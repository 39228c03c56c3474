"""Reasons to doubt a model's figures that show as soon as it meets the data."""

import torch
from torch import Tensor, nn

from bench.attacks.modes import seeded
from bench.data.faults import narrow_range
from bench.data.split import Dataset, Split
from bench.models.normalization import NONE
from bench.models.programs import is_program
from bench.opening.fitting import Fit

_ROUNDING = 1e-3  # as a share of the largest logit


def doubts_on_opening(fit: Fit, dataset: Dataset, split: Split, rows: int | None) -> dict[str, str]:
    """Give a sentence for each doubt, by the code of its flag. `rows` is the most examples in one pass."""
    flags = {}
    if not dataset.value_range and (sentence := narrow_range(split)):
        flags["narrow_range"] = sentence
    if rows != 1 and _mixes_examples(fit.model(NONE), split.inputs(torch.arange(1)).to(fit.device)):
        if is_program(fit.network):
            code, advice = "training_mode", "export or trace the model after model.eval()"
        else:
            code, advice = "batch_statistics", "give its BatchNorm running statistics, and let it follow eval()"
        flags[code] = f"An example's logits depend on the others in its batch, and so does every figure: {advice}."
    return flags


@torch.no_grad()
def _mixes_examples(model: nn.Module, x: Tensor) -> bool:
    def logits_beside(other: Tensor) -> Tensor:
        with seeded(0):  # A random model then draws the same each time.
            logits: Tensor = model(torch.cat([x, other]))[0]
        return logits

    first, again, beside_another = logits_beside(x), logits_beside(x), logits_beside(1 - x)
    return torch.equal(first, again) and bool((first - beside_another).abs().max() > _ROUNDING * first.abs().max())
