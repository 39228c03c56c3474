"""Running the tuner's trials for the sides of a sweep or a contest."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from bench.settings import spelled
from bench.sweep.job import Job
from bench.sweep.runner import Runner
from bench.sweep.sides import Side
from bench.tuner.tuning import Pair, Proposal, greatest_budget, next_budget, next_trials, usual_budget
from bench.wording import counted


@dataclass
class _Group:
    """Sides that get the same number of trials."""

    names: list[str]
    usual: int
    budget: int


class Search:
    """It takes over the trials that the sides' runs have on record."""

    def __init__(
        self, sides: Mapping[str, Side], pairs: Sequence[Pair], groups: Iterable[list[str]], trials: int | None
    ):
        """Each of the `groups` gets one budget. If the user set `trials`, that is the budget, and it never grows."""
        self.sides, self._pairs, self._may_grow = sides, pairs, trials is None
        self.failures: dict[str, str] = {}  # By side, why it cannot go on.
        self._jobs: dict[Job, None] = {}
        self._groups = []
        for side in sides.values():
            side.resume_tuning()
        for names in groups:
            if listing_sides := [name for name in names if sides[name].lists_its_trials]:
                sizes = {name: len(sides[name].plan.opening) for name in listing_sides}
                self._groups += [_Group([name], size, size) for name, size in sizes.items()]
            elif any(sides[name].tuned for name in names):
                usual = trials or usual_budget(max(len(sides[name].tuned) for name in names))
                spent = max(len(sides[name].tuning.trials) for name in names)
                self._groups.append(_Group(names, usual, max(usual, spent)))

    @property
    def budgets(self) -> dict[str, int]:
        """The number of trials of each side that tunes anything."""
        return {name: group.budget for group in self._groups for name in group.names if self.sides[name].tuned}

    def replay(self) -> bool:
        """Take over the trials that have run already, but are not on record yet. Return whether tuning is complete."""
        while batches := self._next_batches():
            if not all(job.is_done() for job in self._jobs_of(batches)):
                return False
            self._record(batches)
        return True

    def jobs(self) -> list[Job]:
        """List the trials so far, and those to come. One whose settings are not known yet has a stand-in."""
        batches, to_come = self._next_batches(), list[Job]()
        for name, side in self.sides.items():
            known = len(side.tuning.trials) + len(batches.get(name, []))
            if name in batches and not side.lists_its_trials:
                to_come += map(side.trial_stand_in, range(known + 1, self.budgets[name] + 1))
        done = [
            job
            for side in self.sides.values()
            for trial in side.tuning.trials
            for job in side.trial_jobs(trial.settings)
        ]
        here = [job for job in done if job.is_done()]
        return list(dict.fromkeys([*here, *self._jobs, *self._jobs_of(batches), *to_come]))

    def run(self, runner: Runner, later: Sequence[Job]) -> None:
        """Spend the budgets. `later` is the work that follows, which `bench status` should list too."""
        while batches := self._next_batches():
            planned = self.jobs()
            runner.perform(self._jobs_of(batches), [*planned, *later], "trials", among=planned)
            for name, batch in batches.items():
                self._judge_failures(runner, name, batch)
            self._record({name: batch for name, batch in batches.items() if name not in self.failures})
        for name, side in self.sides.items():
            diverged = [job.cell.work().state == "diverged" for job in self._opening_jobs(side)]
            if side.tuned and not side.chosen and (side.lists_its_trials or diverged[0]):
                self.failures.setdefault(name, "Every trial of its search failed or diverged.")

    def further_trials(self) -> list[Job]:
        """List a stand-in for each trial that the budgets could still grow by."""
        return [
            self.sides[name].trial_stand_in(number + 1)
            for group in self._groups
            if self._grown(group)
            for name in group.names
            if self.sides[name].tuned
            for number in range(group.budget, greatest_budget(group.usual))
        ]

    def can_grow(self, name: str) -> bool:
        return any(self._grown(group) for group in self._groups if name in group.names)

    def grow(self, names: Iterable[str]) -> None:
        """Raise the budget of these sides, and of every side that shares it."""
        names = set(names)
        for group in self._groups:
            if names.intersection(group.names):
                group.budget = self._grown(group) or group.budget

    def choice_in_words(self, name: str) -> str | None:
        if not (search := self.sides[name].search_info()):
            return None
        setting = " ".join(f"{key.replace('_', '-')}={spelled(value)}" for key, value in search.chosen.items())
        return f"{setting}, chosen from {counted(search.trials, 'trial')}, scored {search.validation:.2f}%"

    def _grown(self, group: _Group) -> int | None:
        tunings = [self.sides[name].tuning for name in group.names if self.sides[name].tuned]
        spent = max(len(tuning.trials) for tuning in tunings)
        has_more_to_try = any(tuning.next_batch(spent + 1) for tuning in tunings)
        return next_budget(max(spent, group.budget), group.usual) if self._may_grow and has_more_to_try else None

    def _next_batches(self) -> dict[str, list[Proposal]]:
        batches: dict[str, list[Proposal]] = {}
        for group in self._groups:
            tunings = {name: self.sides[name].tuning for name in group.names if name not in self.failures}
            pairs = [pair for pair in self._pairs if tunings.keys() >= set(pair)]
            batches |= next_trials(tunings, pairs, group.budget)
        return {name: batch for name, batch in batches.items() if batch}

    def _jobs_of(self, batches: Mapping[str, list[Proposal]]) -> list[Job]:
        jobs = (
            job for name, batch in batches.items() for point, _ in batch for job in self.sides[name].trial_jobs(point)
        )
        return list(dict.fromkeys(jobs))

    def _opening_jobs(self, side: Side) -> list[Job]:
        return side.trial_jobs(side.plan.opening[0][0]) if side.tuned else []

    def _judge_failures(self, runner: Runner, name: str, batch: list[Proposal]) -> None:
        """A trial simply loses if the user's code refused a value that we proposed. Any other failure ends the side.

        Of listed combinations, one that fails loses too, but stays an error that the same command tries again.
        """
        side = self.sides[name]
        for point, origin in batch:
            for job in side.trial_jobs(point):
                if not (failure := runner.failures.get(job.cell)) or origin == "listed":
                    continue
                if origin != "default" and failure.in_users_code:
                    runner.forgive(job.cell)
                else:
                    self.failures.setdefault(name, f"Its trial {job.cell.folder.name} failed: {failure.message}")

    def _record(self, batches: Mapping[str, list[Proposal]]) -> None:
        self._jobs |= dict.fromkeys(self._jobs_of(batches))
        for name, batch in batches.items():
            side = self.sides[name]
            side.tuning.trials += [side.finished_trial(point, origin) for point, origin in batch]
            if side.lists_its_trials:  # A resumed search then stores the same record as an unbroken one.
                side.tuning.trials.sort(key=lambda trial: side.plan.opening.index((trial.settings, "listed")))
