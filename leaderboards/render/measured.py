"""The tables of our own measurements: the ranking, and ENGM − MSGD."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from bench.wording import counted

from ..boards import Board
from ..intervals import Difference, Score, Spread
from ..rows import Row
from ..text import duration, setting, signed
from .table import Cell, Column, Table

HEADINGS = {"clean": "Natural", "pgd20": "PGD-20", "fast": "Fast", "autoattack": "AA", "best_known": "Best known"}
ATTACK_NAMES = {"clean": "clean accuracy", "pgd20": "PGD-20", "fast": "the fast attack", "autoattack": "AutoAttack"}
MISSING = Cell("–")


def measured_tables(board: Board) -> list[Table]:
    return [ranking_table(board), *([difference_table(board)] if board.comparisons else [])]


def ranking_table(board: Board) -> Table:
    rows, trained = board.rows, any(row.runs for row in board.rows)
    seeds = {len(row.entries) for row in rows}
    columns = [
        Column("#", [Cell(str(row.rank), value=row.rank) if row.rank else MISSING for row in rows]),
        Column("Method" if trained else "Model", [_name(row) for row in rows], numeric=False),
        Column("Outer", [Cell(row.outer) if row.outer else MISSING for row in rows], numeric=False),
    ]
    if len(seeds) > 1:
        columns.append(_seeds([len(row.entries) for row in rows]))
    times = [row.training_seconds for row in rows]
    columns += [
        *_accuracy_columns(board),
        Column("Last PGD-20", _figures(rows, [row.last_pgd20 for row in rows], best=None), minor=True),
        Column("Overfit (%)", _figures(rows, [row.overfit for row in rows], best=min, digits=1)),
        Column("Train time", [Cell(duration(time.mean), value=time.mean) if time else MISSING for time in times]),
    ]
    columns = [
        column for column in columns if any(cell is not MISSING for cell in column.cells) or column.heading == "#"
    ]

    caption = f"Accuracy (%) on {counted(board.examples, 'test example')} (hash {board.data_sha256[:8]})"
    caption += f", ranked by {attack_name(board)}." if board.ranked_by else "."
    if max(seeds) > 1:
        caption += f" Mean ± SD over {f'{max(seeds)} ' * (len(seeds) == 1)}seeds."
    return Table(board.title, caption + _shared_training(rows), columns, list(_notes(board)))


def difference_table(board: Board) -> Table:
    pairs = board.comparisons
    assert board.ranked_by

    def gaps(attack: str, differences: list[Difference]) -> Column:
        cells = [Cell(signed(gap.mean), f"({signed(gap.low)}, {signed(gap.high)})", gap.mean) for gap in differences]
        return Column(f"Δ {HEADINGS[attack]}", cells, on_phone=attack == board.ranked_by)

    def variant(row: Row) -> str:
        return row.method if row.outer == "ENGM" else f"{row.method} + {row.outer}"

    columns = [
        Column("Method", [Cell(variant(pair.engm), pair.engm.suffix.strip()) for pair in pairs], numeric=False),
        _seeds([pair.robust.seeds for pair in pairs]),
        *([gaps("clean", [pair.clean for pair in pairs])] if board.ranked_by != "clean" else []),
        gaps(board.ranked_by, [pair.robust for pair in pairs]),
        Column(
            "ENGM is",
            [Cell(pair.verdict, "(one seed)" * (pair.robust.seeds == 1 and not pair.flagged)) for pair in pairs],
            numeric=False,
        ),
    ]
    caption = (
        "Differences in points, paired by seed and example, with 95% intervals for seed and test-sample noise. "
        f"The verdict is for {attack_name(board)}."
    )
    single = "With one seed, seed noise is unknown: the interval covers only the test sample, for these two models."
    return Table("ENGM − MSGD", caption, columns, [single] * any(pair.robust.seeds == 1 for pair in pairs))


def attack_name(board: Board) -> str:
    attack = board.ranked_by or "clean"
    return "non-standard " * (attack == "autoattack" and not board.autoattack_standard) + ATTACK_NAMES[attack]


def _seeds(counts: list[int]) -> Column:
    return Column("Seeds", [Cell(str(count), value=count) for count in counts], on_phone=False)


def _name(row: Row) -> Cell:
    return Cell(row.method + " †" * bool(row.flags), row.suffix.strip())


def _accuracy_columns(board: Board) -> Iterator[Column]:
    """AutoAttack gets a column for each number of examples it was given, so that a column never mixes samples."""
    for attack, heading in HEADINGS.items():
        for examples in sorted({len(entry.outcomes[attack]) for entry in board.entries if attack in entry.outcomes}):
            scores = [row.score_on(attack, examples) for row in board.rows]
            if attack == "best_known" and scores == [row.scores[board.ranked_by or "clean"] for row in board.rows]:
                continue
            limits = [f"first {examples:,}"] * (examples < board.examples)
            limits += ["non-standard"] * (attack == "autoattack" and not board.autoattack_standard)
            title = f"{heading} ({', '.join(limits)})" if limits else heading
            weaker = attack in ("pgd20", "fast") and attack != board.ranked_by
            cells = _figures(board.rows, scores, best=max)
            yield Column(title, cells, minor=attack == "best_known", on_phone=not weaker)
            if attack == board.ranked_by:
                ranking = [row.scores[attack] for row in board.rows]
                yield Column(
                    "95% CI", [Cell(f"{score.low:.1f}–{score.high:.1f}", value=score.low) for score in ranking]
                )


def _figures(
    rows: Sequence[Row], figures: Sequence[Spread | None], best: Callable[[list[float]], float] | None, digits: int = 2
) -> list[Cell]:
    sound = [figure.mean for row, figure in zip(rows, figures, strict=True) if figure and not row.flags]
    winner = best(sound) if best and len(sound) > 1 else None

    def cell(row: Row, figure: Spread) -> Cell:
        aside = "" if figure.sd is None else f"±{figure.sd:.{digits}f}"
        made = Cell(f"{figure.mean:z.{digits}f}", aside, figure.mean, figure.mean == winner and not row.flags)
        if isinstance(figure, Score) and figure.seeds < len(row.entries):
            return replace(made, aside=f"{aside} ({counted(figure.seeds, 'seed')})".strip())
        return made

    return [cell(row, figure) if figure else MISSING for row, figure in zip(rows, figures, strict=True)]


def _shared_training(rows: Sequence[Row]) -> str:
    recipes = [row.recipe for row in rows if row.runs]
    shared = dict(frozenset.intersection(*recipes)) if recipes else {}
    phrases = [f"{key}={setting(key, shared[key])}" for key in ("arch", "epochs", "norm", "eps") if key in shared]
    return f" Trained with {', '.join(phrases)}." if phrases else ""


def _notes(board: Board) -> Iterator[str]:
    for row in board.rows:
        if row.flags:
            yield f"† {row.label} is flagged and not ranked. {' '.join(flag.message for flag in row.flags)}"
    if board.ranked_by:
        yield f"The 95% CI, for {attack_name(board)}, covers the choice of test examples only."
    if any(row.runs and len(row.entries) == 1 for row in board.rows):
        yield "Where a row has one seed, seed noise is unknown."
    if any("fast" in row.scores for row in board.rows):
        yield "Fast is this project's own attack, not AutoAttack (AA)."
    if audit := board.fast_audit:
        yield (
            f"Over {counted(audit.models, 'model')}, the fast attack missed {audit.missed:,} of AutoAttack's "
            f"{counted(audit.autoattack_breaks, 'break')} and added {audit.added:,}."
        )
    if not board.autoattack_standard:
        yield "Non-standard AA: with fewer than four classes, the standard set of attacks cannot run."
    if any(row.overfit for row in board.rows):
        yield "Overfit = 100 · (best − last) / best, of PGD-20 at the best and last checkpoints."
