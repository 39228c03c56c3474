"""A row beyond its one figure: across threats, by class and under corruptions. A table needs data to exist."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median

from bench.leaderboards.boards import Board, per_board
from bench.leaderboards.checkpoints import BEST_KNOWN, CLEAN, Checkpoint, grouped
from bench.leaderboards.render.known_data import known_data
from bench.leaderboards.render.table import (
    MISSING,
    Column,
    Field,
    Table,
    figures,
    filled,
    heading,
    interval,
    names,
    seed_counts,
)
from bench.leaderboards.rows import Row, make_rows
from bench.records.intervals import Score, spread, survivors
from bench.records.result import FEWEST_FOR_WORST_CLASS, Corruptions, class_members, class_scores
from bench.wording import counted

_MOST_CLASSES = 10
WORST = "worst"


@dataclass(frozen=True)
class Threats:
    """Models that met several threats on the same examples. Their outcomes are by board id, `CLEAN` and `WORST`."""

    boards: list[Board]
    rows: list[Row]  # best first


def across_threats(boards: Sequence[Board], least: int = 2) -> list[Threats]:
    """Of the models that met at least this many."""
    tables = []
    attacked = [board for board in boards if board.eps and board.ranked_by]
    for same in grouped(attacked, lambda board: (board.data_sha256, board.examples)).values():
        found = [(board, row, own) for board in same for row in board.rows for own in row.checkpoints]
        models = [met for met in grouped(found, lambda seen: seen[2].identity).values() if len(met) >= least]
        shown = [board for board in same if any(seen[0] is board for met in models for seen in met)]
        checkpoints, names = [], {}
        for met in models:
            outcomes = {board.id: own.outcomes[board.ranked_by or CLEAN] for board, _, own in met}
            outcomes |= {WORST: survivors(list(outcomes.values()))} if len(met) == len(shown) else {}
            first, flags = met[0][2], list(dict.fromkeys(flag for *_, own in met for flag in own.flags))
            checkpoints.append(replace(first, outcomes=outcomes | {CLEAN: first.outcomes[CLEAN]}, flags=flags))
            names[first.identity] = max(row.display_name for _, row, _ in met)
        rows = [replace(row, display_name=names[row.checkpoints[0].identity]) for row in make_rows(checkpoints)]
        rows.sort(key=lambda row: (bool(row.flags), -row.scores[WORST].mean if WORST in row.scores else 1, row.label))
        tables += [Threats(shown, rows)] if rows else []
    return tables


@per_board
def by_class(board: Board) -> dict[Row, dict[str, Score]]:
    """A board's rows share their examples, so one result with labels serves them all."""
    results = [result for own in board.checkpoints for result in own.results if result.labels]
    if not results:
        return {}
    source = max(results, key=lambda result: result.class_names or [])
    known = known_data(board)
    names = source.class_names or (known.class_names if known and known.test_sha256 == board.data_sha256 else [])
    members, key = class_members(source.labels or "", names), board.ranked_by or BEST_KNOWN
    return {row: class_scores([own.outcomes[key] for own in row.checkpoints], members) for row in board.rows}


def worst_class(scores: dict[str, Score]) -> tuple[str, Score] | None:
    """Among the classes with enough examples: the lowest of many tiny ones is always 0."""
    counted = [item for item in scores.items() if item[1].examples >= FEWEST_FOR_WORST_CLASS]
    return min(counted, key=lambda item: item[1].mean, default=None)


@per_board
def by_corruptions(board: Board) -> list[dict[Row, list[Corruptions]]]:
    """For each set of corrupted examples, the rows that met it, best first, with one measurement per seed."""
    sets: dict[tuple[object, ...], dict[Row, list[Corruptions]]] = {}
    for row in board.rows:
        for own in row.checkpoints:
            met = [result.corruptions for result in own.results if result.corruptions]
            for key, (first, *_) in grouped(met, lambda c: (c.sha256, c.examples, *sorted(c.accuracy))).items():
                sets.setdefault(key, {}).setdefault(row, []).append(first)
    return [
        dict(sorted(rows.items(), key=lambda item: -fmean(seed.mean for seed in item[1])))
        for _, rows in sorted(sets.items(), key=lambda item: repr(item[0]))
    ]


def threat_tables(boards: Sequence[Board], least: int = 2) -> Iterator[Table]:
    for found in across_threats(boards, least):
        rows, first = found.rows, found.boards[0]
        headings = {CLEAN: heading(CLEAN)} | {board.id: board.threat for board in found.boards} | {WORST: "Worst case"}
        attacks = {board.threat: board.criterion.name for board in found.boards if board.criterion}
        alike = len(set(attacks.values())) == 1
        by = attacks[first.threat] if alike else "; ".join(f"{name} at {threat}" for threat, name in attacks.items())
        yield Table(
            f"{first.data} across threats",
            f"Accuracy (%) on {counted(first.examples, 'test example')}, under {by}. "
            "Worst case counts the examples that survive under every threat.",
            [
                names(rows),
                *(Column(text, figures(rows, [r.scores.get(key) for r in rows])) for key, text in headings.items()),
            ],
            alerts=["† Flagged under at least one threat."] * any(row.flags for row in rows),
        )


def class_tables(board: Board) -> Iterator[Table]:
    if not (scores := by_class(board)):
        return
    rows = board.rows
    every = [name for name, score in scores[rows[0]].items() if score.examples >= FEWEST_FOR_WORST_CLASS]
    hardest = sorted(every, key=lambda name: fmean(own[name].mean for own in scores.values()))[:_MOST_CLASSES]
    worst = list(filter(None, (worst_class(scores[row]) for row in rows)))
    if not worst:
        return
    notes = ["The interval is that class's own. The lowest of several noisy figures tends to lie below its true value."]
    if (total := len(scores[rows[0]])) > len(hardest):
        enough = f" with {FEWEST_FOR_WORST_CLASS} examples or more" * (len(every) < total)
        notes.append(f"The hardest {len(hardest)} classes{enough}; the JSON has all {total:,}.")
    yield Table(
        "By class",
        f"Accuracy (%) under {board.criterion.name if board.criterion else 'every attack that ran'}.",
        [
            names(rows),
            Column("Worst class", [Field(name) for name, _ in worst], numeric=False),
            Column("Accuracy", figures(rows, [score for _, score in worst])),
            Column("95% CI", [interval(score) for _, score in worst]),
            *(
                Column(name, figures(rows, [scores[row][name] for row in rows], bold=False, digits=1), minor=True)
                for name in every
                if name in hardest
            ),
        ],
        notes,
        [row.id for row in rows],
    )


def question_tables(board: Board) -> Iterator[Table]:
    """What `--smallest`, `--target` and `--claim` found."""
    rows, results = board.rows, [result for own in board.checkpoints for result in own.results]

    def over_seeds(figure: Callable[[Checkpoint], float | None], digits: int) -> list[Field]:
        spreads = [spread([figure(own) for own in row.checkpoints]) for row in rows]
        return figures(rows, spreads, bold=False, digits=digits)

    def claims(row: Row) -> Field:
        found = {own.claim for seed in row.checkpoints for own in seed.results if own.claim}
        return Field("; ".join(sorted(f"{claim.value:g}: {claim.verdict}" for claim in found))) if found else MISSING

    columns = [
        Column("Median smallest radius of a correct example", over_seeds(_median_radius, 4)),
        *(
            Column(f"Driven to {target} (%)", over_seeds(partial(_success, target), 2))
            for target in sorted({result.targeted.target for result in results if result.targeted})
        ),
        Column("Claim", list(map(claims, rows)), numeric=False),
    ]
    if shown := filled(columns):
        caption = "None of these ranks. A mean is over the seeds that have the figure."
        yield Table("Further figures", caption, [names(rows), *shown], row_ids=[row.id for row in rows])


def _median_radius(own: Checkpoint) -> float | None:
    radii = list(filter(None, own.smallest))
    return median(radii) if radii else None


def _success(target: str, own: Checkpoint) -> float | None:
    found = (result.targeted for result in own.results)
    return max((targeted.success for targeted in found if targeted and targeted.target == target), default=None)


def corruption_tables(board: Board) -> Iterator[Table]:
    for found in by_corruptions(board):
        rows, first = list(found), next(iter(found.values()))[0]
        means = [spread([seed.mean for seed in seeds]) for seeds in found.values()]
        values = [mean.mean if mean else 0 for mean in means]
        severities = {
            f"Severity {level + 1}": [
                spread([fmean(levels[level] for levels in seed.accuracy.values()) for seed in seeds])
                for seeds in found.values()
            ]
            for level in range(min(map(len, first.accuracy.values()), default=0))
        }
        kinds = {
            kind: [spread([fmean(seed.accuracy[kind]) for seed in seeds]) for seeds in found.values()]
            for kind in sorted(first.accuracy)
        }
        yield Table(
            f"Corruptions: {first.name}",
            f"Accuracy (%) on {counted(len(kinds), 'corruption')}, with {counted(first.examples, 'example')} at each "
            "severity, ranked by the mean over all.",
            [
                Column("#", [Field(str(rank), value=rank) for rank in (values.index(value) + 1 for value in values)]),
                Column("Row", [Field(row.name) for row in rows], numeric=False, names=True),
                *([seed_counts(counts)] if max(counts := list(map(len, found.values()))) > 1 else []),
                Column("Mean", figures(rows, means)),
                *(
                    Column(name, figures(rows, own, bold=False, digits=1), minor=True)
                    for name, own in (severities | kinds).items()
                ),
            ],
            row_ids=[row.id for row in rows],
        )
