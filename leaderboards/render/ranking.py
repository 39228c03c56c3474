"""A board's ranking, and the tables for attacks that saw only its first examples."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bench.leaderboards.averaging import other_average
from bench.leaderboards.boards import Board, per_board
from bench.leaderboards.cautions import hardware_notes
from bench.leaderboards.checkpoints import (
    AUTOATTACK,
    BEST_KNOWN,
    CLEAN,
    COMBINED,
    FAST,
    PGD,
    PROVED,
    grouped,
    is_attack,
    weakest_first,
)
from bench.leaderboards.render.cells import (
    heading,
    interval_column,
    mean_cells,
    meaning,
    name_column,
    shared_outer,
    with_dagger,
)
from bench.leaderboards.render.profile import worst_class
from bench.leaderboards.render.table import MISSING, Cell, Column, Table, without_empty
from bench.leaderboards.render.tuning import chosen_values
from bench.leaderboards.rows import Row
from bench.leaderboards.text import large, once_each
from bench.suites import attack_of
from bench.wording import counted, duration


@per_board
def ranking_table(board: Board) -> Table:
    rows = board.rows
    seeds = [len(row.checkpoints) for row in rows]
    columns = list(_name_columns(board))
    if len(set(seeds)) > 1 or any(row.lost for row in rows):
        columns.append(Column("Seeds", [_seeds_cell(row) for row in rows], on_phone=False))
    columns += [*_accuracy_columns(board, rows, board.examples), worst_class_column(board, rows)]
    # A run of one epoch has no earlier epoch to fall from, so an Overfit of 0 would say nothing.
    has_one_epoch = all(run.settings.get("epochs") == 1 for row in rows for run in row.runs)
    left_out = ("last", "overfit") if has_one_epoch else ()
    columns += [column for key, column in training_columns(rows).items() if key not in left_out]
    ranks = Column("#", [Cell(str(row.rank), row.rank) if row.rank else MISSING for row in rows], on_phone=False)

    figure = "Accuracy (%), as the mean over classes," if board.balanced else "Accuracy (%)"
    caption = f"{figure} on {counted(board.examples, 'test example')} (hash {board.data_sha256[:8]})"
    caption += f", ranked by {board.criterion.measure}." if board.criterion else "."
    if max(seeds) > 1:
        caption += f" Mean ± standard deviation over {counted(seeds[0], 'seed') if len(set(seeds)) == 1 else 'seeds'}."
    return Table(
        board.title,
        caption,
        [ranks, *without_empty(columns)],
        notes=list(_notes(board)),
        row_ids=[row.id for row in rows],
        alerts=list(_alerts(board)),
    )


def subset_tables(board: Board) -> Iterator[Table]:
    """A figure on fewer examples stands only beside others on those same examples and seeds."""
    lengths = {len(kept) for seed in board.checkpoints for kept in seed.outcomes.values()} - {board.examples}
    for examples in sorted(lengths, reverse=True):
        rows, caption = [], "Accuracy (%)."
        for row in board.rows:
            reached = [seed for seed in row.checkpoints if len(seed.outcomes.get(AUTOATTACK, "")) >= examples]
            if reached:
                rows.append(replace(row, checkpoints=reached))
            if 0 < len(reached) < len(row.checkpoints):
                caption = "Accuracy (%), over the seeds on which it ran."
        if board.balanced:
            caption += " Each is the mean over the classes among these examples."
        yield Table(
            f"{attack_of(AUTOATTACK).name} on the first {counted(examples, 'example')}",
            f"{caption} This is another sample than the ranking's, so compare these figures only with each other.",
            [name_column(rows, board.rows), *_accuracy_columns(board, rows, examples)],
            row_ids=[row.id for row in rows],
        )


def outer_stands_apart(board: Board, row: Row) -> bool:
    """Return whether the ranking shows a row's outer optimiser in a column, because its name there lacks it."""
    return bool(row.outer) and not shared_outer(board.rows) and row.outer not in row.display_name


def _name_columns(board: Board) -> Iterator[Column]:
    rows = board.rows
    names = [
        Cell(with_dagger(row.display_name or row.method, row), remark="" if row.display_name else row.suffix.strip())
        for row in rows
    ]
    yield Column("Method" if any(row.runs for row in rows) else "Model", names, numeric=False, names=True)
    if any(outer_stands_apart(board, row) for row in rows):
        yield Column(
            "Outer",
            [Cell(row.outer) if row.outer else MISSING for row in rows],
            numeric=False,
            on_phone=False,  # On a phone it stands below the name.
            meaning="the outer optimiser, which turns losses into a step on the weights",
        )


def _accuracy_columns(board: Board, rows: Sequence[Row], examples: int) -> Iterator[Column]:
    on_all = examples == board.examples
    keys = [CLEAN]
    if board.eps:
        keys += weakest_first(key for row in rows for key in row.scores)
    if board.eps and on_all:
        keys += [COMBINED, BEST_KNOWN, PROVED]
    for key in keys:
        scores = [row.score_on(key, examples) for row in rows]
        ranks = on_all and key == board.ranked_by
        is_extra = key == BEST_KNOWN and not ranks
        if not any(scores) or (is_extra and scores == [row.scores[board.ranked_by or CLEAN] for row in rows]):
            continue
        on_phone = ranks or key == CLEAN or not (on_all and board.ranked_by)
        yield replace(accuracy_column(board, rows, key, examples), minor=is_extra, on_phone=on_phone)
        if ranks:
            explanation = f"the confidence interval of {heading(key)} for the choice of test examples, not of seeds"
            yield interval_column([row.scores[key] for row in rows], explanation)
            yield other_average_column(board, rows)


def accuracy_column(board: Board, rows: Sequence[Row], key: str, examples: int) -> Column:
    """Score some rows by one attack on the first examples, and mark whatever makes their figures unlike."""
    on_all = examples == board.examples
    limits = [] if on_all else [f"first {examples:,}"]
    protocols = {protocol for row in rows for protocol in row.protocols(key)}
    doubted = [not row.doubts and _is_doubted(row, key) for row in rows]
    scores = [row.score_on(key, examples) for row in rows]
    cells = mean_cells(rows, scores, bold=on_all and len(protocols) <= 1 and not any(doubted))
    cells = [_with_remark(cell, "flagged") if doubt else cell for cell, doubt in zip(cells, doubted, strict=True)]
    if len(protocols) > 1:
        cells = [_with_remark(cell, row.departures(key)) for cell, row in zip(cells, rows, strict=True)]
    elif protocols and (departure := replace(protocols.pop(), code="")):
        limits.append(str(departure))
    title = f"{heading(key)} ({', '.join(limits)})" if limits else heading(key)
    return Column(title, cells, meaning=meaning(key))


def other_average_column(board: Board, rows: Sequence[Row]) -> Column:
    """Give the ranking's figure over all examples if it is a mean over classes, and the other way round."""
    key = board.ranked_by or CLEAN
    cells = mean_cells(rows, [other_average(row, key) for row in rows], bold=False)
    if board.balanced:
        return Column("Plain", cells, on_phone=False, meaning="the ranking's figure over all examples, of any class")
    explanation = "the ranking's figure as the mean over classes, since one class dominates"
    return Column("Balanced", cells, on_phone=False, meaning=explanation)


def _is_doubted(row: Row, key: str) -> bool:
    return is_attack(key) and key in row.scores and any(flag.doubts(key) for flag in row.flags)


def _seeds_cell(row: Row) -> Cell:
    finished = len(row.checkpoints)
    return Cell(str(finished), finished, remark=f"({len(row.lost)} more diverged)" if row.lost else "")


def _with_remark(cell: Cell, remark: str) -> Cell:
    return replace(cell, remark=f"{cell.remark} ({remark})".strip()) if remark else cell


def worst_class_column(board: Board, rows: Sequence[Row]) -> Column:
    cells = []
    for row in rows:
        worst = worst_class(board, row)
        cells.append(Cell(f"{worst.score.mean:.1f}", worst.score.mean, remark=f"({worst.name})") if worst else MISSING)
    explanation = "the lowest accuracy of any class, by the ranking's attack"
    return Column("Worst class", cells, minor=True, on_phone=False, meaning=explanation)


def training_columns(rows: Sequence[Row]) -> dict[str, Column]:
    attack, columns = heading(PGD), {}
    columns["last"] = Column(
        f"Last {attack}",
        mean_cells(rows, [row.last_pgd20 for row in rows], bold=False),
        minor=True,
        on_phone=False,
        meaning=f"{attack} at the last epoch; the other columns are for the epoch that validation chose",
    )
    columns["overfit"] = Column(
        "Overfit (%)",
        mean_cells(rows, [row.overfit for row in rows], bold=False, digits=1),
        on_phone=False,
        meaning=f"100 · (chosen − last) / chosen, of {attack} at those two epochs",
    )
    columns["passes"] = Column(
        "Passes",
        [Cell(large(row.passes), row.passes) if row.passes else MISSING for row in rows],
        minor=True,
        on_phone=False,
        meaning="the cost of one training, in forward and backward passes of one example through the network",
    )
    times = [row.training_seconds for row in rows]
    columns["time"] = Column(
        "Train time",
        [Cell(duration(time.mean), time.mean) if time else MISSING for time in times],
        on_phone=False,
        value_heading="Train time (s)",
    )
    columns["tuned"] = Column(
        "Tuned",
        [_tuned_cell(row) for row in rows],
        numeric=False,
        on_phone=False,
        meaning="the values that a search chose on validation accuracy, and how many settings it tried",
    )
    return columns


def _tuned_cell(row: Row) -> Cell:
    if not row.search:
        return MISSING
    chosen = ", ".join(f"{key}={chosen_values(row, key)}" for key in row.tuned_values)
    return Cell(chosen or "–", remark=f"({counted(row.search.trials, 'trial')})")


def _alerts(board: Board) -> Iterator[str]:
    for row in board.rows:
        reasons = " ".join(flag.message for flag in row.flags)
        if row.doubts:
            yield f"† {row.name} is flagged and not ranked. {reasons}"
        elif row.flags:
            yield f"{row.name} has a flag that does not concern the figure by which it is ranked. {reasons}"


def _training_notes(row: Row) -> Iterator[str]:
    """Yield what training noted, once for all the seeds whose notes differ only in their figures."""
    notes = once_each(note for run in row.runs for note in run.notes or [])
    for first, *others in grouped(notes, lambda note: re.sub(r"\d[\d.e-]*", "", note)).values():
        yield f"{row.name}: {first}{' Other seeds have this note with other figures.' if others else ''}"


def _notes(board: Board) -> Iterator[str]:
    if any("inner=quick" in row.details for row in board.rows if not row.display_name):
        yield "inner=quick: trained with a one-step attack (N-FGSM) in place of PGD. All rows are tested alike."
    for row in board.rows:
        yield from _training_notes(row)
    yield from hardware_notes(board.rows)
    if any(PROVED in row.scores for row in board.rows):
        yield "Proved is a lower bound, and each attack gives an upper bound. The true figure lies between them."
    for row in board.rows:
        results = [result for seed in row.checkpoints for result in seed.results if result.proved]
        if not any(result.proved and result.proved.accuracy for result in results):
            yield from dict.fromkeys(
                f"{row.name}: {note}" for result in results for note in result.notes.get("proofs", [])
            )
    if board.comparisons:
        yield "Overlapping intervals do not mean that two rows are alike: the paired differences decide that."
    if any(FAST in row.scores for row in board.rows):
        yield f"{heading(FAST)} is {attack_of(FAST).meaning}."
    if audit := board.fast_audit:
        yield (
            f"Over {counted(audit.models, 'model')}, {attack_of(FAST).name} missed {audit.missed:,} of "
            f"{attack_of(AUTOATTACK).name}'s {counted(audit.autoattack_breaks, 'break')} and added {audit.added:,}."
        )
    departures: dict[str, str] = {}
    for row in board.rows:
        for protocol in row.protocols(AUTOATTACK):
            departures |= protocol.autoattack_departures
    for mark, explanation in sorted(departures.items()):
        yield f"{heading(AUTOATTACK)} ({mark}): {explanation}."
