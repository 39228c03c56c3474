"""Finding the normalisation that an outside checkpoint was trained with."""

import math

import torch
from torch import Tensor, nn

from .errors import ModelError
from .normalization import NAMED, NONE, Normalization, Normalized
from .wording import cause, dimensions

_BY_CHANNELS = {3: ("cifar10", "cifar10-narrow", "cifar100", "imagenet", "half"), 1: ("mnist", "half")}
_BATCH, _ROUND = 50, 250
_SIGNIFICANCE = 0.001
# A wrong normalisation can be truly more accurate: extra contrast gains a robust model a point or two.
_MARGIN = 0.03


def choose_normalization(network: nn.Module, x: Tensor, y: Tensor) -> tuple[Normalization, str]:
    """The candidate that clearly beats every other on the same images, and a sentence saying so."""
    if x.ndim != 4:
        return NONE, "The inputs are not images, so they are not normalised."
    candidates = [NONE, *(NAMED[name] for name in _BY_CHANNELS.get(x.shape[1], ("half",)))]
    y = y.cpu()
    outputs: dict[Normalization, list[Tensor]] = {candidate: [] for candidate in candidates}
    for part in x.split(_ROUND):  # a clearly beaten candidate sits out the later rounds
        for candidate in candidates:
            outputs[candidate].append(_logits(network, candidate, part))
        logits = {candidate: torch.cat(parts) for candidate, parts in outputs.items()}
        _check_outputs(list(logits.values()), y)
        correct = {candidate: _correct(values, y) for candidate, values in logits.items()}
        best = max(candidates, key=lambda candidate: int(correct[candidate].sum()))
        candidates = [candidate for candidate in candidates if not _clearly_beats(correct[best], correct[candidate])]

    def score(candidate: Normalization) -> str:
        return f"{100 * correct[candidate].float().mean():.1f}%"

    if not all(torch.allclose(logits[best], logits[other], rtol=1e-4, atol=1e-4) for other in candidates):
        ranked = sorted(candidates, key=lambda candidate: -int(correct[candidate].sum()))
        close = ", ".join(f"{_label(candidate)} {score(candidate)}" for candidate in ranked)
        raise ModelError(
            f"No normalisation clearly wins on {len(x)} images: {close}. "
            "Pass the one the model was trained with as --normalize."
        )
    chosen = candidates[0]
    beaten = [candidate for candidate in outputs if candidate not in candidates]
    if not beaten:
        return chosen, "Normalisation: none, since the model's outputs are the same under every candidate."
    rival = max(beaten, key=lambda candidate: float(correct[candidate].float().mean()))
    return chosen, (
        f"Normalisation: {_label(chosen)}, with {score(chosen)} correct on {len(x)} images "
        f"against {score(rival)} for the next best, {rival} (--normalize overrides it)."
    )


def _logits(network: nn.Module, candidate: Normalization, x: Tensor) -> Tensor:
    model = Normalized(network, candidate)
    modes = [(module, module.training) for module in network.modules()]
    try:
        # Each candidate draws the same random numbers, and the caller's generators do not move.
        with torch.no_grad(), torch.random.fork_rng([x.device] if x.is_cuda else []):
            model.to(x.device).eval()
            return torch.cat([model(batch).float().cpu() for batch in x.split(_BATCH)])
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise ModelError(f"The model gives no logits for {dimensions(x.shape[1:])} images ({cause(error)}).") from error
    finally:
        for module, training in modes:
            module.training = training


def _check_outputs(logits: list[Tensor], y: Tensor) -> None:
    if logits[0].ndim != 2:
        raise ModelError(f"The model's output is {dimensions(logits[0].shape)}, not one row of logits for each image.")
    if logits[0].shape[1] <= y.max():
        raise ModelError(f"The model has {logits[0].shape[1]} outputs, but the labels need {int(y.max()) + 1}.")
    if not any(values.isfinite().all() for values in logits):
        raise ModelError("The model's logits are NaN or infinite under every normalisation.")


def _correct(logits: Tensor, y: Tensor) -> Tensor:
    return (logits.argmax(1) == y[: len(logits)]) & logits.isfinite().all(1)


def _clearly_beats(first: Tensor, second: Tensor) -> bool:
    """McNemar's exact test on the images where the two disagree, and a margin on top."""
    wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
    by_chance: float = sum(math.comb(wins + losses, count) for count in range(losses + 1)) / 2 ** (wins + losses)
    return by_chance < _SIGNIFICANCE and wins - losses >= _MARGIN * len(first)


def _label(candidate: Normalization) -> str:
    return "none" if candidate == NONE else f"{candidate} ({candidate.numbers})"
