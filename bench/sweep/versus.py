"""`bench versus`: tune each side, then train and attack seeds in rounds until every planned pair is settled."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from bench.errors import RunError, UsageError
from bench.leaderboards.comparing import ComparisonReport, compare
from bench.leaderboards.comparisons import FLAGGED, Comparison
from bench.leaderboards.differences import least_gap
from bench.leaderboards.study import Study, looks_up_to, remember, study_in
from bench.norms import NORMS
from bench.plugins.naming import plugin_from
from bench.progress import SILENT, Progress
from bench.records.identity import incidental
from bench.records.paths import without_folders
from bench.settings import by_field_name, flag, parse_settings, spelled
from bench.sweep.cells import record_search, reinstate, withdraw
from bench.sweep.estimate import examples_of
from bench.sweep.grid import CellMaker, having, recipe_key, refuse_too_many, safe_name
from bench.sweep.job import Job
from bench.sweep.runner import Runner, SweepReport
from bench.sweep.sides import Side
from bench.sweep.spec import EVALUATION_OVERRIDES, SearchSpec, Spec, VersusSettings, listed, side_settings
from bench.training.settings import TrainSettings, layered, unread_settings
from bench.wording import counted, duration, listing

Words = str | Callable[..., Any]
_MOST_WIDENINGS = 3
_TRIAL_SEED = 1000
_MOST_HELD_OUT, _FEWEST_HELD_OUT = 5000, 1000
_SHARED = ("seed", "data", "labels", "first_label", "image_size", "class_order", *incidental(TrainSettings))
_PLOT_WIDTH = 25


def versus(
    baseline: Words,
    *others: Words,
    out: Path | str | None = None,
    tune: Mapping[str, Sequence[Any]] | None = None,
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    progress: Progress = SILENT,
    **given: Any,
) -> ComparisonReport:
    """Hold each of `others` against `baseline`. A side is words, or your loss. The keywords are `bench versus`'s flags.

    If a run fails, the other sides are settled first, and then it raises `RunError`.
    """
    spec = versus_spec([baseline, *others], tune or {}, given)
    report = settle(spec, Runner(spec, out, workers, slurm, progress))
    if report.failed or not report.versus:
        raise RunError(f"{listing([f'{cell.name} failed: {cell.error}' for cell in report.failed], 3)}")
    return report.versus


def versus_spec(sides: Sequence[Words], tune: Mapping[str, Sequence[Any]], given: Mapping[str, Any]) -> Spec:
    train = {name: value for name, value in by_field_name(given).items() if value is not None}
    own = {field.name: train.pop(field.name, None) for field in fields(VersusSettings)}
    evaluation = {"suite": "fast"} | {name: train.pop(name) for name in EVALUATION_OVERRIDES if name in train}
    named = {
        " ".join(side.split()) if isinstance(side, str) else plugin_from(side).label: (
            side_settings(side) if isinstance(side, str) else {"method": plugin_from(side)}
        )
        for side in sides
    }
    if len(named) < max(2, len(sides)):
        raise UsageError("Give a baseline, and at least one other side. Each is named once.")
    (baseline, *others), data = named, Path(str(layered(train).get("data", TrainSettings.data))).stem
    words = [Path(word).name.replace(".py:", "-") for side in named for word in ["vs", *side.split()]]
    return Spec(
        safe_name([data, *words[1:]]),
        train,
        search=SearchSpec({name: list(listed(name, values)) for name, values in by_field_name(tune).items()}),
        evaluation=evaluation,
        baseline=baseline,
        planned=[(other, baseline) for other in others],
        versus=parse_settings(VersusSettings, own),
        sides=named,
    )


def settle(
    spec: Spec, runner: Runner, only: Mapping[str, list[Any]] | None = None, *, dry_run: bool = False
) -> SweepReport:
    """`only` keeps the pairs whose sides have, for each of its settings, one of its values."""
    contest = _contest(spec, runner, only or {})
    examples = examples_of(contest.runs(1, tuned=False)[0].cell, download=not dry_run)
    tested = min(examples.test, int(spec.evaluation.get("n", examples.test)))
    held_out = max(1, min(_MOST_HELD_OUT, examples.train // 5, max(_FEWEST_HELD_OUT, tested)))
    for side in contest.sides.values():
        side.begin(examples.train, held_out)
    for job in contest.trials():
        job.cell.check_folder()
    if dry_run:
        return contest.announce(tested)
    with runner.working(contest.trials() + contest.runs(1, tuned=False)):
        contest.announce(tested)
        contest.tune()
        return contest.run_rounds()


def _contest(spec: Spec, runner: Runner, only: Mapping[str, list[Any]]) -> "_Contest":
    assert spec.versus
    if "seed" in layered(spec.train):
        raise UsageError("versus trains on the seeds 0, 1, 2 and so on. Leave --seed out; --max-seeds limits them.")
    for name, words in spec.sides.items():
        if own := [setting for setting in _SHARED if setting in words]:
            raise UsageError(f"The sides must share {flag(own[0])}. Take it out of {name!r}.")
    if own := [name for name in (*_SHARED, "train_size") if name in spec.search.axes]:
        raise UsageError(f"{flag(own[0])} cannot be tuned: every trial must be judged on the same images.")
    refuse_too_many(len(spec.sides) * (spec.versus.max_seeds + spec.versus.trials))
    seeds = spec.grids[0].get("seed") or range(spec.versus.max_seeds)  # as `bench sweep --seeds` gives them
    seeds = list(dict.fromkeys(parse_settings(TrainSettings, {"seed": seed}).seed for seed in seeds))
    trial_seed = _TRIAL_SEED if spec.search.seed is None else spec.search.seed
    if trial_seed in seeds:
        raise UsageError(f"Seed {trial_seed} would be both tuned on and reported.")

    maker = CellMaker(spec, runner.out)
    sides = {name: Side(maker, words, spec.versus.trials, trial_seed) for name, words in spec.sides.items()}
    _refuse_equal_sides({name: [recipe_key(side.settings), *side.axes] for name, side in sides.items()})
    maker.refuse_unread_parameters([side.words | side.first[0][0] for side in sides.values()])
    for name, side in sides.items():
        if unread := [own for own in unread_settings(spec.train | side.words) if own in side.words]:
            raise UsageError(f"The side {name!r} has no use for {unread[0].replace('_', '-')}.")
    if unread := [name for name in spec.search.axes if not any(name in side.first[0][1] for side in sides.values())]:
        raise UsageError(
            f"No side leaves {unread[0].replace('_', '-')} to be tuned: each fixes it, or has no use for it."
        )
    pairs = spec.planned
    for setting, values in only.items():
        kept = dict(zip(sides, having([side.settings for side in sides.values()], setting, values), strict=True))
        if not (pairs := [pair for pair in pairs if all(map(kept.get, pair))]):
            raise UsageError(f"{flag(setting)} leaves no whole pair of {listing(list(sides))}.")
    wanted = {name: side for name, side in sides.items() if any(name in pair for pair in pairs)}
    return _Contest(spec, spec.versus, runner, maker, wanted, pairs, seeds)


def _refuse_equal_sides(recipes: Mapping[str, list[str]], when: str = "") -> None:
    for name, recipe in recipes.items():
        if (first := next(other for other in recipes if recipes[other] == recipe)) != name:
            raise UsageError(f"{first!r} and {name!r} are one recipe{when}, so there is nothing to compare.")


@dataclass
class _Contest:
    spec: Spec
    settings: VersusSettings
    runner: Runner
    maker: CellMaker
    sides: dict[str, Side]
    pairs: list[tuple[str, str]]
    seeds: list[int]
    widenings: int = 0

    def trials(self) -> list[Job]:
        return [Job(cell, True) for cell in dict.fromkeys(t.cell for side in self.sides.values() for t in side.trials)]

    def runs(self, seeds: int, names: Iterable[str] = (), *, tuned: bool = True) -> list[Job]:
        sides = [self.sides[name] for name in names or self.sides]
        return [Job(side.run(s) if tuned else side.stand_in(s), True) for s in self.seeds[:seeds] for side in sides]

    def announce(self, tested: int) -> SweepReport:
        """Say what it may cost, and what the test set can show."""
        note, gap, looks = self.runner.progress.note, self.settings.gap, looks_up_to(len(self.seeds))
        tuned, trials, shared = self.is_tuned(), self.trials(), self.maker.settings({})
        report = self.runner.preview(trials + self.runs(len(self.seeds), tuned=tuned))
        tuning = f"{self.settings.trials} to {self.settings.trials + _MOST_WIDENINGS} trials, then " * bool(trials)
        note(
            f"{Path(shared.data).name}, {NORMS[shared.norm].symbol} ε = {spelled(shared.eps)}, in {self.runner.out}. "
            f"Each side gets {tuning}{_between(looks[0], looks[-1])} seeds of {counted(shared.epochs, 'epoch')}."
        )
        if most := report.estimated_seconds:
            seconds = [cell.estimated_seconds or 0 for cell in report.cells]
            least = most * sum(seconds[: len(trials) + looks[0] * len(self.sides)]) / sum(seconds)
            widening = ", and more if a range widens" * (not tuned)
            note(f"That may take {_between(duration(least), duration(most))} on this machine{widening}.")
        if (smallest := least_gap(tested, len(self.spec.planned))) > gap:
            note(
                f"The test set is too small for --gap {gap:g}: however many seeds there are, "
                f"{counted(tested, 'image')} settle only differences of about {smallest:.1f} points or more."
            )
        return report

    def is_tuned(self) -> bool:
        """By an earlier command. This takes up the trials with which that one widened the ranges."""
        while all(job.is_done() for job in self.trials()):
            if not self._widen():
                return all(side.choose() for side in self.sides.values())
        return False

    def _widen(self) -> bool:
        """If a side's best trial is on an edge, it gets one more, and so does every side that pairs link it to."""
        wider = {name: side.beyond_the_edge() for name, side in self.sides.items()}
        if self.widenings == _MOST_WIDENINGS or not (linked := {name for name in wider if wider[name]}):
            return False
        self.widenings += 1
        for _ in self.pairs:
            linked |= {name for pair in self.pairs if linked.intersection(pair) for name in pair}
        for name in filter(linked.__contains__, self.sides):
            self.sides[name].trials += filter(None, [wider[name] or self.sides[name].near_the_best()])
        return True

    def tune(self) -> None:
        runner, later = self.runner, self.runs(looks_up_to(len(self.seeds))[0], tuned=False)
        runner.perform(self.trials(), self.trials() + later, "trials")
        if failed := {t.cell for side in self.sides.values() for t in side.trials[: len(side.first)]} & {
            *runner.errors
        }:
            raise RunError(f"{counted(len(failed), 'trial')} failed. The same command tries again.")
        while self._widen():
            runner.perform(self.trials(), self.trials() + later, "trials in wider ranges")
        for name, side in self.sides.items():
            if not side.choose():
                raise RunError(f"Every trial of {name!r} diverged. Give lower rates, as in --tune lr=0.001,0.003,0.01.")
            if info := side.search_info(0):
                spread = [" ".join(f"{k}={spelled(v)}" for k, v in own.items()) for own in info.spread or []]
                runner.progress.note(
                    f"{name}: {spread[0]} is the best of {info.trials} on {info.images:,} held-out training images"
                    + (f"; its seeds may also take {', '.join(spread[1:])}." if spread[1:] else ".")
                )
        for seed in self.seeds:
            _refuse_equal_sides(
                {name: [side.run(seed).name] for name, side in self.sides.items()}, f" on seed {seed} once tuned"
            )

    def run_rounds(self) -> SweepReport:
        runner, looks, table = self.runner, looks_up_to(len(self.seeds)), _Table(self)
        self._claim_the_folder()
        # A trial in a widened range may fail for leaving what a user's plug-in allows. It has simply lost.
        jobs, open_pairs = dict.fromkeys(job for job in self.trials() if job.cell not in runner.errors), self.pairs
        for look in looks:
            names = [name for name in self.sides if any(name in pair for pair in open_pairs)]
            jobs |= dict.fromkeys(new := self.runs(look, names))
            for job in new:
                job.cell.check_folder()
            for name, seed in itertools.product(names, self.seeds[:look]):
                self._record_search(name, seed)
            runner.perform(new, list(jobs), counted(look, "seed"))
            failed = {name for name in names if any(job.cell in runner.errors for job in self.runs(look, [name]))}
            found = {pair: self._compared(pair, look) for pair in open_pairs if not failed.intersection(pair)}
            table.add(found.values())
            # The page shows all the seeds that a pair has, which an earlier command may have taken further.
            open_pairs = [pair for pair in found if _is_open(found[pair]) or _is_open(self._compared(pair))]
            if not open_pairs:
                break
        report = runner.conclude(list(jobs))
        pairs = [pair for pair in self.pairs if all(self._finished(name) for name in pair)]
        by_control = {control: [row for row, own in pairs if own == control] for _, control in pairs}
        reports = [compare(*map(self._finished, [control, *rows])) for control, rows in by_control.items()]
        return replace(report, versus=ComparisonReport([threat for own in reports for threat in own.threats]))

    def _claim_the_folder(self) -> None:
        """Store the plan before any test figure is seen, and take runs that an earlier tuning chose off the page."""
        seeds = {
            *self.seeds,
            *(run.seed for folder, run in self.maker.begun.items() if folder.parent == self.maker.out),
        }
        runs = {name: [side.run(seed).folder.name for seed in sorted(seeds)] for name, side in self.sides.items()}
        earlier = study_in(self.runner.out) or Study()
        shown = {name: without_folders(name) for name in self.spec.sides}
        study = Study(
            shown.get(self.spec.baseline or "", self.spec.baseline),
            {shown[name]: self.spec.names.get(name, shown[name]) for name in shown},
            [(shown[row], shown[control]) for row, control in self.spec.planned],
            earlier.runs | {shown[name]: own for name, own in runs.items()},
            looks_up_to(len(self.seeds)),
            self.settings.gap,
        )
        current = {run for name in shown.values() for run in study.runs.get(name, [])}
        for run in sorted({run for own in earlier.runs.values() for run in own} - current):
            if withdraw(self.runner.out / run):
                self.runner.progress.note(f"{run} leaves the page. Its results are now *.result.superseded.")
        remember(self.runner.out, replace(study, runs={k: own for k, own in study.runs.items() if k in shown.values()}))
        for name, seed in itertools.product(self.sides, sorted(seeds)):
            if (folder := self.sides[name].run(seed).folder) in self.maker.begun:
                reinstate(folder)
                self._record_search(name, seed)

    def _record_search(self, name: str, seed: int) -> None:
        record_search(self.sides[name].run(seed).folder, self.sides[name].search_info(seed))

    def _finished(self, name: str, seeds: int | None = None) -> list[Path]:
        side, begun = self.sides[name], [run.seed for run in self.maker.begun.values()]
        cells = map(side.run, self.seeds[:seeds] if seeds else dict.fromkeys([*self.seeds, *begun]))
        return [cell.folder for cell in cells if cell.work().state == "finished"]

    def _compared(self, pair: tuple[str, str], seeds: int | None = None) -> Comparison:
        row, control = (self._finished(name, seeds) for name in pair)
        cell = self.sides[pair[0]].run(self.seeds[0])
        eps = cell.training.eps if cell.evaluation.eps is None else cell.evaluation.eps
        threats = compare(control, row).threats
        return next((threat for threat in threats if threat.eps == eps), threats[0]).comparisons[0]


def _between(least: object, most: object) -> str:
    return f"{least}" if least == most else f"{least} to {most}"


def _is_open(comparison: Comparison) -> bool:
    """More seeds do not lift a flag."""
    return not comparison.decided and comparison.obstacle != FLAGGED


class _Table:
    """One line for each pair at each look, on one scale, so that the intervals are seen to narrow."""

    def __init__(self, contest: _Contest) -> None:
        self._note, self._reach = contest.runner.progress.note, 0.0
        self._width = max(
            len("Side"), *(len(contest.spec.names.get(row, without_folders(row))) for row, _ in contest.pairs)
        )

    def add(self, comparisons: Iterable[Comparison]) -> None:
        if (comparisons := list(comparisons)) and not self._reach:
            self._reach = max(1e-9, *(max(-own.low, own.high) for own in comparisons))
            scale = f"{0:^{_PLOT_WIDTH}}"
            self._note(f"\n{'Side':{self._width}}  Seeds  Points  {'Interval':^16}  {scale}".rstrip())
        for own in comparisons:
            low, zero, mean, high = map(self._place, (own.low, 0, own.difference, own.high))
            marks = dict.fromkeys(range(low, high + 1), "─") | {zero: "┼" if low <= zero <= high else "│", mean: "●"}
            plot = "".join(marks.get(place, " ") for place in range(_PLOT_WIDTH))
            figures = f"{own.seeds:5}  {own.difference:+6.2f}  {own.low:+6.2f} to {own.high:+6.2f}"
            self._note(f"{own.name:{self._width}}  {figures}  {plot}  {'open' if _is_open(own) else own.verdict}")

    def _place(self, points: float) -> int:
        return round((max(-1, min(1, points / self._reach)) + 1) * (_PLOT_WIDTH - 1) / 2)
