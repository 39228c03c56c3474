"""Tables of a row beyond its one figure: by class, under corruptions, and what further flags asked for."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations
from statistics import fmean, median
from typing import NamedTuple

from bench.leaderboards.boards import Board, per_board
from bench.leaderboards.checkpoints import BEST_KNOWN, Checkpoint, grouped
from bench.leaderboards.render.cells import count_column, interval_column, mean_cells, name_column
from bench.leaderboards.render.known_data import known_data
from bench.leaderboards.render.table import Cell, Column, Table, text_column, without_empty
from bench.leaderboards.rows import Row
from bench.records.intervals import Score, Spread, spread
from bench.records.result import FEWEST_FOR_WORST_CLASS, Corruptions, class_members, class_scores
from bench.wording import counted

_MOST_CLASSES = 10


class ClassScore(NamedTuple):
    name: str
    score: Score


@per_board
def by_class(board: Board) -> dict[Row, dict[str, Score]]:
    """Score each row on each class. A board's rows share their examples, so one result with labels serves them all."""
    results = [result for seed in board.checkpoints for result in seed.results if result.labels]
    if not results:
        return {}
    source = max(results, key=lambda result: result.class_names or [])
    names, known = source.class_names, known_data(board)
    if not names and known and known.test_sha256 == board.data_sha256:
        names = known.class_names
    members, key = class_members(source.labels or "", names), board.ranked_by or BEST_KNOWN
    return {row: class_scores([seed.outcomes[key] for seed in row.checkpoints], members) for row in board.rows}


def worst_class(board: Board, row: Row) -> ClassScore | None:
    return min(_large_classes(board, row), key=lambda found: found.score.mean, default=None)


def _large_classes(board: Board, row: Row) -> list[ClassScore]:
    """Leave out the classes with few examples, because the lowest accuracy of many tiny classes is always 0."""
    scores = by_class(board).get(row, {})
    return [ClassScore(name, score) for name, score in scores.items() if score.examples >= FEWEST_FOR_WORST_CLASS]


def class_tables(board: Board) -> Iterator[Table]:
    rows, scores = board.rows, by_class(board)
    worst = {row: found for row in rows if (found := worst_class(board, row))}
    if not worst:
        return
    large = [found.name for found in _large_classes(board, rows[0])]
    hardest = sorted(large, key=lambda name: fmean(scores[row][name].mean for row in rows))[:_MOST_CLASSES]
    columns = [
        name_column(rows),
        text_column("Worst class", [found.name for found in worst.values()]),
        Column("Accuracy", mean_cells(rows, [found.score for found in worst.values()])),
        interval_column([found.score for found in worst.values()]),
    ]
    for name in large:
        if name in hardest:
            cells = mean_cells(rows, [scores[row][name] for row in rows], bold=False, digits=1)
            columns.append(Column(name, cells, minor=True, on_phone=False))

    notes = ["The interval is that class's own. The lowest of several noisy figures tends to lie below its true value."]
    if (classes := len(scores[rows[0]])) > len(hardest):
        enough = f" with {FEWEST_FOR_WORST_CLASS} examples or more" if len(large) < classes else ""
        notes.append(f"These are the hardest {len(hardest)} classes{enough}; the JSON has all {classes:,}.")
    caption = f"Accuracy (%) under {board.criterion.measure if board.criterion else 'every attack that ran'}."
    yield Table("By class", caption, columns, notes, [row.id for row in rows], in_terminal=_is_news(board, worst))


def _is_news(board: Board, worst: dict[Row, ClassScore]) -> bool:
    """Return whether the classes show what the ranking hides.

    They do if a row never gets one class right, though it gets others, or if two rows are close overall but far
    apart on their worst classes.
    """
    overall = {row: row.scores[board.ranked_by or BEST_KNOWN] for row in worst}
    if any(worst[row].score.mean == 0 and _apart(worst[row].score, overall[row]) for row in worst):
        return True
    return any(
        _apart(worst[row].score, worst[other].score) and not _apart(overall[row], overall[other])
        for row, other in combinations(worst, 2)
    )


def _apart(first: Score, second: Score) -> bool:
    """Return whether two intervals are further apart than the seeds of both scatter."""
    return max(first.low - second.high, second.low - first.high) > (first.sd or 0) + (second.sd or 0)


def figure_tables(board: Board) -> Iterator[Table]:
    """Yield a table of what `--smallest`, `--target` and `--claim` found, if any of them was given."""
    rows = board.rows

    def column(title: str, figure: Callable[[Checkpoint], float | None], digits: int) -> Column:
        spreads = [spread([figure(seed) for seed in row.checkpoints]) for row in rows]
        return Column(title, mean_cells(rows, spreads, bold=False, digits=digits))

    targets = {result.targeted.target for seed in board.checkpoints for result in seed.results if result.targeted}
    columns = [
        column("Median smallest radius of a correct example", _median_radius, digits=4),
        *(column(f"Driven to {target} (%)", partial(_success, target), digits=2) for target in sorted(targets)),
        text_column("Claim", [_claims(row) for row in rows]),
    ]
    if shown := without_empty(columns):
        caption = "None of these ranks. A mean is over the seeds that have the figure."
        yield Table("Further figures", caption, [name_column(rows), *shown], row_ids=[row.id for row in rows])


def _median_radius(seed: Checkpoint) -> float | None:
    radii = [radius for radius in seed.smallest if radius > 0]
    return median(radii) if radii else None


def _success(target: str, seed: Checkpoint) -> float | None:
    attempts = [result.targeted for result in seed.results if result.targeted]
    return max((attempt.success for attempt in attempts if attempt.target == target), default=None)


def _claims(row: Row) -> str:
    claims = [result.claim for seed in row.checkpoints for result in seed.results if result.claim]
    return "; ".join(sorted({f"{claim.value:g}: {claim.verdict}" for claim in claims}))


@per_board
def by_corruptions(board: Board) -> list[dict[Row, list[Corruptions]]]:
    """For each set of corrupted examples, return the rows that met it, best first, with one measurement per seed."""
    sets: dict[str, dict[Row, list[Corruptions]]] = {}
    for row in board.rows:
        for seed in row.checkpoints:
            measured = [result.corruptions for result in seed.results if result.corruptions]
            for key, (first, *_) in grouped(measured, _corrupted_examples).items():
                sets.setdefault(key, {}).setdefault(row, []).append(first)
    return [dict(sorted(sets[key].items(), key=lambda item: -_mean_of(item[1]))) for key in sorted(sets)]


def mean_under_corruptions(board: Board, row: Row) -> Spread | None:
    """Return a row's mean accuracy on the first set of corrupted examples that it met."""
    seeds = next((measured[row] for measured in by_corruptions(board) if row in measured), [])
    return spread([seed.mean for seed in seeds])


def _corrupted_examples(measured: Corruptions) -> str:
    return repr((measured.sha256, measured.examples, *sorted(measured.accuracy)))


def _mean_of(seeds: Sequence[Corruptions]) -> float:
    return fmean(seed.mean for seed in seeds)


def corruption_tables(board: Board) -> Iterator[Table]:
    return (_corruption_table(board, measured) for measured in by_corruptions(board))


def _corruption_table(board: Board, measured: dict[Row, list[Corruptions]]) -> Table:
    rows = list(measured)
    first = measured[rows[0]][0]

    def detail(title: str, values_of: Callable[[Corruptions], list[float]]) -> Column:
        spreads = [spread([fmean(values_of(seed)) for seed in measured[row]]) for row in rows]
        return Column(title, mean_cells(rows, spreads, bold=False, digits=1), minor=True)

    means = [_mean_of(measured[row]) for row in rows]
    ranks = [means.index(mean) + 1 for mean in means]
    columns = [
        Column("#", [Cell(str(rank), rank) for rank in ranks]),
        name_column(rows, board.rows),
    ]
    if max(seeds := [len(measured[row]) for row in rows]) > 1:
        columns.append(count_column("Seeds", seeds))
    columns.append(Column("Mean", mean_cells(rows, [spread([seed.mean for seed in measured[row]]) for row in rows])))
    for severity in range(min(map(len, first.accuracy.values()), default=0)):
        columns.append(detail(f"Severity {severity + 1}", partial(_at_severity, severity)))
    for kind in sorted(first.accuracy):
        columns.append(detail(kind, partial(_of_kind, kind)))
    caption = (
        f"Accuracy (%) on {counted(len(first.accuracy), 'corruption')}, with {counted(first.examples, 'example')} at "
        "each severity, ranked by the mean over all."
    )
    return Table(f"Corruptions: {first.name}", caption, columns, row_ids=[row.id for row in rows])


def _at_severity(severity: int, measured: Corruptions) -> list[float]:
    return [by_severity[severity] for by_severity in measured.accuracy.values()]


def _of_kind(kind: str, measured: Corruptions) -> list[float]:
    return measured.accuracy[kind]
