"""What an attack climbs, given as the gradient it sends back from the logits.

Attacks normalise each example's input gradient, so an output gradient only has to be right up to a positive factor.
"""

import torch
from torch import Tensor

from bench.threats import Threat


def is_class(logits: Tensor, y: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == y[:, None]


def margin(logits: Tensor, y: Tensor, rivals: Tensor | None = None) -> Tensor:
    """Return how far the best rival class is ahead of the label. It is positive for a misclassified example."""
    others = is_class(logits, y) if rivals is None else ~rivals
    return logits.masked_fill(others, -torch.inf).amax(1) - logits.gather(1, y[:, None])[:, 0]


def toward_rivals(logits: Tensor, y: Tensor, rivals: Tensor) -> Tensor:
    """Return the gradient of logsumexp over the rivals minus the label's logit."""
    return logits.masked_fill(~rivals, -torch.inf).softmax(1) - is_class(logits, y).to(logits.dtype)


def score(threat: Threat, logits: Tensor, y: Tensor, rivals: Tensor) -> Tensor:
    """Return what a search raises above zero: the rivals' margin, or that of whichever class has already won."""
    overall = margin(logits, y)
    if threat.targeted:
        return -overall
    return torch.where(overall > 0, overall, margin(logits, y, rivals))


def toward_success(threat: Threat, logits: Tensor, y: Tensor, rivals: Tensor) -> Tensor:
    """Return the output gradient that raises `score`."""
    if not threat.targeted:
        return toward_rivals(logits, y, rivals)
    # Push down the rivals that are near the top, whatever the scale of the logits.
    nearness = 0.5 * margin(logits, y).abs()[:, None] + 0.05 * logits.std(1, keepdim=True)
    return -toward_rivals(logits / nearness.clamp_min(1e-20), y, rivals)


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """Return the cross-entropy's gradient divided by 1 − p(y), which does not vanish on confident examples.

    `y` may also hold a row of probabilities for each example.
    """
    if y.ndim == 2:
        return divergence(logits, y)
    return toward_rivals(logits, y, ~is_class(logits, y))


def divergence(logits: Tensor, clean_probabilities: Tensor) -> Tensor:
    """Return the gradient of KL(clean ‖ softmax(logits)), its largest entry scaled to one."""
    output_gradient = logits.softmax(1) - clean_probabilities
    # The entries sum to zero. Near p = 1 the top class's entry is lost to rounding; the others still give it.
    top = is_class(logits, clean_probabilities.argmax(1))
    rest = output_gradient.masked_fill(top, 0)
    output_gradient = rest - top * rest.sum(1, keepdim=True)
    return output_gradient / output_gradient.abs().amax(1, keepdim=True).clamp_min(
        torch.finfo(output_gradient.dtype).tiny
    )
