"""Settling planned pairs: tune the sides, then add seeds or trials in rounds until each pair has a verdict."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench.errors import RunError, UsageError
from bench.leaderboards.checkpoints import grouped
from bench.leaderboards.comparing import ComparisonReport, compare
from bench.leaderboards.comparisons import Comparison
from bench.leaderboards.differences import least_gap
from bench.leaderboards.planning import adopt_plan, record_attempts
from bench.leaderboards.study import Study, looks_up_to, study_in
from bench.records.divergence import read_divergence
from bench.records.paths import without_folders
from bench.settings import flag
from bench.sweep.cells import withdraw
from bench.sweep.estimate import SECONDS_TO_START, examples_of
from bench.sweep.forecast import Forecast
from bench.sweep.job import Job
from bench.sweep.narrowing import NarrowingTable
from bench.sweep.questions import condition_label
from bench.sweep.runner import Runner, SweepReport
from bench.sweep.search import Search
from bench.sweep.sides import Side
from bench.sweep.spec import Spec
from bench.training.settings import unread_settings
from bench.tuner.tuning import Pair
from bench.wording import counted, duration, listing


@dataclass
class Contest:
    """Each round is decided from what the folder holds, so a command that is repeated goes on where it stopped."""

    spec: Spec
    runner: Runner
    search: Search
    pairs: list[Pair]  # Each is a side and its baseline.
    seeds: list[int]
    _runs_so_far: dict[Job, None] = field(default_factory=dict)

    @property
    def sides(self) -> Mapping[str, Side]:
        return self.search.sides

    @property
    def looks(self) -> list[int]:
        """The numbers of seeds after which the sides are compared."""
        return looks_up_to(len(self.seeds))

    def preview(self) -> SweepReport:
        """Say what the contest may cost, and what the test set can show. The report lists every possible seed."""
        jobs = self._jobs_up_to(len(self.seeds))
        self.runner.check_folders(jobs)
        report = self.runner.preview(jobs)
        self._announce_plan()
        self._announce_cost(report.estimated_seconds)
        self._announce_least_gap()
        return replace(report, may_stop_early=True)

    def run(self) -> SweepReport:
        first_jobs = self._jobs_up_to(1)
        self.runner.check_folders(first_jobs)
        with self.runner.working([job for job in first_jobs if not job.is_done()]):
            if self.preview().estimated_seconds and not self.runner.cluster:
                self.runner.forecast = Forecast(self.runner.estimator, self._least_seconds(), self.runner.progress)
            self._tune(by_tuner=[name for name, side in self.sides.items() if side.follows_stored_search])
            self._run_rounds()
            return self._conclude()

    def _jobs_up_to(self, seeds: int) -> list[Job]:
        """List the trials, and this many seeds of every side."""
        is_tuned = self.search.replay()
        return self.search.jobs() + self._runs(seeds, self.sides, is_tuned=is_tuned)

    def _run_rounds(self) -> None:
        table = NarrowingTable(self.runner.progress, [self._shown(row) for row, _ in self.pairs])
        wanted = {pair: self._seeds_reached(pair) for pair in self.pairs}
        while wanted:
            self._train(wanted)
            record_attempts(self.runner.out)
            found = {pair: self._compared(pair) for pair in wanted if not any(map(self._has_failed, pair))}
            doubtful = [pair for pair in found if self._needs_trials(pair, found[pair])]
            next_looks = {pair: self._look_after(wanted[pair]) for pair in found if _is_open(found[pair])}
            wanted = {pair: look for pair, look in next_looks.items() if look and pair not in doubtful}
            for pair, comparison in found.items():
                next_step = "more trials" if pair in doubtful else "more seeds" if pair in wanted else None
                table.add(self._shown(pair[0]), comparison, next_step)
            if doubtful:
                self.search.grow(name for pair in doubtful for name in pair)
                retuned = self._tune(by_tuner=self.sides)
                # A pair that was settled is open again if one of its sides has moved to another setting.
                wanted |= {pair: self._seeds_reached(pair) for pair in self.pairs if retuned.intersection(pair)}
                wanted |= {pair: self._seeds_reached(pair) for pair in doubtful}

    def _needs_trials(self, pair: Pair, comparison: Comparison) -> bool:
        if not _is_open(comparison) or not self.search.can_grow(pair[0]):
            return False
        return comparison.needs_trials or comparison.contrast.headroom_outweighs(len(self.seeds))

    def _tune(self, by_tuner: Iterable[str]) -> set[str]:
        """Spend the budgets, and store the plan with the runs that they lead to. Return the sides that got new trials.

        If a side in `by_tuner` moves to another setting, that was no choice of the user's, and so is no new attempt.
        """
        before = {name: len(side.tuning.trials) for name, side in self.sides.items()}
        self.search.run(self.runner, later=self._runs(self.looks[0], self.sides, is_tuned=False))
        for name, why in self.search.failures.items():
            raise RunError(f"{name} could not be tuned. {why} The same command tries again; --tune narrows a range.")
        retuned = {name for name, side in self.sides.items() if len(side.tuning.trials) > before[name]}
        for name in self.sides:
            if (choice := self.search.choice_in_words(name)) and (name in retuned or not self._runs_so_far):
                self.runner.progress.note(f"{self._shown(name)}: {choice} on held-out training images.")
        self._refuse_sides_tuned_alike()
        for folder in adopt_plan(self.runner.out, self._study(), list(by_tuner)):
            withdraw(folder)
        for side in self.sides.values():
            side.record_choice()
        return retuned

    def _refuse_sides_tuned_alike(self) -> None:
        first_with: dict[Path, str] = {}
        for name, side in self.sides.items():
            if (first := first_with.setdefault(side.run(self.seeds[0]).folder, name)) != name:
                raise UsageError(f"Tuning led {first!r} and {name!r} to one recipe, so there is nothing to compare.")

    def _study(self) -> Study:
        """A side that this command leaves alone keeps the runs that the folder's plan gives it."""
        assert self.spec.versus
        earlier = study_in(self.runner.out) or Study()
        runs = {
            name: earlier.runs[stored] for name in self.spec.sides if (stored := without_folders(name)) in earlier.runs
        }
        for name, side in self.sides.items():
            runs[name] = [side.run(seed).folder.name for seed in sorted({*self.seeds, *side.stored_seeds()})]
        names = {name: self.spec.names.get(name, name) for name in self.spec.sides}
        plan = Study(self.spec.baseline, names, self.spec.planned, runs, self.looks, self.spec.versus.gap)
        conditions = {name: condition_label(condition) for name, condition in self.spec.conditions.items()}
        balanced = any(side.settings.balanced for side in self.sides.values())
        return replace(
            plan, balanced=balanced, ablation=self.spec.ablation, asked=self.spec.asked, conditions=conditions
        )

    def _train(self, wanted: Mapping[Pair, int]) -> None:
        """Train and attack the seeds that each pair wants."""
        jobs = [job for pair, seeds in wanted.items() for job in self._runs(seeds, reversed(pair))]
        jobs = sorted(dict.fromkeys(jobs), key=lambda job: self.seeds.index(job.cell.training.seed))
        self.runner.check_folders(jobs)
        for pair, seeds in wanted.items():
            for name in pair:
                self.sides[name].record_choice(self.seeds[:seeds])
        self._runs_so_far |= dict.fromkeys(jobs)
        self.runner.perform(jobs, self._all_jobs(), counted(max(wanted.values()), "seed"))

    def _conclude(self) -> SweepReport:
        report = self.runner.conclude(self._all_jobs())
        rows_of: dict[str, list[str]] = {}
        for row, control in self.pairs:
            if self._finished(row) and self._finished(control):
                rows_of.setdefault(control, []).append(row)
        reports = [compare(*map(self._finished, [control, *rows])) for control, rows in rows_of.items()]
        return replace(report, versus=ComparisonReport([threat for found in reports for threat in found.threats]))

    def _runs(self, seeds: int, names: Iterable[str], *, is_tuned: bool = True) -> list[Job]:
        sides = [self.sides[name] for name in names]
        cells = (
            side.run(seed) if is_tuned else side.run_stand_in(seed) for seed in self.seeds[:seeds] for side in sides
        )
        return [Job(cell, evaluates=True) for cell in cells]

    def _all_jobs(self) -> list[Job]:
        """List the trials, and the runs at the settings that the sides have now."""
        current = self._runs(len(self.seeds), self.sides)
        return self.search.jobs() + [job for job in current if job in self._runs_so_far]

    def _seeds_reached(self, pair: Pair) -> int:
        """Return the first look that holds all the seeds that both sides have begun."""
        begun = min(len(set(self.seeds).intersection(self.sides[name].stored_seeds())) for name in pair)
        return next(look for look in self.looks if look >= begun)

    def _look_after(self, look: int) -> int | None:
        return next((later for later in self.looks if later > look), None)

    def _has_failed(self, name: str) -> bool:
        """A seed that diverged counts against its side in the verdict. After any other failure there can be none."""
        failed = [job.cell for job in self._runs(len(self.seeds), [name]) if job.cell in self.runner.failures]
        return not self._finished(name) or any(not read_divergence(cell.folder) for cell in failed)

    def _finished(self, name: str) -> list[Path]:
        side = self.sides[name]
        cells = map(side.run, side.stored_seeds())
        return [cell.folder for cell in cells if cell.work().state == "finished"]

    def _compared(self, pair: Pair) -> Comparison:
        row, control = map(self._finished, pair)
        cell = self.sides[pair[0]].run(self.seeds[0])
        eps = cell.training.eps if cell.evaluation.eps is None else cell.evaluation.eps
        threats = compare(control, row).threats
        return next((threat for threat in threats if threat.eps == eps), threats[0]).comparisons[0]

    def _shown(self, name: str) -> str:
        if name in self.spec.asked:
            asked = self.spec.asked[name]
            return f"{without_folders(asked)} on {condition_label(self.spec.conditions[name])}"
        return self.spec.names.get(name, without_folders(name))

    def _one_side_of_each_data_set(self) -> list[Side]:
        return [first for first, *_ in grouped(self.sides.values(), lambda side: side.settings.data).values()]

    def _announce_plan(self) -> None:
        note = self.runner.progress.note
        for side in self._one_side_of_each_data_set():
            shared = side.attacked_as
            assert shared
            seeds = f"{_between(self.looks[0], self.looks[-1])} seeds"
            if not any(other.settings.trainer for other in self.sides.values()):
                seeds += f" of {counted(shared.epochs, 'epoch')}"
            threat = shared.threats()[0]
            note(f"{Path(shared.data).name}, {threat.label}, {seeds}, in {self.runner.out}.")
        lines = []
        for name, budget in self.search.budgets.items():
            tuned = ", ".join(setting.replace("_", "-") for setting in self.sides[name].tuned)
            shown = without_folders(self.spec.asked[name]) if name in self.spec.asked else self._shown(name)
            lines.append(f"{shown} tunes {tuned} in {budget} trials.")
        for line in dict.fromkeys([*lines, *self._remarks_on_own_loops()]):
            note(line)

    def _remarks_on_own_loops(self) -> Iterator[str]:
        for side in self.sides.values():
            for loop in side.settings.plugins("trainer"):
                if unread := unread_settings(self.spec.train | side.words):
                    yield f"{loop.short_target} has no keyword for {listing(list(map(flag, unread)))}."
                yield f"What {loop.short_target} costs is not known yet: bench status will say how long is left."

    def _least_seconds(self) -> float:
        left = [job for job in self._jobs_up_to(self.looks[0]) if not job.is_done()]
        return SECONDS_TO_START + (self.runner.estimator.on_the_clock(left) or 0)

    def _announce_cost(self, with_all_seeds: float | None) -> None:
        if not with_all_seeds:
            return
        least, most = duration(self._least_seconds()), duration(with_all_seeds)
        sentence = f"On this machine that may take {least}"
        if most != least:
            sentence += f" if {self.looks[0]} seeds settle it, and {most} with {self.looks[-1]}"
        if further := self.search.further_trials():
            seconds = self.runner.estimator.on_the_clock(further) or 0
            sentence += f". If the verdict needs more trials, they can add {duration(seconds)}"
        self.runner.progress.note(f"{sentence}.")

    def _announce_least_gap(self) -> None:
        assert self.spec.versus
        sides, gap = self._one_side_of_each_data_set(), self.spec.versus.gap
        for side in sides:
            cell = side.run_stand_in(self.seeds[0])
            available = examples_of(cell, download=False).test
            tested = min(available, cell.evaluation.n or available)
            if (smallest := least_gap(tested, len(self.spec.planned))) > gap:
                which = f" of {Path(side.settings.data).name}" if len(sides) > 1 else ""
                self.runner.progress.note(
                    f"The test set{which} is too small for --gap {gap:g}: however many seeds there are, "
                    f"{counted(tested, 'image')} settle only differences of about {smallest:.1f} points or more."
                )


def _between(least: object, most: object) -> str:
    return f"{least}" if least == most else f"{least} to {most}"


def _is_open(comparison: Comparison) -> bool:
    """More work cannot lift a flag, nor bring back a seed that diverged."""
    return not comparison.decided and not comparison.blocked
