"""Paired comparisons on one board: ENGM against MSGD, and the fast attack against AutoAttack."""

from collections.abc import Sequence
from dataclasses import dataclass

from .entries import Entry, Recipe
from .intervals import Difference, as_matrix, difference
from .rows import Row


@dataclass(frozen=True)
class Comparison:
    engm: Row
    msgd: Row
    clean: Difference
    robust: Difference  # under the attack that ranks the board
    flagged: bool

    @property
    def verdict(self) -> str:
        return "no verdict: flagged" if self.flagged else self.robust.verdict


@dataclass(frozen=True)
class FastAudit:
    """Counts of examples, summed over the models that met both attacks."""

    models: int
    autoattack_breaks: int
    missed: int
    added: int


def compare_optimisers(rows: Sequence[Row], attack: str) -> list[Comparison]:
    def without_outer(row: Row) -> Recipe:
        return frozenset(item for item in row.recipe if item[0] not in ("outer", "alpha"))

    controls = {without_outer(row): row for row in rows if row.outer == "MSGD" and not row.repeat}
    comparisons = []
    for row in sorted(rows, key=lambda row: row.label):
        if not row.outer.startswith("ENGM") or row.repeat or not (control := controls.get(without_outer(row))):
            continue
        by_seed = {entry.seed: entry for entry in control.entries}
        if pairs := [(entry, by_seed[entry.seed]) for entry in row.entries if entry.seed in by_seed]:
            clean, robust = (
                difference([engm.outcomes[key] for engm, _ in pairs], [msgd.outcomes[key] for _, msgd in pairs])
                for key in ("clean", attack)
            )
            comparisons.append(Comparison(row, control, clean, robust, bool(row.flags or control.flags)))
    return comparisons


def audit_fast_attack(entries: Sequence[Entry]) -> FastAudit | None:
    both = [entry.outcomes for entry in entries if {"fast", "autoattack"} <= entry.outcomes.keys()]
    breaks = missed = added = 0
    for outcomes in both:
        reached = len(outcomes["autoattack"])
        clean, fast, autoattack = as_matrix([outcomes[key][:reached] for key in ("clean", "fast", "autoattack")]) == 1
        breaks += int((clean & ~autoattack).sum())
        missed += int((clean & ~autoattack & fast).sum())
        added += int((clean & autoattack & ~fast).sum())
    return FastAudit(len(both), breaks, missed, added) if both else None
