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
        return self.chances[:, 0] > 0

    @property
    def count(self) -> int:
        """Of the examples left correct, to the nearest whole one."""
        return round(float(self.chances[:, 1].double().sum()))

    @property
    def percent(self) -> float:
        return 100 * self.count / len(self)

    def first(self, count: int | None) -> "Outcome":
        return Outcome(self.chances[:count])

    def lowered(self, indices: Tensor, chances: Tensor) -> "Outcome":
        """With these new points, wherever they are no less harmful."""
        lower = chances[:, 0] <= self.chances[indices, 0]
        return Outcome(self.chances.index_copy(0, indices[lower], chances[lower]))


def verdicts(outcomes: dict[str, Outcome]) -> dict[str, str]:
    return {key: _written(outcome.standing) for key, outcome in outcomes.items()}


def expected_verdicts(outcomes: dict[str, Outcome]) -> dict[str, str]:
    """For a random model: as many ones as examples are expected to be correct, given to the likeliest.

    A stronger attack's survivors are among a weaker one's, so that intersecting them invents no break.
    """
    examples = len(outcomes["best_known"])
    least = min(outcome.count for outcome in outcomes.values() if len(outcome) == examples)
    counts = {key: outcome.count for key, outcome in outcomes.items()} | {"best_known": least}
    written: dict[str, str] = {}
    kept = torch.zeros(examples, dtype=torch.bool)
    for key in sorted(outcomes, key=lambda key: (len(outcomes[key]) < examples, counts[key], key != "best_known")):
        outcome = outcomes[key]
        if len(outcome) < examples:  # AutoAttack on the first few, which can only follow the whole figures loosely
            kept = torch.tensor([verdict == "1" for verdict in written["best_known"]])
        order = (outcome.chances[:, 1] + 2 * kept[: len(outcome)]).argsort(descending=True, stable=True)
        kept = order.argsort() < counts[key]
        written[key] = _written(kept)
    return {key: written[key] for key in outcomes}


def _written(kept: Tensor) -> str:
    return "".join(map(str, kept.int().tolist()))
