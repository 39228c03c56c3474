"""Tables of paired differences between a board's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import CLEAN, PGD
from bench.leaderboards.comparisons import BETTER, EQUIVALENT, TOO_FEW_SEEDS, WORSE, Comparison
from bench.leaderboards.differences import Difference
from bench.leaderboards.render.cells import heading, short_names, with_dagger
from bench.leaderboards.render.table import Cell, Column, Table, text_column
from bench.leaderboards.rows import Row
from bench.leaderboards.study import Study
from bench.leaderboards.text import fixed, joined, signed
from bench.wording import counted

OVERFITS = {BETTER: "less", WORSE: "more"}


def share_a_baseline(pairs: Sequence[Comparison]) -> bool:
    return len({pair.control for pair in pairs}) == 1


def same_pairs(first: Sequence[Comparison], second: Sequence[Comparison]) -> bool:
    return {(pair.row, pair.control) for pair in first} == {(pair.row, pair.control) for pair in second}


def pair_names(board: Board, pairs: Sequence[Comparison]) -> list[str]:
    """Name each pair. A baseline that they all share is left out."""
    names, shared = short_names(board.rows), share_a_baseline(pairs)
    return [with_dagger(names[pair.row] if shared else both_names(pair, names), pair.row) for pair in pairs]


def pairs_title(pairs: Sequence[Comparison]) -> str:
    return f"Against {pairs[0].baseline}" if share_a_baseline(pairs) else "Planned comparisons"


def with_overfit(pairs: Sequence[Comparison]) -> list[Comparison]:
    """Return the pairs that have a difference in Overfit, or none if every run was at its best in its last epoch."""
    known = [pair for pair in pairs if pair.overfit]
    return known if any(run.overfit for pair in known for side in pair.sides for run in side.runs) else []


def baseline_table(board: Board, baseline: Row, *, keep_empty: bool = False) -> Table:
    """Hold every row against one. With `keep_empty`, the table has the same columns whichever row that is."""
    pairs = board.against(baseline)
    table = _differences_table(board, f"Against {baseline.name}", pairs, keep_empty=keep_empty)
    was_asked = bool(board.baseline_words) or not board.planned or same_pairs(board.planned, pairs)
    if any(pair.lacked_part for pair in board.planned) or board.repeats_a_question:
        was_asked = False  # The ablation or the planned pairs say the same, without the pairs that nobody asked about.
    return replace(table, row_ids=[pair.row.id for pair in pairs], in_terminal=was_asked)


def pair_tables(board: Board) -> Iterator[Table]:
    """Yield the planned pairs, the pairs that differ only in their outer optimiser, and the differences in Overfit."""
    planned, optimisers = board.planned, board.optimisers
    is_shown_elsewhere = same_pairs(planned, board.comparisons) or same_pairs(planned, optimisers)
    if not is_shown_elsewhere and not all(pair.lacked_part for pair in planned):
        yield _differences_table(board, "Planned comparisons", planned)
    if optimisers and not same_pairs(optimisers, board.comparisons):
        outers = sorted({f"{pair.row.outer} − {pair.control.outer}" for pair in optimisers})
        yield _differences_table(board, joined(outers), optimisers)
    if pairs := with_overfit(planned or optimisers or board.comparisons):
        yield _overfit_table(board, pairs)


def _differences_table(board: Board, title: str, pairs: Sequence[Comparison], *, keep_empty: bool = False) -> Table:
    assert board.criterion
    key = board.criterion.key
    has_seeds = any(len(row.checkpoints) > 1 for row in board.rows)
    columns = [text_column("Row", pair_names(board, pairs), names=True)]
    if has_seeds:
        columns.append(Column("Seeds", [seeds_cell(pair) for pair in pairs], on_phone=False))
    if key != CLEAN:
        columns.append(Column(f"Δ {heading(CLEAN)}", [difference_cell(pair.clean) for pair in pairs], on_phone=False))
    columns.append(Column(f"Δ {heading(key)}", [difference_cell(pair.robust) for pair in pairs]))
    columns.append(Column("Verdict", [verdict_cell(pair, pair.verdict) for pair in pairs], numeric=False))
    to_settle = text_column("Would settle it", [pair.to_settle for pair in pairs], on_phone=False)
    if keep_empty or not to_settle.is_empty:
        columns.append(to_settle)

    covered = "test examples, and of seeds where a row has several" if has_seeds else "test examples"
    caption = (
        f"Differences (Δ) in points on the same examples. Verdicts are for {board.criterion.name}. "
        f"The 95% intervals cover the choice of {covered}."
    )
    return Table(title, caption, columns, list(pair_notes(pairs)), _both_ids(pairs))


def _overfit_table(board: Board, pairs: Sequence[Comparison]) -> Table:
    def level_column(title: str, rows: list[Row]) -> Column:
        means = [row.overfit.mean for row in rows if row.overfit]
        return Column(title, [Cell(fixed(mean, 1), mean) for mean in means], on_phone=False)

    names = short_names(board.rows)
    firsts, seconds = map(list, zip(*(pair.sides for pair in pairs), strict=True))
    verdicts = [verdict_cell(pair, pair.overfit_verdict or "") for pair in pairs]
    verdicts = [replace(cell, text=OVERFITS.get(cell.text, cell.text)) for cell in verdicts]
    return Table(
        "Robust overfitting",
        f"Overfit (%) is the share of the chosen epoch's {heading(PGD)} accuracy that the last epoch has lost. "
        "The 95% intervals cover the choice of seeds and test examples.",
        [
            text_column("Row", [both_names(pair, names) for pair in pairs], names=True),
            level_column("First", firsts),
            level_column("Second", seconds),
            Column("Δ Overfit", [difference_cell(pair.overfit) for pair in pairs if pair.overfit]),
            Column("The first overfits", verdicts, numeric=False),
        ],
        row_ids=_both_ids(pairs),
        in_terminal=any(pair.overfit_verdict in OVERFITS for pair in pairs),
    )


def both_names(pair: Comparison, names: dict[Row, str]) -> str:
    row, control = pair.row, pair.control
    renamed = row.display_name or control.display_name
    if (row.method, row.details) == (control.method, control.details) and not renamed:
        return f"{names[row].replace(f' + {row.outer}', '', 1)}: {row.outer} − {control.outer}"
    return f"{names[row]} − {names[control]}"


def _both_ids(pairs: Sequence[Comparison]) -> list[str]:
    return [f"{pair.row.id} {pair.control.id}" for pair in pairs]


def seeds_cell(pair: Comparison) -> Cell:
    seeds, baseline_seeds = (len(side.checkpoints) for side in pair.sides)
    return Cell(str(seeds), seeds, remark="" if seeds == baseline_seeds else f"against {baseline_seeds}")


def difference_cell(difference: Difference) -> Cell:
    low, high = difference.low, difference.high
    return Cell(
        signed(difference.mean), difference.mean, f"({signed(low)}, {signed(high)})", {"low": low, "high": high}
    )


def verdict_cell(pair: Comparison, verdict: str) -> Cell:
    return Cell(verdict, remark="(exploratory)" if pair.exploratory and not pair.obstacle else "", verdict=verdict)


def scope_of_plan(study: Study, pairs: Sequence[Comparison]) -> str:
    """A planned pair that is compared on several boards has its share of the error rate anew on each of them."""
    words = [pair.planned_as for pair in pairs if pair.planned and pair.study == study]
    return ", for each threat and test set by itself" if len(set(words)) < len(words) else ""


def pair_notes(pairs: Sequence[Comparison]) -> Iterator[str]:
    studies = [pair.study for pair in pairs if pair.planned]
    if (study := max(studies, key=lambda study: study.chances, default=None)) and study.chances > 1:
        compared = counted(len(study.planned), "planned comparison")
        if study.spent_attempts:
            compared += f" and {counted(len(study.spent_attempts), 'earlier attempt')}"
        yield f"The intervals of the {compared} hold together{scope_of_plan(study, pairs)}."
    if any(pair.exploratory and not pair.obstacle for pair in pairs):
        yield (
            "An exploratory comparison was not planned. Its interval holds for that pair alone, so among many such "
            "verdicts some will be false."
        )
    if gaps := sorted({f"±{pair.study.gap:g}" for pair in pairs if pair.verdict == EQUIVALENT}):
        yield f"Equivalent means that the interval lies within {joined(gaps)}."
    if any(pair.obstacle == TOO_FEW_SEEDS[1] for pair in pairs):
        yield "With one seed, seed noise is unknown and left out of the interval. Train three seeds for a verdict."
    if any(pair.sides != (pair.row, pair.control) for pair in pairs):
        yield "A planned pair is compared on the seeds that both rows have."
    if any(not side.runs and len(side.checkpoints) == 1 for pair in pairs for side in pair.sides):
        yield "An outside checkpoint is compared as those very weights, which says nothing of how it was trained."
