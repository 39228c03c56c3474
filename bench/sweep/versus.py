"""`bench versus`: reading the question, and refusing one that cannot be answered. `contest.py` then answers it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Unpack

from bench.errors import RunError, UsageError
from bench.keywords import VersusKeywords
from bench.leaderboards.comparing import ComparisonReport
from bench.plugins.calling import TRAINER
from bench.plugins.naming import plugin_from
from bench.progress import Progress
from bench.progress_display import as_progress
from bench.records.identity import incidental
from bench.row_words import row_words
from bench.settings import by_field_name, flag, parse_settings
from bench.suites import VERDICT_SUITE
from bench.sweep.cell_maker import CellMaker, refuse_too_many
from bench.sweep.contest import Contest
from bench.sweep.planning import asked_of, having, plan_tuning, refuse_unused_words
from bench.sweep.questions import ablated, listed_conditions, repeated_on_each
from bench.sweep.ranges import combinations, corners
from bench.sweep.runner import Runner, SweepReport
from bench.sweep.search import Search
from bench.sweep.sides import Side
from bench.sweep.spec import EVALUATION_OVERRIDES, Point, SearchSpec, Spec, VersusSettings, searched_values
from bench.sweep.spelling import recipe_key, safe_name
from bench.training.settings import TrainSettings, layered, unread_settings
from bench.tuner.tuning import Pair
from bench.wording import listing

Words = str | Callable[..., Any]
# Sides that differed in one of these would not be judged on the same images.
_SHARED = (
    "seed",
    "data",
    "labels",
    "first_label",
    "test_split",
    "image_size",
    "class_order",
    *("label_column", "fixed", "ignore", "range", "balanced"),
    *incidental(TrainSettings),
)


def versus(
    baseline: Words,
    *others: Words,
    out: Path | str | None = None,
    tune: Mapping[str, Sequence[Any] | str] | None = None,
    ablate: Sequence[str] | str = (),
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    progress: Progress | bool = False,
    **given: Unpack[VersusKeywords],
) -> ComparisonReport:
    """Hold each of `others` against `baseline`. The keywords are `bench versus`'s flags.

    A side is words, or a function: your loss, or your whole training loop if it begins with `(x, y, threat)`.
    `tune` gives a setting a list of values, or a range such as "0.1:10". `ablate` holds the one side against itself
    with each of these parts switched off. If a run fails, the other sides are settled first, and then this raises
    `RunError`.
    """
    spec = versus_spec([baseline, *others], tune or {}, given, [ablate] if isinstance(ablate, str) else ablate)
    report = settle(spec, Runner(spec, out, workers, slurm, as_progress(progress)))
    if report.failed or not report.versus:
        raise RunError(listing([f"{cell.name} failed: {cell.error}" for cell in report.failed], 3))
    return report.versus


def versus_spec(
    sides: Sequence[Words], tune: Mapping[str, Any], given: Mapping[str, Any], ablate: Sequence[str] = ()
) -> Spec:
    """Describe the command as a sweep's file with a [versus] table would. The first side is the baseline."""
    train = {name: value for name, value in by_field_name(given).items() if value is not None}
    contest = {field.name: train.pop(field.name, None) for field in fields(VersusSettings)}
    evaluation = {"suite": VERDICT_SUITE} | {name: train.pop(name) for name in EVALUATION_OVERRIDES if name in train}
    named = dict(map(_name_and_settings, sides))
    if ablate and len(sides) > 1:
        raise UsageError("An ablation takes one side, the full method, and holds it against itself without each part.")
    baseline = next(iter(named))
    lacking = ablated(baseline, named[baseline], ablate)
    named |= dict(lacking.values())
    if len(named) < max(2, len(sides) + len(ablate)):
        raise UsageError("Give a baseline, and at least one other side or part to --ablate. Each is named once.")
    others, conditions = list(named)[1:], listed_conditions(train)
    data = conditions.get("data") or [layered(train).get("data", TrainSettings.data)]
    words = (f"{baseline} ablation" if ablate else " vs ".join(named)).split()
    return Spec(
        safe_name(
            [*(Path(str(name)).stem for name in data), *(Path(word).name.replace(".py:", "-") for word in words)]
        ),
        {name: value for name, value in train.items() if name not in conditions},
        [conditions],
        search=SearchSpec({name: searched_values(name, values) for name, values in by_field_name(tune).items()}),
        evaluation=evaluation,
        baseline=baseline,
        planned=[(other, baseline) for other in others],
        versus=parse_settings(VersusSettings, contest),
        sides=named,
        ablation={part: name for part, (name, _) in lacking.items()},
    )


def _name_and_settings(side: Words) -> tuple[str, Point]:
    if isinstance(side, str):
        return " ".join(side.split()), row_words(side).settings()
    is_a_loop = tuple(inspect.signature(side).parameters)[: len(TRAINER)] == TRAINER
    return plugin_from(side).label, {"trainer" if is_a_loop else "method": plugin_from(side)}


def settle(
    spec: Spec, runner: Runner, only: Mapping[str, list[Any]] | None = None, *, dry_run: bool = False
) -> SweepReport:
    """Settle the planned pairs. `only` keeps those whose sides have, for each of its settings, one of its values."""
    _refuse_unshared_settings(spec)
    spec = repeated_on_each(spec)
    assert spec.versus
    refuse_too_many(len(spec.sides) * (spec.versus.max_seeds + (spec.versus.trials or 0)))
    maker = CellMaker(spec, runner.out)
    seeds = spec.grids[0].get("seed") or range(spec.versus.max_seeds)  # `bench sweep --seeds` puts them in the grid.
    seeds = list(dict.fromkeys(parse_settings(TrainSettings, {"seed": seed}).seed for seed in seeds))
    sides = {
        name: Side(maker, words, seeds, attacked_as=spec.conditions.get(name, {})) for name, words in spec.sides.items()
    }
    _refuse_unread_settings(spec, maker, sides)

    plan_tuning(spec, list(sides.values()), spec.versus.trials, download=not dry_run)
    untuned = [
        name
        for name in spec.search.axes
        if not any(side.settings.own_name_for(name) in side.tuned for side in sides.values())
    ]
    if untuned and spec.versus.trials != 1:
        raise UsageError(
            f"No side leaves {untuned[0].replace('_', '-')} to be tuned: each fixes it, or has no use for it."
        )
    _refuse_equal_sides(sides)

    pairs = _pairs_having(spec.planned, sides, only or {})
    wanted = {name: side for name, side in sides.items() if any(name in pair for pair in pairs)}
    contest = Contest(
        spec, runner, Search(wanted, pairs, _linked(list(wanted), pairs), spec.versus.trials), pairs, seeds
    )
    return contest.preview() if dry_run else contest.run()


def _refuse_unshared_settings(spec: Spec) -> None:
    if "seed" in layered(spec.train):
        raise UsageError("versus trains on the seeds 0, 1, 2 and so on. Leave --seed out; --max-seeds limits them.")
    for name, words in spec.sides.items():
        if unshared := [setting for setting in _SHARED if setting in words]:
            raise UsageError(f"The sides must share {flag(unshared[0])}. Take it out of {name!r}.")
    if unshared := [setting for setting in (*_SHARED, "train_size") if setting in spec.search.axes]:
        raise UsageError(f"{flag(unshared[0])} cannot be tuned: every trial must be judged on the same images.")


def _refuse_unread_settings(spec: Spec, maker: CellMaker, sides: Mapping[str, Side]) -> None:
    refuse_unused_words(spec, list(sides.values()))
    first_trials = [side.words | next(combinations(corners(asked_of(spec, side)))) for side in sides.values()]
    maker.refuse_unread_parameters(first_trials)
    for name, side in sides.items():
        if unread := [setting for setting in unread_settings(spec.train | side.words) if setting in side.words]:
            raise UsageError(f"The side {name!r} has no use for {unread[0].replace('_', '-')}.")


def _refuse_equal_sides(sides: Mapping[str, Side]) -> None:
    first_with: dict[str, str] = {}
    for name, side in sides.items():
        first = first_with.setdefault(repr([recipe_key(side.settings), side.plan.space]), name)
        if first != name:
            raise UsageError(f"{first!r} and {name!r} are one recipe, so there is nothing to compare.")


def _pairs_having(pairs: list[Pair], sides: Mapping[str, Side], only: Mapping[str, list[Any]]) -> list[Pair]:
    for setting, values in only.items():
        has_it = dict(zip(sides, having([side.settings for side in sides.values()], setting, values), strict=True))
        pairs = [(row, control) for row, control in pairs if has_it[row] and has_it[control]]
        if not pairs:
            raise UsageError(f"{flag(setting)} leaves no whole pair of {listing(list(sides))}.")
    return pairs


def _linked(names: list[str], pairs: Sequence[Pair]) -> list[list[str]]:
    """Group the sides that pairs link, directly or through others. Only those need the same number of trials."""
    groups = [{name} for name in names]
    for pair in pairs:
        joined = set[str]().union(*(group for group in groups if group.intersection(pair)))
        groups = [joined, *(group for group in groups if not group.intersection(pair))]
    return sorted(
        ([name for name in names if name in group] for group in groups), key=lambda group: names.index(group[0])
    )
