"""A run's loss, built in or the user's own, as a function of a batch."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench.errors import UsageError
from bench.pieces.calling import LOSS, Bound, Context, shown
from bench.pieces.naming import piece_from
from bench.training import losses
from bench.training.methods import method_row
from bench.training.settings import TrainSettings


class Objective:
    def __init__(self, settings: TrainSettings) -> None:
        built_in = method_row(settings.method).loss
        self.piece = Bound(piece_from(getattr(losses, built_in) if built_in else settings.method), LOSS)
        if built_in:
            values = {name: getattr(settings, name) for name in self.piece.keywords}
            self.piece.piece = self.piece.piece.given({name: v for name, v in values.items() if v is not None})
        self.piece.checked()

    def losses(self, model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor, context: Callable[[], Context]) -> Tensor:
        # Clones, since a model may normalise its input in place.
        values = self.piece(model, x.clone(), x_adv.clone(), y, context=context)
        if not isinstance(values, Tensor) or values.shape != y.shape:
            raise UsageError(
                f"{self.piece.where} must return one loss per example, shape {tuple(y.shape)}; "
                f'it gave {shown(values)}. Use reduction="none".'
            )
        if torch.is_grad_enabled() and not values.requires_grad:
            raise UsageError(
                f"The losses of {self.piece.where} have no gradient: compute them from model(…), without detaching."
            )
        return values
