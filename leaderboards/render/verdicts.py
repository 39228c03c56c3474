"""What was asked of a board and what was found: in sentences, and in tables of paired differences."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import CLEAN, PGD
from bench.leaderboards.comparisons import BETTER, EQUIVALENT, TOO_FEW_SEEDS, UNDECIDED, VERDICTS, WORSE, Comparison
from bench.leaderboards.differences import Difference
from bench.leaderboards.render.table import MISSING, Column, Field, Table, filled, heading, seed_counts
from bench.leaderboards.rows import Row
from bench.leaderboards.text import fixed, joined, signed
from bench.wording import counted, listing

_TOLD_IN_FULL, _MOST_FINDINGS = 2, 5
_OVERFITS = {BETTER: "less", WORSE: "more"}


@dataclass(frozen=True)
class Answer:
    question: str
    summary: str
    findings: list[str]


def answer(board: Board) -> Answer:
    pairs = board.asked
    if not board.criterion:
        return Answer("Which row is the most robust?", "No attack covers every row, so none is ranked.", [])
    basis = f"By {board.criterion.name} on {counted(board.examples, 'test example')}"
    if not pairs:
        (row,) = board.rows
        score, clean = row.scores[board.criterion.key], row.scores[CLEAN]
        said = f"{basis}: {score.mean:.2f}% ({score.low:.1f} to {score.high:.1f}); clean {clean.mean:.2f}%."
        return Answer(f"How robust is {row.name}?", said, [flag.message for flag in row.flags])
    if len(pairs) <= _TOLD_IN_FULL:
        return Answer(_question(board), f"{basis}:", [pair.sentence for pair in pairs] + _overfit_findings(pairs))
    counts, decided = Counter(pair.verdict for pair in pairs), [pair for pair in pairs if pair.decided]
    said = joined(
        [
            f"{count} {('has', 'have')[count > 1] if word not in VERDICTS else ('is', 'are')[count > 1]} {word}"
            for word, count in sorted(counts.items(), key=lambda item: [*VERDICTS, item[0]].index(item[0]))
        ]
    )
    among = f"of the {len(pairs)} {'planned' if board.planned else 'exploratory'} comparisons"
    summary = f"{basis}: {among}, {said}."
    if set(counts) == {UNDECIDED}:
        summary = f"Not settled. {basis}, none {among} shows a gain or a loss, or rules both out."
    more = len(decided) - _MOST_FINDINGS
    findings = [pair.finding for pair in decided[:_MOST_FINDINGS]] + [f"The tables have {more} more."] * (more > 0)
    return Answer(_question(board), summary, findings + _overfit_findings(pairs))


def _question(board: Board) -> str:
    pairs, quality = board.asked, "robust" if board.eps else "accurate"
    if len({pair.control for pair in pairs}) == 1:
        some = pairs[0].name if len(pairs) == 1 else "any other row" if board.rows[len(pairs) + 1 :] == [] else "a row"
        top = ", the top row" * (not board.planned and len(board.candidates) != 1)
        return f"Is {some} more {quality} than {pairs[0].baseline}{top}?"
    if all(pair in board.optimisers for pair in pairs):
        return f"Is ENGM more {quality} than MSGD?"
    return f"In each planned pair, is the first more {quality} than the second?"


def same_pairs(first: Sequence[Comparison], second: Sequence[Comparison]) -> bool:
    return {(pair.row, pair.control) for pair in first} == {(pair.row, pair.control) for pair in second}


def pair_names(pairs: Sequence[Comparison]) -> list[str]:
    """Without the baseline, if they all have the same."""
    alone = len({pair.control for pair in pairs}) == 1
    return [(pair.name if alone else _pair_name(pair)) + " †" * bool(pair.row.flags) for pair in pairs]


def _pair_name(pair: Comparison) -> str:
    row, control = pair.row, pair.control
    if (row.method, row.details) == (control.method, control.details) and not row.display_name + control.display_name:
        return f"{row.method}{row.suffix}: {row.outer} − {control.outer}"
    return f"{row.name} − {control.name}"


def baseline_table(board: Board, baseline: Row) -> Table:
    pairs = board.against(baseline)
    return _differences(board, f"Against {baseline.name}", pairs, [pair.row.id for pair in pairs])


def pair_tables(board: Board) -> list[Table]:
    """Beside the table against the baseline: the planned pairs, ENGM − MSGD, and Overfit."""
    tables = []
    if board.planned and not any(same_pairs(board.planned, other) for other in (board.comparisons, board.optimisers)):
        tables.append(_differences(board, "Planned comparisons", board.planned, _both_ids(board.planned)))
    if board.optimisers:
        tables.append(_differences(board, "ENGM − MSGD", board.optimisers, _both_ids(board.optimisers)))
    if pairs := _overfitting(board.planned or board.optimisers or board.comparisons):
        tables.append(_overfit_table(pairs))
    return tables


def _overfitting(pairs: Sequence[Comparison]) -> list[Comparison]:
    """Those that have a difference in Overfit, unless every run was at its best in its last epoch."""
    known = [pair for pair in pairs if pair.overfit]
    return known if any(run.overfit for pair in known for side in pair.sides for run in side.runs) else []


def _overfit_findings(pairs: Sequence[Comparison]) -> list[str]:
    known = _overfitting(pairs)
    named = {
        word: [pair.name for pair in known if pair.overfit_verdict == verdict] for verdict, word in _OVERFITS.items()
    }
    return [
        f"{listing(names, _MOST_FINDINGS)} {'overfit' if names[1:] else 'overfits'} {word} than "
        f"{known[0].baseline if len({pair.control for pair in known}) == 1 else 'the other row of the pair'}."
        for word, names in named.items()
        if names
    ]


def _differences(board: Board, title: str, pairs: Sequence[Comparison], row_ids: list[str]) -> Table:
    assert board.criterion
    key, seeds = board.criterion.key, [pair.robust.seeds for pair in pairs]
    columns = [
        _names(pairs),
        *([seed_counts(seeds)] if max(seeds) > 1 else []),
        *([Column(f"Δ {heading(CLEAN)}", [_gap(pair.clean) for pair in pairs], on_phone=False)] * (key != CLEAN)),
        Column(f"Δ {heading(key)}", [_gap(pair.robust) for pair in pairs]),
        Column("Verdict", [_verdict(pair, pair.verdict, pair.verdict) for pair in pairs], numeric=False),
        Column(
            "Would settle it",
            [Field(pair.to_settle) if pair.needs else MISSING for pair in pairs],
            numeric=False,
            on_phone=False,
        ),
    ]
    caption = (
        f"Differences (Δ) in points on the same examples. Verdicts are for {board.criterion.name}. The 95% intervals "
        f"cover the choice of test examples{', and of seeds where a row has several' * (max(seeds) > 1)}."
    )
    return Table(title, caption, filled(columns), _notes(pairs), row_ids)


def _overfit_table(pairs: Sequence[Comparison]) -> Table:
    def levels(title: str, side: int) -> Column:
        means = [found.mean for pair in pairs if (found := pair.sides[side].overfit)]
        return Column(title, [Field(fixed(mean, 1), value=mean) for mean in means], on_phone=False)

    verdicts = [pair.overfit_verdict or "" for pair in pairs]
    said = [_verdict(pair, _OVERFITS.get(word, word), word) for pair, word in zip(pairs, verdicts, strict=True)]
    return Table(
        "Robust overfitting",
        f"Overfit (%) is the share of the chosen epoch's {heading(PGD)} accuracy that the last epoch has lost. "
        "The 95% intervals cover the choice of seeds and test examples.",
        [
            _names(pairs, against=True),
            levels("First", 0),
            levels("Second", 1),
            Column("Δ Overfit", [_gap(pair.overfit) for pair in pairs if pair.overfit]),
            Column("The first overfits", said, numeric=False),
        ],
        row_ids=_both_ids(pairs),
    )


def _names(pairs: Sequence[Comparison], *, against: bool = False) -> Column:
    names = list(map(_pair_name, pairs)) if against else pair_names(pairs)
    return Column("Row", list(map(Field, names)), numeric=False, names=True)


def _both_ids(pairs: Sequence[Comparison]) -> list[str]:
    return [f"{pair.row.id} {pair.control.id}" for pair in pairs]


def _gap(gap: Difference) -> Field:
    ends = (("low", gap.low), ("high", gap.high))
    return Field(signed(gap.mean), f"({signed(gap.low)}, {signed(gap.high)})", gap.mean, parts=ends)


def _verdict(pair: Comparison, text: str, verdict: str) -> Field:
    return Field(text, "(exploratory)" * (pair.exploratory and not pair.obstacle), verdict=verdict)


def _notes(pairs: Sequence[Comparison]) -> list[str]:
    planned = max((len(pair.study.planned) for pair in pairs if pair.planned), default=0)
    gaps = joined(sorted({f"±{pair.study.gap:g}" for pair in pairs if pair.verdict == EQUIVALENT}))
    notes = {
        f"The intervals of the {planned} planned comparisons hold together.": planned > 1,
        "An exploratory comparison was not planned. Its interval holds for that pair alone, so among many such "
        "verdicts some will be false.": any(pair.exploratory and not pair.obstacle for pair in pairs),
        f"Equivalent means that the interval lies within {gaps}.": gaps,
        "With one seed, seed noise is unknown and left out of the interval. Train three seeds for a verdict.": any(
            pair.obstacle == TOO_FEW_SEEDS[1] for pair in pairs
        ),
        "A planned pair is compared on the seeds that both rows have.": any(
            pair.sides != (pair.row, pair.control) for pair in pairs
        ),
        "An outside checkpoint is compared as those very weights, which says nothing of how it was trained.": any(
            not (pair.row.runs and pair.control.runs) for pair in pairs
        ),
    }
    return [note for note, applies in notes.items() if applies]
