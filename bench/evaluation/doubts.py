"""Reasons to doubt a result that can be read from its predictions and outcomes, with no further pass.

The checks that probe the model itself are in `bench.attacks.checks`.
"""

import math

from torch import Tensor

from bench.attacks.checks import Flags
from bench.evaluation.outcomes import Outcome
from bench.records.result import Flag
from bench.settings import TRANSFER
from bench.suites import attack_of

_FEWEST_TO_SHOW_A_COLLAPSE = 10  # examples
_COLLAPSED_SHARE = 0.9
_STANDARD_ERRORS_OF_LUCK = 2.5
_MOST_REFUSED_SHARE = 0.1
_TRANSFER_MARGIN = 0.002  # AutoAttack sets the same bar for Square.


def check_predictions(predicted: Tensor, labels: Tensor) -> Flags:
    """Flag a model that gives nearly every example one answer, however common that class is in the data.

    Only the examples of the other classes can show this. A constant answer cannot be attacked, so it looks robust.
    """
    favourite = int(predicted.mode().values)
    answers_to_others = predicted[labels != favourite]
    if len(labels) < _FEWEST_TO_SHOW_A_COLLAPSE or not len(answers_to_others):
        return {}
    if int((answers_to_others == favourite).sum()) < _COLLAPSED_SHARE * len(answers_to_others):
        return {}
    return {
        "collapsed": f"The model predicts class {favourite} for {int((predicted == favourite).sum())} of "
        f"{len(labels)} examples, so its robust accuracy is only that class's share of the data."
    }


def check_accuracy(correct: int, examples: int, classes: int) -> Flags:
    """Flag a clean accuracy that guessing could give by luck."""
    chance = 1 / classes
    luck = _STANDARD_ERRORS_OF_LUCK * math.sqrt(chance * (1 - chance) / examples)
    luck = min(luck, chance, (1 - chance) / 2)  # A high accuracy on a handful of examples is not held against it.
    if correct / examples > chance + luck:
        return {}
    return {
        "chance_accuracy": f"Clean accuracy is {100 * correct / examples:.2f}%, no better than guessing: check the "
        "normalisation, the architecture and the order of the classes."
    }


def check_transfer(outcomes: dict[str, Outcome]) -> Flags:
    """Flag a model that points made for another model harm more than the weakest of our attacks on itself does."""
    weakest = "pgd20" if "pgd20" in outcomes else "fast"
    white_box, transfers = outcomes[weakest], [key for key in outcomes if key.startswith(TRANSFER)]
    best = min(transfers, key=lambda key: outcomes[key].count, default=weakest)
    if white_box.count - outcomes[best].count <= max(1, _TRANSFER_MARGIN * len(white_box)):
        return {}
    return {
        "transfer_beats_white_box": f"Examples made on another model ({best}) leave {outcomes[best].percent:.1f}% "
        f"correct, and {attack_of(weakest).name} on this one {white_box.percent:.1f}%: a sign of masked gradients."
    }


def check_refused(refused: dict[str, int], attacked: int) -> list[Flag]:
    """Flag each added attack that often left the threat. A refused point counts as a survivor of that attack."""
    return [
        Flag(
            "points_refused",
            f"{attack} gave points that the threat does not allow for {count:,} of {attacked:,} examples, so what it "
            "left correct is no measure of robustness: keep its points inside with threat.project.",
            attack,
        )
        for attack, count in refused.items()
        if count > _MOST_REFUSED_SHARE * attacked
    ]
