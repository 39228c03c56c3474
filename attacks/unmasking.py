"""Undoing a final softmax."""

from torch import Tensor

from .searcher import Searcher


def are_probabilities(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-3).all())


def on_logits(searcher: Searcher, x: Tensor) -> Searcher:
    """`searcher`, with a final softmax undone."""
    network = searcher.network
    if not are_probabilities(searcher.logits(x[: min(16, searcher.rows)])):
        return searcher
    return searcher.on(lambda x: network(x).clamp_min(1e-37).log())
