"""Boards: the rows that share their test examples and threat, ranked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bench.norms import NORMS
from bench.wording import counted

from .comparisons import Comparison, FastAudit, audit_fast_attack, compare_optimisers
from .entries import Entry, grouped, merge
from .record import Result
from .rows import Row, make_rows
from .text import digest, radius, slug

STRONGEST_FIRST = ("autoattack", "fast", "pgd20")
FULL_EPOCHS = 200


@dataclass(frozen=True)
class Board:
    data: str
    data_sha256: str
    data_notes: list[str]
    examples: int
    norm: str
    eps: float
    ranked_by: str | None  # None if no attack covers every example of every row
    rows: list[Row]  # best first, flagged ones last
    comparisons: list[Comparison]
    fast_audit: FastAudit | None

    @property
    def id(self) -> str:
        return f"{slug(self.data)}-{self.norm}-{digest(self.data_sha256, self.eps)}"

    @property
    def title(self) -> str:
        return f"{self.data}, {NORMS[self.norm].symbol}, ε = {radius(self.eps)}"

    @property
    def entries(self) -> list[Entry]:
        return [entry for row in self.rows for entry in row.entries]

    @property
    def autoattack_standard(self) -> bool:
        return all(row.autoattack_standard for row in self.rows)

    @property
    def warnings(self) -> list[str]:
        """What a reader must know before quoting the board."""
        warnings = list(self.data_notes)
        if self.ranked_by == "pgd20":
            warnings.append(
                "Ranked by PGD-20 alone, which can overstate robustness. "
                "Evaluate every row with --suite fast or --suite standard before quoting this order."
            )
        if self.ranked_by is None:
            warnings.append("Not ranked: no attack covers every example of every row.")
        epochs = [row.settings.get("epochs") for row in self.rows]
        if short := sorted({count for count in epochs if isinstance(count, int) and count < FULL_EPOCHS / 2}):
            span = f"{short[0]} to " * (len(short) > 1) + counted(short[-1], "epoch")
            warnings.append(
                f"Runs of {span} are far shorter than the {FULL_EPOCHS}-epoch recipe for the ENGM paper's table: "
                "they can neither confirm nor refute the paper."
            )
        return warnings


def make_boards(results: Sequence[Result]) -> list[Board]:
    groups = grouped(results, lambda r: (r.data.sha256, r.examples, r.threat.norm, float(r.threat.eps)))
    boards = [_make_board(same, *key) for key, same in groups.items()]
    return sorted(boards, key=lambda board: (board.data, board.norm, board.eps, -board.examples, board.data_sha256))


def _make_board(results: Sequence[Result], sha256: str, examples: int, norm: str, eps: float) -> Board:
    entries = merge(results)
    candidates = STRONGEST_FIRST if eps else ("clean",)
    attack = next((key for key in candidates if all(len(e.outcomes.get(key, "")) == examples for e in entries)), None)
    rows = _ranked(make_rows(entries), attack)
    name = min(result.data.name for result in results)
    notes = sorted({result.data.note for result in results} - {""})
    comparisons = compare_optimisers(rows, attack) if attack else []
    return Board(name, sha256, notes, examples, norm, eps, attack, rows, comparisons, audit_fast_attack(entries))


def _ranked(rows: Sequence[Row], attack: str | None) -> list[Row]:
    """Equal accuracies share a rank; flagged rows get none."""
    if attack is None:
        return sorted(rows, key=lambda row: (bool(row.flags), row.label))
    order = sorted(rows, key=lambda r: (bool(r.flags), -r.scores[attack].mean, -r.scores["clean"].mean, r.label))
    ranks: dict[float, int] = {}
    return [
        row if row.flags else replace(row, rank=ranks.setdefault(row.scores[attack].mean, place))
        for place, row in enumerate(order, start=1)
    ]
