"""Bringing the examples to a network in the layout that it takes, and its outputs back as logits."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bench.data.layouts import LaidOutNetwork, Layout, named_layout
from bench.data.split import Dataset, Split
from bench.errors import ModelError, UsageError
from bench.models.normalization import Normalization, Normalized
from bench.models.normalization_choice import clearly_better
from bench.opening.probing import Probed, probe
from bench.progress import Progress
from bench.records.run import Card
from bench.wording import dimensions

_EXAMPLES_COMPARED, _BATCH_SIZE = 200, 25
_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Fit:
    """A network, and how to call it on one data set."""

    network: nn.Module
    layout: Layout | None  # in which it takes the examples, if not as we hold them
    probed: Probed
    device: torch.device

    def model(self, normalization: Normalization) -> Normalized:
        model = Normalized(_laid_out(self.network, self.layout), normalization, self.probed.calling)
        return model.to(self.device)

    def input_shape(self, split: Split) -> tuple[int, ...]:
        """Give the shape of one example as the bare network takes it."""
        return self.layout.shape if self.layout else split.shape

    def sample(self, split: Split) -> Tensor:
        """Give a few examples as the bare network takes them."""
        x = split.inputs(torch.arange(min(8, len(split)))).to(self.device)
        return self.layout(x) if self.layout else x


def fitted(
    network: nn.Module,
    name: str,
    dataset: Dataset,
    split: Split,
    normalization: Normalization,
    device: torch.device,
    progress: Progress,
    *,
    layout: str | None,
    card: Card | None,
    trained: bool,
    rows: int | None,
) -> Fit:
    """Find the layout in which the network takes the examples, and probe it there.

    The `layout` that the user names comes first, and then the card's. Otherwise channels come first, unless the
    network runs only on the array as it is stored, or is `trained` and clearly does better on it.
    """
    sample = split.inputs(torch.arange(min(2, len(split), rows or 2))).to(device)
    classes = card.classes if card else len(dataset.class_names) or dataset.classes

    def fit_for(layout: Layout | None, hint: bool = True) -> Fit:
        return Fit(network, layout, probe(_laid_out(network, layout), name, sample, classes, hint=hint), device)

    stored = named_layout("stored", dataset, split.shape)
    if layout:
        return fit_for(named_layout(layout, dataset, split.shape))
    if card:
        return fit_for(_layout_in_training(card, dataset, split.shape))
    if not stored:
        return fit_for(None)

    as_stored = None
    with suppress(ModelError):
        as_stored = fit_for(stored, hint=False)
    try:
        channels_first = fit_for(None)
    except ModelError:
        if as_stored is None:
            raise
        progress.note(f"The model takes the examples only as they are stored, {stored}.")
        return as_stored
    if not (as_stored and trained):
        return channels_first

    normalization.check_fits(split.shape)
    compared = split.spread(_EXAMPLES_COMPARED).to(device)
    answers = [predictions(fit.model(normalization), compared, rows) for fit in (channels_first, as_stored)]
    return as_stored if _stored_layout_wins(answers, compared, stored, progress) else channels_first


@torch.no_grad()
def predictions(model: nn.Module, split: Split, rows: int | None) -> Tensor:
    """Give the class that the model names for each example, with at most `rows` examples in a pass."""
    predicted = []
    for indices in torch.arange(len(split)).split(min(_BATCH_SIZE, rows or _BATCH_SIZE)):
        torch.manual_seed(0)  # A random model then draws the same in each comparison.
        predicted.append(model(split.inputs(indices)).argmax(1))
    return torch.cat(predicted).cpu()


def _laid_out(network: nn.Module, layout: Layout | None) -> nn.Module:
    return LaidOutNetwork(network, layout) if layout else network


def _layout_in_training(card: Card, dataset: Dataset, shape: tuple[int, ...]) -> Layout | None:
    if card.shape == shape:
        return None
    if len(shape) == 3:
        for name in ("stored", "channels-last"):
            if (layout := named_layout(name, dataset, shape)) and layout.shape == card.shape:
                return layout
    if len(card.shape) == len(shape):
        trained, given = dimensions(card.shape), dimensions(shape)
        raise UsageError(f"The model was trained on inputs of {trained}, but the data's are {given}.")
    return Layout(card.shape)


def _stored_layout_wins(answers: list[Tensor], split: Split, stored: Layout, progress: Progress) -> bool:
    """Decide by McNemar's test for a network that runs on both layouts, as one that flattens its input does.

    `answers` are its predictions with channels first, and as stored.
    """
    # A constant answer is the same on both layouts without showing that they are alike.
    if torch.equal(*answers) and (len(answers[0].unique()) > 1 or not stored.channels_last):
        return False
    right_first, right_stored = (predicted == split.labels for predicted in answers)
    stored_wins = clearly_better(right_stored, right_first, _SIGNIFICANCE)
    first_wins = clearly_better(right_first, right_stored, _SIGNIFICANCE)
    scores = (
        f"The model runs on both layouts: of {len(split)} examples it gets {int(right_stored.sum())} right as they are "
        f"stored ({stored}) and {int(right_first.sum())} with channels first ({dimensions(split.shape)})."
    )
    if not (stored_wins or first_wins or torch.equal(right_first, right_stored)):
        raise UsageError(f"{scores} Say which it was trained on, with --layout stored or --layout channels-first.")
    chosen = "stored" if stored_wins else "channels-first"
    progress.note(f"{scores} Using --layout {chosen}.")
    return stored_wins
