"""Rows: the seeds of one training recipe, or outside checkpoints."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from bench.leaderboards.checkpoints import (
    AUTOATTACK,
    CLEAN,
    SHORT_HASH,
    Checkpoint,
    Criterion,
    Protocol,
    Recipe,
    Settings,
    grouped,
    settings_of,
    threat_of,
    weakest_first,
)
from bench.leaderboards.differences import Sample
from bench.leaderboards.labels import describe, method_title, recipe_title
from bench.leaderboards.lost_seeds import LostSeed, how_they_ended
from bench.leaderboards.study import Study
from bench.leaderboards.text import digest, setting, slug
from bench.methods import outer_named
from bench.records.balance import balanced_score, example_weights
from bench.records.identity import CODE
from bench.records.intervals import Score, Spread, score, spread
from bench.records.result import Flag, ThreatInfo, TrainingInfo
from bench.records.tuning import SearchInfo
from bench.wording import counted

DIVERGED_FLAG = "diverged"


@dataclass(frozen=True, eq=False)
class Row:
    checkpoints: list[Checkpoint]  # There is one for each seed.
    details: list[str]  # The phrases that tell it from the board's other rows.
    repeat: bool = False  # It holds further weights of a seed that another row counts.
    rank: int | None = None
    display_name: str = ""
    side_name: str = ""  # The name that it was given. Its display name adds the network if other rows share this one.
    studies: list[Study] = field(default_factory=list)  # Those of the folders that hold its results.
    lost: list[LostSeed] = field(default_factory=list)  # Its seeds that diverged, and so have no checkpoint.
    criterion: Criterion | None = None  # The figure by which it is ranked and compared.
    classes: str = ""  # If its accuracies are means over classes, this has each example's class, as in "3 8 8 0".

    @property
    def recipe(self) -> Recipe:
        return self.checkpoints[0].recipe

    @property
    def threat(self) -> ThreatInfo:
        return threat_of(self.checkpoints[0].results[0])

    @cached_property
    def settings(self) -> Settings:
        return settings_of(self.runs[0]) if self.runs else {}

    @property
    def method(self) -> str:
        if self.runs:
            return method_title(self.settings)
        return self.checkpoints[0].row or self.checkpoints[0].name

    @property
    def outer(self) -> str:
        return outer_named(str(self.settings.get("outer", ""))).title

    @property
    def is_clipped(self) -> bool:
        return outer_named(str(self.settings.get("outer", ""))).clips

    @property
    def suffix(self) -> str:
        return f" ({', '.join(self.details)})" if self.details else ""

    @cached_property
    def label(self) -> str:
        return (recipe_title(self.settings) if self.runs else self.method) + self.suffix

    @property
    def name(self) -> str:
        return self.display_name or self.label

    @cached_property
    def id(self) -> str:
        return f"{slug(self.label)}-{digest(self.label)[:4]}"

    @cached_property
    def runs(self) -> list[TrainingInfo]:
        return [checkpoint.training for checkpoint in self.checkpoints if checkpoint.training]

    @property
    def seeds(self) -> list[Any]:
        return [checkpoint.seed for checkpoint in self.checkpoints]

    @cached_property
    def _samples(self) -> dict[tuple[str, bool], Sample]:
        return {}

    def sample(self, attack: str, *, fixed: bool) -> Sample:
        """Return its outcomes for a comparison. As `fixed` weights, it has no seed noise and no more to gain."""
        if (attack, fixed) not in self._samples:
            outcomes = [checkpoint.outcomes[attack] for checkpoint in self.checkpoints]
            # On a board without an attack, clean accuracy is what was tuned for.
            is_tuned_for = attack != CLEAN or (self.criterion is not None and self.criterion.key == CLEAN)
            headroom = self.headroom if is_tuned_for and not fixed else 0
            was_spread = bool(self.search and self.search.spread and self.search.trials > 1)
            seeds = () if fixed else self.seeds
            weights = example_weights(self.classes, len(outcomes[0])) if self.classes else None
            self._samples[attack, fixed] = Sample(outcomes, seeds, tuned=was_spread, headroom=headroom, weights=weights)
        return self._samples[attack, fixed]

    @cached_property
    def search(self) -> SearchInfo | None:
        """Return the record of its tuning. If tuning went on between seeds, the latest record has the most trials."""
        searches = [run.search for run in self.runs if run.search]
        return max(searches, key=lambda search: search.trials, default=None)

    @property
    def headroom(self) -> float:
        """Return the points that more tuning might still give it."""
        return (self.search and self.search.headroom) or 0

    @property
    def tuned(self) -> Settings:
        return self.search.chosen if self.search else {}

    @property
    def tuned_values(self) -> dict[str, list[Any]]:
        """List the values of each tuned setting. Only seeds that were spread over settings have several."""
        choices = [run.search.chosen for run in self.runs if run.search]
        values = {key: [chosen.get(key) for chosen in choices] for key in sorted(self.tuned)}
        return {key: [same[0] for same in grouped(values[key], repr).values()] for key in values}

    @cached_property
    def flags(self) -> list[Flag]:
        """List every reason to doubt one of its figures."""
        flags = list(dict.fromkeys(flag for checkpoint in self.checkpoints for flag in checkpoint.flags))
        if self.lost:
            message = (
                f"It lost {len(self.lost)} of its {len(self.lost) + len(self.checkpoints)} seeds, so its figures "
                f"describe only the survivors. {how_they_ended(self.lost)}"
            )
            flags.append(Flag(DIVERGED_FLAG, message))
        return flags

    @property
    def doubts(self) -> list[Flag]:
        """List the flags that concern the figure by which it is ranked. Only these cost it its rank."""
        if self.criterion is None:
            return self.flags
        return [flag for flag in self.flags if flag.doubts_best_of(self.criterion.attacks)]

    @property
    def autoattack_standard(self) -> bool:
        return all(checkpoint.autoattack_standard for checkpoint in self.checkpoints)

    @property
    def overfit(self) -> Spread | None:
        """Runs store this and `last_pgd20` as plain accuracies, which must not stand beside means over classes."""
        return None if self.classes else spread([run.overfit for run in self.runs])

    @property
    def last_pgd20(self) -> Spread | None:
        return None if self.classes else spread([run.last_pgd20 for run in self.runs])

    @property
    def training_seconds(self) -> Spread | None:
        return spread([run.seconds for run in self.runs])

    @property
    def passes(self) -> int | None:
        """Return the mean cost of one training, in passes of one example through the network, if it is known."""
        known = [run.passes for run in self.runs if run.passes]
        return round(sum(known) / len(known)) if known else None

    @cached_property
    def scores(self) -> dict[str, Score]:
        """Score each attack on the examples that it reached in every seed on which it ran."""
        scores = {}
        for attack in sorted({attack for checkpoint in self.checkpoints for attack in checkpoint.outcomes}):
            by_seed = [checkpoint.outcomes[attack] for checkpoint in self.checkpoints if attack in checkpoint.outcomes]
            reached = min(map(len, by_seed))
            scores[attack] = self.score_of([outcomes[:reached] for outcomes in by_seed])
        return scores

    def score_of(self, outcomes: Sequence[str]) -> Score:
        """Score one string of outcomes for each seed, over classes or over examples as this row is."""
        return balanced_score(outcomes, self.classes) if self.classes else score(outcomes)

    def by_seed(self, attack: str) -> list[float]:
        """Return each seed's own accuracy."""
        return [self.score_of([checkpoint.outcomes[attack]]).mean for checkpoint in self.checkpoints]

    def protocols(self, attack: str) -> set[Protocol]:
        return {checkpoint.protocols[attack] for checkpoint in self.checkpoints if attack in checkpoint.protocols}

    def departures(self, attack: str) -> str:
        return "; ".join(sorted(str(protocol) for protocol in self.protocols(attack) if protocol))

    def differing(self, other: "Row") -> set[str]:
        """Return the settings in which the two recipes differ, apart from those that either tuned."""
        keys = {key for key, _ in self.recipe ^ other.recipe} - self.tuned.keys() - other.tuned.keys()
        return {key.removeprefix(CODE).partition(".")[0] for key in keys}

    def score_on(self, attack: str, examples: int) -> Score | None:
        """Score the first examples, over the seeds on which the attack went that far."""
        by_seed = [checkpoint.outcomes.get(attack, "")[:examples] for checkpoint in self.checkpoints]
        complete = [outcomes for outcomes in by_seed if len(outcomes) == examples]
        return self.score_of(complete) if complete else None

    def subset(self, examples: int) -> dict[str, Score]:
        """If AutoAttack saw fewer than all these examples, score each attack on the seeds and examples that it saw."""
        seeds = [seed for seed in self.checkpoints if 0 < len(seed.outcomes.get(AUTOATTACK, "")) < examples]
        if not seeds:
            return {}
        seen, row = min(len(seed.outcomes[AUTOATTACK]) for seed in seeds), replace(self, checkpoints=seeds)
        return {key: found for key in [CLEAN, *weakest_first(row.scores)] if (found := row.score_on(key, seen))}


def make_rows(checkpoints: Sequence[Checkpoint]) -> list[Row]:
    """Group checkpoints into rows, each with a label that no other has."""
    by_recipe = grouped(checkpoints, _shared_by_seeds)
    rows = [Row([outside], []) for outside in by_recipe.pop(frozenset(), [])]
    repeats = []
    for of_one_recipe in by_recipe.values():
        by_seed = grouped(of_one_recipe, _which_seed)
        seeds = sorted(by_seed.values(), key=lambda same: _seed_order(same[0]))
        rows.append(Row([first for first, *_ in seeds], []))
        repeats += [checkpoint for _, *others in seeds for checkpoint in others]
    rows = labelled(rows)
    details = {_shared_by_seeds(row.checkpoints[0]): row.details for row in rows}
    for checkpoint in repeats:
        run = checkpoint.training
        which = [f"seed {checkpoint.seed}", f"epoch {run.epoch}", _weights(checkpoint)] if run else [checkpoint.name]
        rows.append(Row([checkpoint], details[_shared_by_seeds(checkpoint)] + which, repeat=True))
    for mark_of in _LAST_RESORTS:
        rows = _told_apart(rows, mark_of)
    return rows


def labelled(rows: Sequence[Row]) -> list[Row]:
    """Give each trained row its details. Tuned values join a label only where it would otherwise equal another."""
    trained = [row for row in rows if row.runs]
    examples = [_typical_checkpoint(row) for row in trained]
    details = dict(zip(trained, describe(examples), strict=True))
    labels = {row: replace(row, details=details[row]).label for row in trained}
    uses = Counter(labels.values())
    if len(uses) < len(trained):
        in_full = dict(zip(trained, describe(examples, in_full=True), strict=True))
        details |= {row: in_full[row] for row in trained if uses[labels[row]] > 1}
    return [replace(row, details=details[row]) if row.runs else row for row in rows]


def with_lost_seeds(row: Row, lost: Sequence[LostSeed]) -> Row:
    """Add the seeds of its recipe that diverged. One whose best epoch was evaluated all the same counts as usual."""
    if row.repeat:
        return row
    missing = {
        run.seed: run for run in lost if run.seed not in row.seeds and run.shares_recipe_with(row.checkpoints[0])
    }
    return replace(row, lost=[missing[seed] for seed in sorted(missing)])


def _which_seed(checkpoint: Checkpoint) -> str:
    """Outside checkpoints have no seed on record, so their weights tell them apart."""
    return str(checkpoint.seed) if checkpoint.training else checkpoint.model.sha256


def _seed_order(checkpoint: Checkpoint) -> tuple[int, str]:
    name = str(checkpoint.seed) if checkpoint.training else checkpoint.name
    return len(name), name


def _typical_checkpoint(row: Row) -> Checkpoint:
    """Prefer a seed that has the record of the row's tuning."""
    tuned = [checkpoint for checkpoint in row.checkpoints if checkpoint.training and checkpoint.training.search]
    return (tuned or row.checkpoints)[0]


def _shared_by_seeds(checkpoint: Checkpoint) -> Recipe:
    """Return the recipe. Where seeds were spread over several settings, the list of those stands for their values."""
    if checkpoint.row:  # Networks of different sizes cannot be seeds of one recipe, whatever their row is called.
        return frozenset({("row", checkpoint.row), ("parameters", checkpoint.model.parameters)})
    search = checkpoint.training and checkpoint.training.search
    if not search or not search.spread or len(search.spread) < 2:
        return checkpoint.recipe
    varied = {key for settings in search.spread for key in settings}
    rest = frozenset((key, value) for key, value in checkpoint.recipe if key not in varied)
    return rest | {("spread", json.dumps([search.spread, search.seeds], sort_keys=True))}


def _told_apart(rows: Sequence[Row], mark_of: Callable[[Checkpoint], str]) -> list[Row]:
    """Add a mark to rows that share a label, if their marks differ."""
    marks = {}
    for alike in grouped(rows, lambda row: row.label).values():
        found = {row: mark_of(row.checkpoints[0]) for row in alike}
        if len(set(found.values())) > 1:
            marks.update(found)
    return [replace(row, details=[*row.details, marks[row]]) if marks.get(row) else row for row in rows]


def _weights(checkpoint: Checkpoint) -> str:
    return f"weights {checkpoint.model.sha256[:8]}"


_LAST_RESORTS: list[Callable[[Checkpoint], str]] = [
    lambda checkpoint: counted(checkpoint.model.parameters, "parameter") if checkpoint.row else "",
    _weights,
    lambda checkpoint: f"layout {checkpoint.model.layout or 'as given'}",
    lambda checkpoint: f"normalisation {checkpoint.model.normalization}",
    lambda checkpoint: setting("arch", checkpoint.model.arch),
    lambda checkpoint: f"code {checkpoint.code['network'][:SHORT_HASH] if 'network' in checkpoint.code else 'unknown'}",
    lambda checkpoint: f"recipe {digest(repr(sorted(_shared_by_seeds(checkpoint))))[:SHORT_HASH]}",
]
