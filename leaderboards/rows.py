"""Rows: the seeds of one training recipe, or one outside checkpoint."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from .entries import Entry, Recipe, grouped, recipe
from .intervals import Score, Spread, score, spread
from .labels import describe, method_name
from .record import Flag, TrainingInfo


@dataclass(frozen=True)
class Row:
    entries: list[Entry]  # one per seed
    recipe: Recipe
    details: list[str]  # what tells it from the board's other rows
    repeat: bool = False  # further weights of a seed that another row counts
    rank: int | None = None

    @cached_property
    def settings(self) -> dict[str, object]:
        return dict(sorted(self.recipe, key=lambda item: item[0]))

    @property
    def method(self) -> str:
        return method_name(str(self.settings["method"])) if "method" in self.settings else self.entries[0].name

    @property
    def outer(self) -> str:
        return str(self.settings.get("outer", "")).upper().replace("-FAST", "-fast")

    @property
    def suffix(self) -> str:
        return f" ({', '.join(self.details)})" if self.details else ""

    @property
    def label(self) -> str:
        return self.method + (f" + {self.outer}" if self.outer else "") + self.suffix

    @property
    def runs(self) -> list[TrainingInfo]:
        return [entry.training for entry in self.entries if entry.training]

    @property
    def flags(self) -> list[Flag]:
        return list(dict.fromkeys(flag for entry in self.entries for flag in entry.flags))

    @property
    def autoattack_standard(self) -> bool:
        return all(entry.autoattack_standard for entry in self.entries)

    @property
    def overfit(self) -> Spread | None:
        return spread([run.overfit for run in self.runs])

    @property
    def last_pgd20(self) -> Spread | None:
        return spread([run.last_pgd20 for run in self.runs])

    @property
    def training_seconds(self) -> Spread | None:
        return spread([run.seconds for run in self.runs])

    @cached_property
    def scores(self) -> dict[str, Score]:
        """Each attack that ran, on the examples that it reached in every seed it ran on."""
        attacks = sorted({attack for entry in self.entries for attack in entry.outcomes})
        ran = {attack: [e.outcomes[attack] for e in self.entries if attack in e.outcomes] for attack in attacks}
        return {attack: score([kept[: min(map(len, ran[attack]))] for kept in ran[attack]]) for attack in attacks}

    def score_on(self, attack: str, examples: int) -> Score | None:
        """Accuracy on the first examples, over the seeds on which the attack went that far."""
        outcomes = [entry.outcomes.get(attack, "")[:examples] for entry in self.entries]
        complete = [kept for kept in outcomes if len(kept) == examples]
        return score(complete) if complete else None


def make_rows(entries: Sequence[Entry]) -> list[Row]:
    recipes = grouped(entries, lambda entry: recipe(entry.training))
    rows = [Row([entry], frozenset(), []) for entry in recipes.pop(frozenset(), [])]
    for shared, details in describe(list(recipes)).items():
        by_seed = grouped(recipes[shared], lambda entry: str(entry.seed))
        seeds = [by_seed[seed] for seed in sorted(by_seed, key=lambda seed: (len(seed), seed))]
        rows.append(Row([first for first, *_ in seeds], shared, details))
        for entry in (entry for _, *others in seeds for entry in others):
            assert entry.training
            which = [f"seed {entry.seed}", f"epoch {entry.training.epoch}", _weights(entry)]
            rows.append(Row([entry], shared, details + which, repeat=True))
    for tell in (_weights, lambda entry: f"{entry.model.arch}, normalisation {entry.model.normalization}"):
        uses = Counter(row.label for row in rows)
        rows = [replace(r, details=[*r.details, tell(r.entries[0])]) if uses[r.label] > 1 else r for r in rows]
    return rows


def _weights(entry: Entry) -> str:
    return f"weights {entry.model.sha256[:8]}"
