"""Which trials to run next, so that sides that are compared get the same budget and try each other's best."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bench.records.tuning import Origin, Trial
from bench.tuner.fit import Fit
from bench.tuner.space import DECAY, RATE, Point, Space, is_number

Proposal = tuple[Point, Origin]
Pair = tuple[str, str]

_OPENING_STEP = 0.3  # How far an opening trial moves one setting from the guess, as a share of its range.
_GROWTH, _MOST_GROWTH = 1.5, 3


def usual_budget(settings: int) -> int:
    """Return the number of trials for a side that tunes this many settings."""
    return 4 + 4 * settings


def greatest_budget(usual: int) -> int:
    return _MOST_GROWTH * usual


def next_budget(budget: int, usual: int) -> int | None:
    """Return the budget of a further round of tuning, or None if there have been enough."""
    most = greatest_budget(usual)
    return min(math.ceil(_GROWTH * budget), most) if budget < most else None


def opening_trials(space: Space, default: Point, guess: Point) -> list[Proposal]:
    """List the trials that need no scores: the defaults, the guess, each setting lower, and the first one higher."""
    centre = space.shares_of(guess)
    steps = np.eye(len(centre)) * _OPENING_STEP
    moved = space.at(np.concatenate([centre - steps, centre + steps[:1]]).clip(0, 1))
    points = [guess, *(space.point(moved, index) for index in range(len(centre) + 1))]
    return [(default, "default"), *((point, "proposed") for point in points)]


@dataclass
class Tuning:
    """One side's search so far. A side that tunes nothing has one too, so that its rivals can try its settings."""

    space: Space
    opening: list[Proposal]
    images: int  # How many images score a trial.
    others: Point = field(default_factory=dict)  # The side's settings that are not tuned.
    trials: list[Trial] = field(default_factory=list)
    _fit: tuple[int, Fit] | None = None

    @property
    def fit(self) -> Fit:
        if self._fit is None or self._fit[0] != len(self.trials):
            self._fit = len(self.trials), Fit(self.space, self.trials, self.images)
        return self._fit[1]

    @property
    def best(self) -> Point:
        """All of the side's settings, with the tuned ones at the values that the fit prefers."""
        return self.others | (self.fit.best.settings if self.trials else {})

    def next_batch(self, budget: int) -> list[Proposal]:
        """A batch's size follows the number of trials and not that of the workers, so that every machine agrees."""
        left = budget - len(self.trials)
        if left < 1 or not self.space.values:
            return []
        return self._untried(self.opening)[:left] or self.filled([], min(left, max(2, len(self.trials) // 4)))

    def filled(self, batch: list[Proposal], size: int) -> list[Proposal]:
        """Add to the batch until it has this size, or the space has nothing left to try."""
        batch = self._untried([*batch, *self.opening])[: max(size, len(batch))]
        proposed = self.fit.proposals(size - len(batch), [point for point, _ in batch])
        return [*batch, *((point, "proposed") for point in proposed)]

    def borrowed(self, rivals_best: Iterable[Point]) -> list[Proposal]:
        """Take each rival's rate and decay, and any parameter that this side shares. The rest stay at their best."""

        def taken(theirs: Point) -> Point:
            point = dict(self.fit.best.settings)
            for name in point.keys() & theirs.keys():
                if self.space.admits(name, theirs[name]) or (name in (RATE, DECAY) and is_number(theirs[name])):
                    point[name] = theirs[name]
            return point

        return self._untried((taken(theirs), "rival") for theirs in rivals_best)

    def _untried(self, proposals: Iterable[Proposal]) -> list[Proposal]:
        seen, fresh = [trial.settings for trial in self.trials], []
        for point, origin in proposals:
            if point not in seen:
                seen.append(point)
                fresh.append((point, origin))
        return fresh


def next_trials(tunings: Mapping[str, Tuning], pairs: Sequence[Pair], budget: int) -> dict[str, list[Proposal]]:
    """Return each side's next batch. When all are empty, the budget is spent.

    Each side first searches alone. The last trials of the budget go to its rivals' best settings. If one side needs
    more trials for that than the budget has left, all get as many.
    """
    searching = {name: tuning for name, tuning in tunings.items() if tuning.space.values}
    rivals = {name: [other for pair in pairs if name in pair for other in pair if other != name] for name in searching}
    alone = max(budget - max(map(len, rivals.values()), default=0), math.ceil(budget / 2))
    batches = {name: tuning.next_batch(alone) for name, tuning in searching.items()}
    if any(batches.values()) or all(len(tuning.trials) >= budget for tuning in searching.values()):
        return batches
    batches = {name: searching[name].borrowed(tunings[rival].best for rival in rivals[name]) for name in searching}
    total = max(budget, *(len(searching[name].trials) + len(batch) for name, batch in batches.items()))
    return {name: tuning.filled(batches[name], total - len(tuning.trials)) for name, tuning in searching.items()}
