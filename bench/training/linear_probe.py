"""Starting a fine-tuning from a logistic regression on the frozen features.

A fresh head needs more updates than a small data set gives it, so that fine-tuning would end below this probe.
"""

import warnings
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from bench.attacks.modes import eval_mode
from bench.hardware.cluster import Cluster
from bench.models.heads import Layer, head_layers
from bench.models.normalization_choice import clearly_better
from bench.progress import Progress
from bench.training.feed import Feed

_MOST_EXAMPLES = 10_000
_MOST_ITERATIONS = 200
_ABSENT_CLASS_LOGIT = -20.0
_ROUNDING = 0.02  # This is a share of the largest logit. A GPU may compute with ten bits.
# A trained head, which may be a robust one, gives way only to a probe that is surely this much more accurate.
_LEAD, _SIGNIFICANCE = 0.05, 0.01


def start_head_from_probe(
    model: nn.Module, feed: Feed, cluster: Cluster, progress: Progress, *, head_is_new: bool
) -> None:
    """Set the head of `model` to a probe, which is fitted on training examples only, without augmentation or attack."""
    with eval_mode(model), torch.no_grad():
        layers = head_layers(model, feed.sample())
        if not _is_linear_head(model, layers, feed.sample()):
            progress.note("The head is no plain linear layer, so it does not start from a probe.")
            return
        # One process fits it, so that all begin with the very same weights.
        probe = cluster.by_leader(lambda: _probe_for(model, layers, feed, progress, head_is_new))
        if probe is None:
            return
        weight, bias = probe
        if len(layers[0].weight) == 1:  # A single output speaks for class 1 against class 0.
            weight, bias = weight[1:] - weight[:1], bias[1:] - bias[:1]
        for layer, part in zip(layers, weight.split([layer.weight[0].numel() for layer in layers], 1), strict=True):
            layer.weight.copy_(len(layers) * part.view_as(layer.weight))  # The network averages its heads.
            if layer.bias is not None:
                layer.bias.copy_(bias)


def _is_linear_head(model: nn.Module, layers: list[Layer], x: Tensor) -> bool:
    """Say whether the model's answers follow from these layers alone, each applied to one vector for each example."""
    features, logits = _features_and_logits(model, layers, x)
    if not layers or len(features) != len(layers):
        return False
    outputs = []
    for layer in layers:
        if features[layer].shape != (len(x), layer.weight[0].numel()):
            return False
        outputs.append(nn.functional.linear(features[layer], layer.weight.flatten(1), layer.bias))
    if len({output.shape for output in outputs}) > 1:
        return False
    expected = torch.stack(outputs).mean(0)
    if expected.shape[1] == 1:
        expected = torch.cat([torch.zeros_like(expected), expected], 1)
    if expected.shape != logits.shape:
        return False
    # A final log-softmax does no harm, so both sides get one.
    difference = (expected.log_softmax(1) - logits.log_softmax(1)).abs().max()
    return bool(difference <= _ROUNDING * expected.abs().max() + 1e-6)


def _features_and_logits(model: nn.Module, layers: list[Layer], x: Tensor) -> tuple[dict[nn.Module, Tensor], Tensor]:
    """Run the model, and keep what each of `layers` was given."""
    features: dict[nn.Module, Tensor] = {}

    def keep(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        features[layer] = inputs[0].flatten(1).float()

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(keep))
        return features, model(x)


def _probe_for(
    model: nn.Module, layers: list[Layer], feed: Feed, progress: Progress, head_is_new: bool
) -> tuple[Tensor, Tensor] | None:
    """Fit the probe's weight and bias. None if the present head should stay."""
    chosen = torch.arange(min(len(feed.train), _MOST_EXAMPLES))  # The feed holds them in a random order.
    batches, answers = [], []
    with progress.task("linear probe", len(chosen)) as advance:
        for indices in chosen.split(feed.settings.batch_size):
            x = feed.train.inputs(indices).to(feed.device)
            by_layer, logits = _features_and_logits(model, layers, feed.layout(x) if feed.layout else x)
            batches.append(torch.cat([by_layer[layer] for layer in layers], 1).cpu())
            answers.append(logits.argmax(1).cpu())
            advance(len(indices))
    features, labels = torch.cat(batches), feed.labels.cpu()[chosen]  # These labels have --label-noise applied.
    has_bias = all(layer.bias is not None for layer in layers)

    def fit(rows: slice) -> tuple[Tensor, Tensor]:
        return _logistic_regression(features[rows], labels[rows], feed.classes, has_bias)

    if not features.isfinite().all():
        return None  # Training will say that the outputs are not finite.
    if not head_is_new:
        # Each half of the examples is classified by a probe that was fitted on the other half.
        even, odd = slice(0, None, 2), slice(1, None, 2)
        predicted = torch.empty_like(labels)
        for fitted_on, tried_on in [(even, odd), (odd, even)]:
            predicted[tried_on] = nn.functional.linear(features[tried_on], *fit(fitted_on)).argmax(1)
        if not clearly_better(predicted == labels, torch.cat(answers) == labels, _SIGNIFICANCE, _LEAD):
            return None
    progress.note(f"The head starts from a logistic regression on the features of {len(labels):,} training examples.")
    return fit(slice(None))


def _logistic_regression(features: Tensor, labels: Tensor, classes: int, has_bias: bool) -> tuple[Tensor, Tensor]:
    """Fit it with scikit-learn's default penalty, and return a weight and a bias with a row for every class."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    weight, bias = torch.zeros(classes, features.shape[1]), torch.full((classes,), _ABSENT_CLASS_LOGIT)
    present = labels.unique()
    if len(present) == 1:
        return weight, bias.index_fill(0, present, 0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Training goes on from wherever it stops.
        warnings.filterwarnings("ignore", "The number of unique classes")  # A class may have only one example.
        fitted = LogisticRegression(fit_intercept=has_bias, max_iter=_MOST_ITERATIONS).fit(features.numpy(), labels)
    rows = torch.from_numpy(np.column_stack([fitted.coef_, fitted.intercept_])).float()
    if len(present) == 2:  # scikit-learn then gives one row, for the second class against the first.
        rows = torch.cat([-rows, rows]) / 2
    weight[present], bias[present] = rows[:, :-1], rows[:, -1]
    return weight, bias
