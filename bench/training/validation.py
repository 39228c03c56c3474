"""Accuracy on the held-out training images, which chooses the best epoch."""

from dataclasses import replace

import torch

from bench.attacks.pgd import worst_iterate
from bench.attacks.verify import Judge
from bench.data.split import Split
from bench.errors import AttackError, RunError
from bench.hardware.devices import generator_for
from bench.training.step import Stepper


def validate(stepper: Stepper, examples: Split, seed: int) -> dict[str, float]:
    """Clean and PGD-10 accuracy in percent, from the same random starts in every epoch. The model is in eval mode."""
    stepper.refresh()
    threat, judge = replace(stepper.threat, steps=10), Judge(stepper.model, stepper.searcher.rows)
    clean = robust = 0
    try:
        for batch, indices in enumerate(torch.arange(len(examples)).split(8 * stepper.searcher.rows)):
            x = examples.inputs(indices)
            y = examples.labels[indices].to(x.device)
            correct = judge.logits(x).argmax(1) == y
            x, y = x[correct], y[correct]
            clean, robust = clean + len(y), robust + len(y)
            if threat.eps and len(y):
                points = worst_iterate(
                    stepper.searcher, threat, x, y, generator_for(x.device, seed, batch, "validation")
                )
                robust -= int(judge.breaks(threat, points, x, y).sum())
    except AttackError:
        raise RunError(
            f"The model's outputs stopped being finite after step {stepper.updates_made}. "
            "The checkpoints of earlier epochs are untouched. Try a lower --lr, in a new --out."
        ) from None
    return {"val_clean": 100 * clean / len(examples), "val_robust": 100 * robust / len(examples)}
