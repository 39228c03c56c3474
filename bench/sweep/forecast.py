"""Correcting a contest's estimate of its time by what its runs have really taken."""

import time
from collections.abc import Sequence

from bench.progress import Progress
from bench.sweep.estimate import SECONDS_TO_START, Estimator
from bench.sweep.job import Job
from bench.wording import duration

_WORTH_SAYING = 0.2  # The end is announced again once it has moved by this share of the whole time.
_LEAST_SECONDS_LEFT = 20


class Forecast:
    """It starts the clock when it is made, just after the first estimate has been announced."""

    def __init__(self, estimator: Estimator, announced_seconds: float, progress: Progress) -> None:
        self._estimator, self._progress = estimator, progress
        self._began, self._announced = time.monotonic(), announced_seconds
        self._estimate_of_the_past = float(SECONDS_TO_START)

    def seconds_for(self, jobs: Sequence[Job]) -> float:
        """Return the first estimate for what is left of these jobs. Ask before they run."""
        return self._estimator.on_the_clock(jobs) or 0

    def correct(self, estimate_of_the_batch: float, jobs_left: Sequence[Job]) -> None:
        """Call this after each batch. The work that is left will be as much slower than estimated as the past was."""
        self._estimate_of_the_past += estimate_of_the_batch
        spent = time.monotonic() - self._began
        left = self.seconds_for(jobs_left) * spent / self._estimate_of_the_past
        if left > _LEAST_SECONDS_LEFT and abs(spent + left - self._announced) > _WORTH_SAYING * self._announced:
            self._announced = spent + left
            self._progress.note(f"At the pace so far, the next comparison comes in about {duration(left)}.")
