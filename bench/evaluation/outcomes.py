"""What attacks leave of each example, for models that are random and models that are not."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Outcome:
    """Each example's chance of the right answer at the worst point found: 0 or 1, unless the model is random.

    There are two estimates. The first chooses between points. The second is reported, and its draws chose nothing.
    """

    chances: Tensor

    def __len__(self) -> int:
        return len(self.chances)

    @property
    def standing(self) -> Tensor:
        """Say for each example whether it can still be classified correctly."""
        return self.chances[:, 0] > 0

    @property
    def count(self) -> int:
        """Count the examples that are left correct, to the nearest whole one."""
        return round(float(self.chances[:, 1].double().sum()))

    @property
    def percent(self) -> float:
        return 100 * self.count / len(self)

    def first(self, count: int | None) -> "Outcome":
        return Outcome(self.chances[:count])

    def is_lower_than(self, other: "Outcome") -> Tensor:
        """Say for each example whether a more harmful point is known here than in `other`."""
        return self.chances[:, 0] < other.chances[:, 0]

    def lowered(self, indices: Tensor, chances: Tensor) -> "Outcome":
        """Return the outcome with these examples' new chances, wherever they are no higher."""
        lower = chances[:, 0] <= self.chances[indices, 0]
        return Outcome(self.chances.index_copy(0, indices[lower], chances[lower]))


def verdicts(outcomes: dict[str, Outcome]) -> dict[str, str]:
    """Write each outcome as a result stores it: a 1 for each example that is still correct, and otherwise a 0."""
    return {key: _written(outcome.standing) for key, outcome in outcomes.items()}


def expected_verdicts(outcomes: dict[str, Outcome]) -> dict[str, str]:
    """Write a random model's outcomes. As many examples as are expected to be correct get a 1, the likeliest first.

    A stronger attack's survivors are among a weaker one's, so that intersecting them invents no break.
    """
    examples = len(outcomes["best_known"])
    least = min(outcome.count for outcome in outcomes.values() if len(outcome) == examples)
    counts = {key: outcome.count for key, outcome in outcomes.items()} | {"best_known": least}
    written: dict[str, str] = {}
    kept = torch.zeros(examples, dtype=torch.bool)
    strongest_first = sorted(
        outcomes, key=lambda key: (len(outcomes[key]) < examples, counts[key], key != "best_known")
    )
    for key in strongest_first:
        outcome = outcomes[key]
        if len(outcome) < examples:  # AutoAttack on the first few can only follow the whole figures loosely.
            kept = torch.tensor([verdict == "1" for verdict in written["best_known"]])
        # Chances are at most one, so adding two puts the stronger attack's survivors before all others.
        order = (outcome.chances[:, 1] + 2 * kept[: len(outcome)]).argsort(descending=True, stable=True)
        kept = order.argsort() < counts[key]
        written[key] = _written(kept)
    return {key: written[key] for key in outcomes}


def _written(kept: Tensor) -> str:
    return "".join(map(str, kept.int().tolist()))
