"""What a reader must know before quoting a table: how its rows were measured, and whether they met on equal terms."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bench.leaderboards.checkpoints import Criterion, grouped, weakest_first
from bench.leaderboards.comparisons import Comparison
from bench.leaderboards.labels import recipe_title
from bench.leaderboards.lost_seeds import LostSeed, how_they_ended
from bench.leaderboards.rows import Row
from bench.leaderboards.study import Attempt, Contestant, Study
from bench.leaderboards.terms import confounders
from bench.leaderboards.text import assignments, joined, once_each, setting, signed
from bench.records.intervals import spread
from bench.records.tuning import SearchInfo
from bench.suites import HALF_PRECISIONS, attack_of
from bench.wording import counted, listing

Pair = tuple[Row, Row]

_SIMILAR_STEPS = 1.25  # Effective steps whose ratio is below this count as equal.
# Their step keeps its length when the gradient is shortened, and their decay is no part of the gradient.
_BLIND_TO_SCALE = ("adamw", "muon")
_MOST_ROWS_NAMED, _MOST_PAIRS_NAMED, _MOST_CASES = 4, 2, 4
_PAPERS_EPOCHS, _PAPERS_DATA = 200, ("cifar10", "cifar100")  # The ENGM paper's table stands for these.


def measurement_warnings(rows: Sequence[Row], criterion: Criterion | None) -> Iterator[str]:
    if criterion is None:
        yield "Not ranked: no attack covers every example of every row."
    elif criterion.weak:
        yield (
            f"Measured by {joined([attack_of(key).name for key in criterion.attacks])} alone, which can overstate "
            "robustness. Evaluate every row with --suite fast or --suite standard before quoting this."
        )
    for key in weakest_first(key for row in rows for checkpoint in row.checkpoints for key in checkpoint.protocols):
        ways = _names_by_way((str(protocol), row.name) for row in rows for protocol in row.protocols(key))
        if len(ways) > 1:
            cases = [f"{way} for {listing(names, _MOST_ROWS_NAMED)}" for way, names in ways.items() if way]
            yield f"Figures under {attack_of(key).name} come from different protocols: {'; '.join(cases)}."
    if assumed := [row.name for row in rows if _has_lent_hashes(row)]:
        yield f"Some seeds of {listing(assumed)} hold no hash of your code. They are pooled as if it had not changed."


def hardware_notes(rows: Sequence[Row]) -> Iterator[str]:
    trained = []
    for row in rows:
        for run in row.runs:
            precisions = [name for name in run.levers or [] if name in HALF_PRECISIONS]
            trained.append((" in ".join([run.device, *precisions]), row.name))
    if len(ways := _names_by_way(trained)) > 1:
        cases = [f"{way} for {listing(names)}" for way, names in ways.items()]
        yield f"Train times compare only on one device and in one precision: {'; '.join(cases)}."


def fairness_warnings(rows: Sequence[Row], comparisons: Sequence[Comparison]) -> list[str]:
    """List the ways in which the rows did not meet on equal terms, the gravest first."""
    trained = [row for row in rows if row.runs and not row.repeat]
    in_either_order = grouped(comparisons, lambda pair: frozenset([pair.row.id, pair.control.id]))
    pairs = [(pair.row, pair.control) for pair, *_ in in_either_order.values() if pair.row.runs and pair.control.runs]
    return [
        *_untuned_decay(pairs),
        *_confounded(pairs),
        *_winners_on_an_edge(trained),
        *_unequal_budgets(trained, comparisons),
        *_unequal_steps(pairs),
    ]


def lost_recipe_warnings(lost: Sequence[LostSeed]) -> Iterator[str]:
    """Tell of recipes that have no row, because none of their seeds gave a result."""
    for runs in grouped(lost, lambda run: run.recipe).values():
        yield (
            f"{recipe_title(runs[0].settings)}, as trained in {runs[0].name}, has no row and no verdict. "
            f"{how_they_ended(runs)}"
        )


def attempt_warnings(study: Study, board_id: str | None = None) -> Iterator[str]:
    """Tell of what a plan tried before. An attempt on another board than this one says which that was."""
    if not study.planned:
        return

    def told(attempts: Sequence[Attempt]) -> str:
        if len(attempts) <= _MOST_CASES:
            return "; ".join(_attempt_in_words(attempt, study, board_id) for attempt in attempts)
        figures = sorted(attempt.difference for attempt in attempts)
        span = f"from {signed(figures[0])} to {signed(figures[-1])} points"
        return f"{counted(len(figures), 'difference')} {span}, which the folder's attempts.json lists"

    if study.spent_attempts:
        yield (
            f"This folder made {counted(len(study.spent_attempts), 'earlier attempt')} on the test set, and the "
            f"planned intervals are wider for that: {told(study.spent_attempts)}."
        )
    if retuned := [attempt for attempt in study.earlier_attempts if attempt.replaced_by_tuner]:
        yield (
            "Further trials replaced a setting that had met the test set. The choice read only validation images. "
            f"The earlier figures were: {told(retuned)}."
        )


def short_run_warnings(optimiser_pairs: Sequence[Comparison], data: str) -> Iterator[str]:
    """Keep readers from holding short runs against the ENGM paper's table."""
    epochs = [pair.row.settings.get("epochs") for pair in optimiser_pairs]
    short = [count for count in epochs if isinstance(count, int) and count < _PAPERS_EPOCHS / 2]
    if short and data in _PAPERS_DATA:
        span = counted(max(short), "epoch")
        if min(short) < max(short):
            span = f"{min(short)} to {span}"
        yield (
            f"Runs of {span} are far shorter than the {_PAPERS_EPOCHS}-epoch recipe for the ENGM paper's table: "
            "they can neither confirm nor refute its figures."
        )


def _attempt_in_words(attempt: Attempt, study: Study, board_id: str | None) -> str:
    def name(side: Contestant) -> str:
        shown = study.names.get(side.words, side.words)
        return f"{shown} ({side.tuned})" if side.tuned else shown

    seeds = counted(min(len(attempt.row.weights), len(attempt.baseline.weights)), "seed")
    text = f"{name(attempt.row)} against {name(attempt.baseline)}, {signed(attempt.difference)} points on {seeds}"
    return text if board_id in (None, attempt.board) else f"{text} and {attempt.conditions}"


def _has_lent_hashes(row: Row) -> bool:
    return any(result.lent_hashes for checkpoint in row.checkpoints for result in checkpoint.results)


def _names_by_way(ways_and_names: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for way, name in dict.fromkeys(ways_and_names):
        names.setdefault(way, []).append(name)
    return dict(sorted(names.items()))


def _untuned_decay(pairs: Sequence[Pair]) -> Iterator[str]:
    """Clipping shortens the gradient but not the decay, so one nominal decay is stronger on the clipped side."""
    confounded = [
        f"{row.name} against {control.name}"
        for row, control in pairs
        if row.is_clipped != control.is_clipped
        and any(side.settings.get("optimizer") not in _BLIND_TO_SCALE for side in (row, control))
        and any(side.settings.get("weight_decay") and "weight_decay" not in side.tuned for side in (row, control))
    ]
    if confounded:
        yield (
            "The comparison of ENGM with MSGD is confounded: the weight decay was not tuned, and ENGM's clipping acts "
            "as a stronger decay. That alone can explain a gap of several points for "
            f"{listing(confounded, _MOST_PAIRS_NAMED)}."
        )


def _confounded(pairs: Sequence[Pair]) -> Iterator[str]:
    found = []
    for row, control in pairs:
        if keys := confounders(row, control):
            things = joined(sorted(key.replace("data_sha256", "training data") for key in keys))
            found.append((things, f"{row.name} against {control.name}"))
    if found:
        cases = [f"{things} for {listing(names, _MOST_PAIRS_NAMED)}" for things, names in _names_by_way(found).items()]
        yield (
            "Rows differ in more than the thing compared, so a gap may have another cause: "
            f"{'; '.join(cases[:_MOST_CASES])}."
        )


def _winners_on_an_edge(rows: Sequence[Row]) -> Iterator[str]:
    found = []
    for row in rows:
        if search := row.search:
            winner = search.spread[0] if search.spread else search.chosen
            on_an_edge = [key for key in winner if _is_on_an_edge(key, winner[key], search)]
            found += [(f"{key}={setting(key, winner[key])}", row.name) for key in on_an_edge]
    if found:
        cases = [f"{value} for {listing(names, _MOST_ROWS_NAMED)}" for value, names in _names_by_way(found).items()]
        yield f"The search's winner lies on the edge of its range, so better values may lie beyond: {'; '.join(cases)}."


def _is_on_an_edge(key: str, value: Any, search: SearchInfo) -> bool:
    extent = search.ranges.get(key) or search.tried.get(key, [])
    if not value or any(type(end) not in (int, float) for end in extent):  # No value lies below zero.
        return False
    return len(set(extent)) > 1 and value in (min(extent), max(extent))


def _unequal_budgets(rows: Sequence[Row], comparisons: Sequence[Comparison]) -> Iterator[str]:
    budgets = _names_by_way((_budget(row), row.name) for row in rows)
    if len(budgets) > 1:
        shares = [f"{budget} for {listing(names, _MOST_ROWS_NAMED)}" for budget, names in budgets.items()]
        planned = [pair for pair in comparisons if pair.planned]
        spares_plan = planned and all(_budget(pair.row) == _budget(pair.control) for pair in planned)
        where = ", though not within a planned pair" if spares_plan else ""
        yield f"The tuning budgets differ{where}. That favours the rows that got more: {'; '.join(shares)}."


def _budget(row: Row) -> str:
    if not (search := row.search):
        return "no search"
    budget = counted(search.trials, "trial")
    if len(search.seeds) > 1:
        budget += f" on {len(search.seeds)} seeds"
    if search.recipe:
        budget += f" with {joined(assignments(search.recipe))}"
    return budget


def _unequal_steps(pairs: Sequence[Pair]) -> Iterator[str]:
    ratios = [ratio for pair in pairs if (ratio := _ratio_of_effective_steps(pair)) is not None]
    if unlike := [ratio for ratio in ratios if not 1 / _SIMILAR_STEPS <= ratio <= _SIMILAR_STEPS]:
        span = " to ".join(once_each([f"{min(unlike):.2f}", f"{max(unlike):.2f}"]))
        yield (
            f"ENGM's learning rate was not tuned, and its clipping makes its effective step {span} times that of the "
            "row it is compared with. A gap may be one of step size: `bench versus` tunes it."
        )


def _ratio_of_effective_steps(pair: Pair) -> float | None:
    """Divide the clipped side's step by the other's. This means something only for SGD at an untuned rate."""
    unclipped, clipped = sorted(pair, key=lambda side: side.is_clipped)
    if unclipped.is_clipped == clipped.is_clipped or "lr" in clipped.tuned:
        return None
    weight = spread([epoch.get("mean_weight") for run in clipped.runs for epoch in run.history])
    if not weight or not all(side.settings.get("optimizer") == "sgd" and side.settings.get("lr") for side in pair):
        return None
    return float(weight.mean * clipped.settings["lr"] / unclipped.settings["lr"])
