"""Finding the normalisation that an outside checkpoint was trained with."""

import torch
from torch import Tensor, nn

from bench.errors import ModelError
from bench.models.normalization import NAMED, NONE, Normalization, Normalized
from bench.models.outputs import ModelFailure, in_eval_mode
from bench.wording import dimensions

_BY_CHANNELS = {3: ("cifar10", "cifar10-narrow", "cifar100", "imagenet", "half"), 1: ("mnist", "half")}
_BATCH_SIZE, _IMAGES_IN_A_ROUND = 50, 100
_SIGNIFICANCE = 0.003  # This is three standard errors.
# Too much contrast can make an underfitted model, as any robust one is, truly more accurate by a few points.
_MARGIN, _MARGIN_WITH_MORE_CONTRAST = 0.01, 0.05


def choose_normalization(
    network: nn.Module, x: Tensor, y: Tensor, rows: int | None = None
) -> tuple[Normalization, str]:
    """Return the candidate that clearly beats every other on the same images, and a sentence that says so.

    `rows` is the most images in one pass.
    """
    if x.ndim != 4:
        return NONE, "The inputs are not images, so they are not normalised."
    candidates = [NONE, *(NAMED[name] for name in _BY_CHANNELS.get(x.shape[1], ("half",)))]
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))  # The data may be sorted by class.
    y = y.cpu()[order]
    outputs: dict[Normalization, list[Tensor]] = {candidate: [] for candidate in candidates}
    for part in order.split(_IMAGES_IN_A_ROUND):  # A clearly beaten candidate sits out the later rounds.
        for candidate in candidates:
            outputs[candidate].append(_logits(network, candidate, x[part], min(_BATCH_SIZE, rows or _BATCH_SIZE)))
        logits = {candidate: torch.cat(parts) for candidate, parts in outputs.items()}
        _check_outputs(list(logits.values()), y)
        correct = {candidate: _correct(values, y) for candidate, values in logits.items()}
        best = max(candidates, key=lambda candidate: int(correct[candidate].sum()))
        if len(y.unique()) > 1:  # On one class, a candidate that always predicts it would win.
            candidates = [other for other in candidates if not _clearly_beats(best, other, correct)]
        if len(candidates) == 1:
            break

    accuracy = {candidate: 100 * float(right.float().mean()) for candidate, right in correct.items()}
    if not all(torch.allclose(logits[best], logits[other], rtol=1e-4, atol=1e-4) for other in candidates):
        ranked = sorted(candidates, key=accuracy.__getitem__, reverse=True)
        close = ", ".join(f"{_label(candidate)} {accuracy[candidate]:.1f}%" for candidate in ranked)
        raise ModelError(
            f"No normalisation clearly wins on {len(x)} images: {close}. "
            "Pass the one the model was trained with as --normalize; if all are far too low, check --arch."
        )
    chosen = candidates[0]
    beaten = [candidate for candidate in outputs if candidate not in candidates]
    if not beaten:
        return chosen, "Normalisation: none, since the model's outputs are the same under every candidate."
    rival = max(beaten, key=accuracy.__getitem__)
    return chosen, (
        f"Normalisation: {_label(chosen)}, with {accuracy[chosen]:.1f}% correct on {len(correct[chosen])} images "
        f"against {accuracy[rival]:.1f}% for the next best, {rival} (--normalize overrides it)."
    )


def _logits(network: nn.Module, candidate: Normalization, x: Tensor, batch_size: int) -> Tensor:
    model = Normalized(network, candidate).to(x.device)
    try:
        # Each candidate draws the same random numbers, and the caller's generators do not move.
        with torch.no_grad(), in_eval_mode(model), torch.random.fork_rng([x.device] if x.is_cuda else []):
            return torch.cat([model(batch).float().cpu() for batch in x.split(batch_size)])
    except ModelFailure as error:
        raise ModelError(str(error)) from error


def _check_outputs(logits: list[Tensor], y: Tensor) -> None:
    if logits[0].ndim != 2:
        raise ModelError(f"The model's output is {dimensions(logits[0].shape)}, not one row of logits for each image.")
    if logits[0].shape[1] <= y.max():
        raise ModelError(f"The model has {logits[0].shape[1]} outputs, but the labels need {int(y.max()) + 1}.")
    if not any(values.isfinite().all() for values in logits):
        raise ModelError("The model's logits are NaN or infinite under every normalisation.")


def _correct(logits: Tensor, y: Tensor) -> Tensor:
    return (logits.argmax(1) == y[: len(logits)]) & logits.isfinite().all(1)


def clearly_better(first: Tensor, second: Tensor, level: float, margin: float = 0) -> bool:
    """Say whether `first` is right more often than `second`, by over `margin` of the examples, in McNemar's test."""
    from scipy.stats import binomtest

    wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
    # Counting a win as a loss takes two off the lead, so this takes off the margin.
    counted = wins - round(margin * len(first) / 2)
    return 2 * counted > wins + losses and bool(binomtest(counted, wins + losses).pvalue < level)


def _clearly_beats(first: Normalization, second: Normalization, correct: dict[Normalization, Tensor]) -> bool:
    margin = _MARGIN_WITH_MORE_CONTRAST if min(first.std) < min(second.std) else _MARGIN
    return clearly_better(correct[first], correct[second], _SIGNIFICANCE, margin)


def _label(candidate: Normalization) -> str:
    return "none" if candidate == NONE else f"{candidate} ({candidate.numbers})"
