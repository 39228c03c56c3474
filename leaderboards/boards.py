"""Boards: the rows that share their test examples and threat, ranked."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from itertools import product
from typing import TypeVar
from weakref import WeakKeyDictionary

from bench.leaderboards import cautions
from bench.leaderboards.averaging import averaged
from bench.leaderboards.checkpoints import (
    AUTOATTACK,
    CLEAN,
    FAST,
    Checkpoint,
    Criterion,
    grouped,
    merge,
    threat_of,
    with_criterion,
)
from bench.leaderboards.comparisons import Comparison
from bench.leaderboards.conclusions import conclusions
from bench.leaderboards.lost_seeds import LostSeed
from bench.leaderboards.rows import Row, make_rows, with_lost_seeds
from bench.leaderboards.selection import (
    fits,
    optimiser_pairs,
    repeats_of,
    rows_meant,
    studies_in,
    unmatched_words,
    with_studies,
)
from bench.leaderboards.study import Studies, Study
from bench.leaderboards.text import digest, slug
from bench.records.paths import without_folders
from bench.records.result import Result, ThreatInfo
from bench.wording import listing

Made = TypeVar("Made")


@dataclass(frozen=True)
class FastAudit:
    """How the fast attack did against AutoAttack, in examples summed over the models that met both."""

    models: int
    autoattack_breaks: int
    missed: int
    added: int


@dataclass(frozen=True, eq=False)
class Board:
    data: str
    data_sha256: str
    data_notes: list[str]
    examples: int
    threat_info: ThreatInfo
    criterion: Criterion | None  # There is none unless some attack covers every example of every row.
    rows: list[Row]  # The best come first, and those in doubt last.
    baseline_words: str | None  # The words by which the user picked a baseline.
    lost: list[LostSeed] = field(default_factory=list)  # Diverged seeds of recipes that have no row on any board.
    unmatched: list[str] = field(default_factory=list)  # Words in its plans that fit no row on any board.

    @property
    def id(self) -> str:
        _, *size_and_limits = self.threat_info.identity
        name = f"{slug(self.data)}-{self.norm}-{digest(self.data_sha256, *size_and_limits)}"
        return f"{name}-balanced" if self.balanced else name

    @property
    def norm(self) -> str:
        return self.threat_info.norm

    @property
    def eps(self) -> float:
        return self.threat_info.eps

    @property
    def peer_name(self) -> str | None:
        """Return RobustBench's name for its threat, if published figures are about such a threat on pixels."""
        return None if self.threat_info.range else self.threat_info.as_threat().peer_name

    @property
    def balanced(self) -> bool:
        """Return whether its accuracies are means over classes."""
        return bool(self.rows[0].classes)

    @property
    def threat(self) -> str:
        threat = self.threat_info.as_threat()
        return f"{threat.symbol}, {threat.size_label}"

    @property
    def title(self) -> str:
        return f"{self.data}, {self.threat}"

    @property
    def data_key(self) -> str:
        """Spell the data's name as published figures do, so that CIFAR-10.npz holds cifar10."""
        return re.sub(r"[-_ ]", "", self.data.lower())

    @property
    def ranked_by(self) -> str | None:
        return self.criterion.key if self.criterion else None

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [checkpoint for row in self.rows for checkpoint in row.checkpoints]

    @cached_property
    def studies(self) -> list[Study]:
        return studies_in(self.rows)

    @cached_property
    def candidates(self) -> list[Row]:
        """List the rows that the words for the baseline fit: the user's, else those of a study that picks one row."""
        for words in [self.baseline_words] if self.baseline_words else [study.baseline for study in self.studies]:
            # A question that is asked on several networks has a baseline for each. The first one stands for them.
            if words and (repeats := repeats_of(words, self.rows)):
                return repeats[:1]
        if self.baseline_words:
            return rows_meant(self.baseline_words, self.rows)
        meant = (rows_meant(study.baseline, self.rows) for study in self.studies if study.baseline)
        return next((rows for rows in meant if len(rows) == 1), [])

    @property
    def baseline(self) -> Row:
        return self.candidates[0] if len(self.candidates) == 1 else self.rows[0]

    @cached_property
    def comparisons(self) -> list[Comparison]:
        return self.against(self.baseline)

    def against(self, baseline: Row) -> list[Comparison]:
        return self._compared((row, baseline) for row in self.rows)

    @cached_property
    def planned(self) -> list[Comparison]:
        pairs: dict[frozenset[Row], tuple[Row, Row]] = {}
        for study in self.studies:
            members = [row for row in self.rows if study in row.studies]
            for row_words, control_words in study.planned:
                rows = [row for row in members if fits(row_words, row, study)]
                controls = [row for row in members if fits(control_words, row, study)]
                for pair in product(rows, controls):
                    pairs.setdefault(frozenset(pair), pair)
        return [pair for pair in self._compared(pairs.values()) if pair.planned]

    @property
    def repeats_a_question(self) -> bool:
        """Return whether its plan asks one question on several networks, so that each has a baseline of its own."""
        return len({pair.condition for pair in self.planned}) > 1

    @property
    def asked(self) -> list[Comparison]:
        return self.planned or self.comparisons

    @cached_property
    def optimisers(self) -> list[Comparison]:
        return self._compared(optimiser_pairs(self.rows))

    def _compared(self, pairs: Iterable[tuple[Row, Row]]) -> list[Comparison]:
        """Each pair is worked out once, however many tables show it."""
        if not (key := self.ranked_by):
            return []
        return [
            self._known_pairs.setdefault((row, control), Comparison(row, control, key, alone=len(self.rows) == 2))
            for row, control in pairs
            if row is not control
        ]

    @cached_property
    def _known_pairs(self) -> dict[tuple[Row, Row], Comparison]:
        return {}

    @cached_property
    def fast_audit(self) -> FastAudit | None:
        met_both = [model.outcomes for model in self.checkpoints if {FAST, AUTOATTACK} <= model.outcomes.keys()]
        breaks = missed = added = 0
        for outcomes in met_both:
            reached = len(outcomes[AUTOATTACK])
            # Each number has one bit for each example, which is set if the example is still classified correctly.
            clean, fast, reference = (int(outcomes[key][:reached], 2) for key in (CLEAN, FAST, AUTOATTACK))
            breaks += (clean & ~reference).bit_count()
            missed += (clean & ~reference & fast).bit_count()
            added += (clean & reference & ~fast).bit_count()
        return FastAudit(len(met_both), breaks, missed, added) if met_both else None

    @cached_property
    def warnings(self) -> list[str]:
        """List what a reader must know before quoting the board, the gravest first."""
        unplanned = [] if self.repeats_a_question else self.comparisons
        return [
            *cautions.lost_recipe_warnings(self.lost),
            *self._warnings_on_words(),
            *(warning for study in self.studies for warning in cautions.attempt_warnings(study, self.id)),
            *cautions.measurement_warnings(self.rows, self.criterion),
            *cautions.fairness_warnings(self.rows, [*self.planned, *unplanned, *self.optimisers]),
            *self.data_notes,
            *cautions.short_run_warnings(self.optimisers, self.data_key),
        ]

    def _warnings_on_words(self) -> Iterator[str]:
        if self.baseline_words and len(self.candidates) != 1 and len(self.rows) > 1:
            meant = listing([row.name for row in self.candidates]) or "no row here"
            yield f"The baseline “{without_folders(self.baseline_words)}” fits {meant}, so the top row stands in."
        if self.unmatched:
            quoted = [f"“{without_folders(words)}”" for words in self.unmatched]
            yield f"These words in board.json fit no row, or name rows that have not run yet: {listing(quoted)}."
        if len(self.planned) > sum(len(study.planned) for study in self.studies):
            yield "The words of a planned pair fit several rows, so the intervals are too narrow. Add words."


def conclusions_of(boards: Sequence[Board]) -> list[str]:
    """Say where each gain holds, of the questions that were asked on several data sets or networks."""
    return conclusions([pair for board in boards for pair in board.planned])


def per_board(work: Callable[[Board], Made]) -> Callable[[Board], Made]:
    """Remember what several formats need, for as long as its board lives."""
    made: WeakKeyDictionary[Board, Made] = WeakKeyDictionary()

    @wraps(work)
    def remembered(board: Board) -> Made:
        if board not in made:
            made[board] = work(board)
        return made[board]

    return remembered


def make_boards(
    results: Sequence[Result],
    baseline: str | None = None,
    names: Mapping[str, str] | None = None,
    studies: Studies | None = None,
    lost: Sequence[LostSeed] = (),
    balanced: bool | None = None,
) -> list[Board]:
    boards = []
    for (sha256, examples, _), same in grouped(results, _conditions).items():
        threat = min(map(threat_of, same), key=lambda threat: threat.label)  # One mask may have several names.
        criterion, checkpoints = with_criterion(merge(same), examples, threat.eps)
        rows = [replace(with_lost_seeds(row, lost), criterion=criterion) for row in make_rows(checkpoints)]
        rows = averaged(with_studies(rows, studies or {}, names or {}), balanced)
        criterion = rows[0].criterion
        rows = _ranked(rows, criterion)
        data = min(result.data.name for result in same)
        notes = sorted({result.data.note for result in same} - {""})
        boards.append(Board(data, sha256, notes, examples, threat, criterion, rows, baseline))
    boards.sort(key=lambda board: (board.data, board.threat_info.identity, -board.examples, board.data_sha256))
    return _with_what_has_no_row(boards, lost)


def _conditions(result: Result) -> tuple[str, int, ThreatInfo]:
    return result.data.sha256, result.examples, threat_of(result)


def _ranked(rows: Sequence[Row], criterion: Criterion | None) -> list[Row]:
    """Equal accuracies share a rank. A row whose figure is in doubt gets none."""
    if criterion is None:
        return sorted(rows, key=lambda row: (bool(row.doubts), row.label))
    accuracy = {row: row.scores[criterion.key].mean for row in rows}
    order = sorted(rows, key=lambda row: (bool(row.doubts), -accuracy[row], -row.scores[CLEAN].mean, row.label))
    ranks: dict[float, int] = {}
    return [
        row if row.doubts else replace(row, rank=ranks.setdefault(accuracy[row], place))
        for place, row in enumerate(order, start=1)
    ]


def _with_what_has_no_row(boards: Sequence[Board], lost: Sequence[LostSeed]) -> list[Board]:
    """Give the boards the recipes whose every seed diverged, and the words of a plan that fit nothing."""
    rows_by_board = [board.rows for board in boards]
    rows = [row for board in boards for row in board.rows]
    rowless = [run for run in lost if not any(run.shares_recipe_with(row.checkpoints[0]) for row in rows)]

    def homes(run: LostSeed) -> Sequence[Board]:
        threat = run.settings.get("norm"), run.settings.get("eps")
        return [board for board in boards if (board.norm, board.eps) == threat] or boards

    return [
        replace(
            board,
            lost=[run for run in rowless if board in homes(run)],
            unmatched=[words for study in board.studies for words in unmatched_words(study, rows_by_board)],
        )
        for board in boards
    ]
