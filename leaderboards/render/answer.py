"""The question that a board asks, and its answer in sentences."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from bench.leaderboards.averaging import other_average
from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import CLEAN, PROVED
from bench.leaderboards.comparisons import UNDECIDED, VERDICTS, Comparison
from bench.leaderboards.render.pairs import OVERFITS, share_a_baseline, with_overfit
from bench.leaderboards.text import joined
from bench.wording import counted, listing

_MOST_TOLD_IN_FULL = 2
_MOST_FINDINGS = 5


@dataclass(frozen=True)
class Answer:
    question: str
    summary: str
    findings: list[str]


def answer(board: Board) -> Answer:
    if not board.criterion:
        return Answer("Which row is the most robust?", "No attack covers every row, so none is ranked.", [])
    pairs = board.asked
    basis = f"By {board.criterion.name} on {counted(board.examples, 'test example')}"
    if not pairs:
        (row,) = board.rows
        score, clean = row.scores[board.criterion.key], row.scores[CLEAN]
        summary = f"{basis}: {score.mean:.2f}% ({score.low:.1f} to {score.high:.1f}); clean {clean.mean:.2f}%."
        if other := other_average(row, board.criterion.key):
            summary += f" {'Over all examples' if board.balanced else 'In the mean over classes'}, {other.mean:.2f}%."
        if proved := row.scores.get(PROVED):
            summary += f" At least {proved.mean:.2f}% is proved."
        return Answer(f"How robust is {row.name}?", summary, [flag.message for flag in row.flags])
    if len(pairs) <= _MOST_TOLD_IN_FULL:
        summary, findings = f"{basis}:", [pair.sentence for pair in pairs]
    else:
        decided = [pair for pair in pairs if pair.decided]
        summary, findings = _tally(board, basis), [pair.finding for pair in decided[:_MOST_FINDINGS]]
        if len(decided) > _MOST_FINDINGS:
            findings.append(f"The tables have {len(decided) - _MOST_FINDINGS} more.")
    return Answer(_question(board), summary, findings + _overfit_findings(pairs))


def _question(board: Board) -> str:
    pairs, quality = board.asked, "robust" if board.eps else "accurate"
    if share_a_baseline(pairs):
        if len(pairs) == 1:
            subject = pairs[0].name
        else:
            subject = "any other row" if len(pairs) == len(board.rows) - 1 else "a row"
        baseline_was_chosen = board.planned or len(board.candidates) == 1
        baseline = pairs[0].baseline if baseline_was_chosen else f"{pairs[0].baseline}, the top row"
        return f"Is {subject} more {quality} than {baseline}?"
    outers = {(pair.row.outer, pair.control.outer) for pair in pairs}
    if len(outers) == 1 and all(pair in board.optimisers for pair in pairs):
        return f"Is {pairs[0].row.outer} more {quality} than {pairs[0].control.outer}?"
    return f"In each planned pair, is the first more {quality} than the second?"


def _tally(board: Board, basis: str) -> str:
    """Count the comparisons by verdict, in one sentence."""
    counts = Counter(pair.verdict for pair in board.asked)
    among = f"of the {len(board.asked)} {'planned' if board.planned else 'exploratory'} comparisons"
    if set(counts) == {UNDECIDED}:
        return f"Not settled. {basis}, none {among} shows a gain or a loss, or rules both out."
    phrases = [f"{counts[word]} {'are' if counts[word] > 1 else 'is'} {word}" for word in VERDICTS if word in counts]
    obstacles = [word for word in counts if word not in VERDICTS]
    phrases += [f"{counts[word]} {'have' if counts[word] > 1 else 'has'} {word}" for word in obstacles]
    return f"{basis}: {among}, {joined(phrases)}."


def _overfit_findings(pairs: Sequence[Comparison]) -> list[str]:
    findings = []
    for verdict, how_much in OVERFITS.items():
        if found := [pair for pair in with_overfit(pairs) if pair.overfit_verdict == verdict]:
            names = listing([pair.name for pair in found], _MOST_FINDINGS)
            verb = "overfit" if len(found) > 1 else "overfits"
            other = found[0].baseline if share_a_baseline(found) else "their baselines"
            findings.append(f"{names} {verb} {how_much} than {other}.")
    return findings
