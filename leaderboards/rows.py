"""Rows: the seeds of one training recipe, or one outside checkpoint, each labelled by what sets it apart."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from bench.leaderboards.checkpoints import (
    AUTOATTACK,
    CLEAN,
    Checkpoint,
    Protocol,
    Recipe,
    Settings,
    grouped,
    settings_of,
    weakest_first,
)
from bench.leaderboards.differences import Sample
from bench.leaderboards.study import Study
from bench.leaderboards.text import digest, method_name, setting, slug
from bench.plugins.naming import plugin_in
from bench.records.identity import CODE
from bench.records.intervals import Score, Spread, score, spread
from bench.records.result import Flag, TrainingInfo
from bench.records.tuning import SearchInfo

THREAT = {"norm", "eps", "step", "steps", "other_threats", "eps_warmup"}
METHODS_OWN = ("kl_weight", "awp_", "fat_", "ft_", "nft_")  # the starts of settings that only some methods read
SHAPES_DATA = ("train_size", "val_size", "val_share", "label_noise", "extra_data", "image_size")
_NAMED_APART = {"method", "outer", "inner", "extra_data", "data_sha256"}


@dataclass(frozen=True, eq=False)
class Row:
    checkpoints: list[Checkpoint]  # one per seed
    details: list[str]  # what tells it from the board's other rows
    repeat: bool = False  # further weights of a seed that another row counts
    rank: int | None = None
    display_name: str = ""
    studies: list[Study] = field(default_factory=list)  # of the folders that hold its results

    @property
    def recipe(self) -> Recipe:
        return self.checkpoints[0].recipe

    @cached_property
    def settings(self) -> Settings:
        return settings_of(self.runs[0]) if self.runs else {}

    @property
    def method(self) -> str:
        return method_name(str(self.settings["method"])) if "method" in self.settings else self.checkpoints[0].name

    @property
    def outer(self) -> str:
        return method_name(str(self.settings.get("outer", "")))

    @property
    def is_clipped(self) -> bool:
        return self.settings.get("outer") in ("engm", "engm-fast")

    @property
    def suffix(self) -> str:
        return f" ({', '.join(self.details)})" if self.details else ""

    @cached_property
    def label(self) -> str:
        return self.method + (f" + {self.outer}" if self.outer else "") + self.suffix

    @property
    def name(self) -> str:
        return self.display_name or self.label

    @cached_property
    def id(self) -> str:
        return f"{slug(self.label)}-{digest(self.label)[:4]}"

    @cached_property
    def runs(self) -> list[TrainingInfo]:
        return [seed.training for seed in self.checkpoints if seed.training]

    @property
    def seeds(self) -> list[Any]:
        return [own.seed for own in self.checkpoints]

    @cached_property
    def _samples(self) -> dict[tuple[str, bool], Sample]:
        return {}

    def sample(self, attack: str, *, fixed: bool) -> Sample:
        if (attack, fixed) not in self._samples:
            outcomes = [own.outcomes[attack] for own in self.checkpoints]
            headroom = self.search.headroom if self.search and not fixed and attack != CLEAN else None
            seeds = () if fixed else self.seeds
            self._samples[attack, fixed] = Sample(outcomes, seeds, tuned=self.spreads_seeds, headroom=headroom or 0)
        return self._samples[attack, fixed]

    @property
    def search(self) -> SearchInfo | None:
        return next((run.search for run in self.runs if run.search), None)

    @property
    def spreads_seeds(self) -> bool:
        """Whether its search carried the doubt that it left into the seeds, as that of `bench versus` does."""
        return bool(self.search and self.search.spread and self.search.trials > 1)

    @property
    def tuned(self) -> Settings:
        return self.search.chosen if self.search else {}

    @property
    def tuned_values(self) -> dict[str, list[Any]]:
        """Each tuned setting's value, or its values where the seeds are spread over several."""
        chosen = [run.search.chosen for run in self.runs if run.search]
        return {key: list({repr(own.get(key)): own.get(key) for own in chosen}.values()) for key in sorted(self.tuned)}

    @cached_property
    def flags(self) -> list[Flag]:
        return list(dict.fromkeys(flag for seed in self.checkpoints for flag in seed.flags))

    @property
    def autoattack_standard(self) -> bool:
        return all(seed.autoattack_standard for seed in self.checkpoints)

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
        attacks = sorted({attack for seed in self.checkpoints for attack in seed.outcomes})
        ran = {attack: [e.outcomes[attack] for e in self.checkpoints if attack in e.outcomes] for attack in attacks}
        return {attack: score([kept[: min(map(len, ran[attack]))] for kept in ran[attack]]) for attack in attacks}

    def protocols(self, attack: str) -> set[Protocol]:
        return {seed.protocols[attack] for seed in self.checkpoints if attack in seed.protocols}

    def departures(self, attack: str) -> str:
        return "; ".join(sorted(str(way) for way in self.protocols(attack) if way))

    def differing(self, other: "Row") -> set[str]:
        """The settings in which the recipes differ, apart from those that either tuned."""
        keys = {key for key, _ in self.recipe ^ other.recipe} - self.tuned.keys() - other.tuned.keys()
        return {key.removeprefix(CODE).partition(".")[0] for key in keys}

    def score_on(self, attack: str, examples: int) -> Score | None:
        """Accuracy on the first examples, over the seeds on which the attack went that far."""
        outcomes = [seed.outcomes.get(attack, "")[:examples] for seed in self.checkpoints]
        complete = [kept for kept in outcomes if len(kept) == examples]
        return score(complete) if complete else None

    def subset(self, examples: int) -> dict[str, Score]:
        """If AutoAttack saw fewer than all these examples: each attack on the seeds and examples that it saw."""
        seeds = [own for own in self.checkpoints if 0 < len(own.outcomes.get(AUTOATTACK, "")) < examples]
        if not seeds:
            return {}
        seen, row = min(len(own.outcomes[AUTOATTACK]) for own in seeds), replace(self, checkpoints=seeds)
        return {key: found for key in [CLEAN, *weakest_first(row.scores)] if (found := row.score_on(key, seen))}


def make_rows(checkpoints: Sequence[Checkpoint]) -> list[Row]:
    recipes = grouped(checkpoints, _shared_by_seeds)
    rows = [Row([checkpoint], []) for checkpoint in recipes.pop(frozenset(), [])]
    further = []
    for same in recipes.values():
        by_seed = grouped(same, lambda checkpoint: str(checkpoint.seed))
        seeds = [by_seed[seed] for seed in sorted(by_seed, key=lambda seed: (len(seed), seed))]
        rows.append(Row([first for first, *_ in seeds], []))
        further += [checkpoint for _, *others in seeds for checkpoint in others]
    rows = labelled(rows)
    details = {_shared_by_seeds(row.checkpoints[0]): row.details for row in rows}
    for checkpoint in further:
        assert checkpoint.training
        which = [f"seed {checkpoint.seed}", f"epoch {checkpoint.training.epoch}", _weights(checkpoint)]
        rows.append(Row([checkpoint], details[_shared_by_seeds(checkpoint)] + which, repeat=True))
    for tell in _TELLING_APART:
        for alike in grouped(range(len(rows)), lambda place: rows[place].label).values():
            if len(set(marks := [tell(rows[place].checkpoints[0]) for place in alike])) > 1:
                for place, mark in zip(alike, marks, strict=True):
                    rows[place] = replace(rows[place], details=[*rows[place].details, mark])
    return rows


def _shared_by_seeds(checkpoint: Checkpoint) -> Recipe:
    """The recipe. Where a search spread a row's seeds over several settings, that choice stands for them."""
    search = checkpoint.training and checkpoint.training.search
    if not search or len(among := search.spread or []) < 2:
        return checkpoint.recipe
    varied = {key for settings in among for key in settings}
    rest = frozenset(item for item in checkpoint.recipe if item[0] not in varied)
    return rest | {("spread", json.dumps([among, search.seeds], sort_keys=True))}


def labelled(rows: Sequence[Row]) -> list[Row]:
    """Values that a search chose join a label only where it would otherwise equal another."""
    trained = [row for row in rows if row.runs]
    examples = [max(row.checkpoints, key=lambda own: bool(own.training and own.training.search)) for row in trained]
    short = [replace(row, details=details) for row, details in zip(trained, _describe(examples), strict=True)]
    uses = Counter(row.label for row in short)
    full = _describe(examples, in_full=True) if len(uses) < len(short) else [[]] * len(short)
    named = (row if uses[row.label] == 1 else replace(row, details=own) for row, own in zip(short, full, strict=True))
    return [next(named) if row.runs else row for row in rows]


def _weights(checkpoint: Checkpoint) -> str:
    return f"weights {checkpoint.model.sha256[:8]}"


_TELLING_APART: list[Callable[[Checkpoint], str]] = [
    _weights,
    lambda own: f"layout {own.model.layout or 'as given'}",
    lambda own: f"normalisation {own.model.normalization}",
    lambda own: setting("arch", own.model.arch),
    lambda own: f"code {own.code.get('network', 'unknown')[:6]}",
    lambda own: f"recipe {digest(repr(sorted(_shared_by_seeds(own))))[:6]}",
]


@dataclass(frozen=True)
class _Shown:
    """The settings that a run read, as far as a label may show them."""

    settings: Settings
    implied: set[str]  # left out, since a column or another setting says them
    code: dict[str, str]
    unattacked: bool


def _describe(checkpoints: Sequence[Checkpoint], *, in_full: bool = False) -> list[list[str]]:
    """For one checkpoint of each recipe, the phrases that go after its method's name."""
    rows = [_shown(checkpoint, in_full) for checkpoint in checkpoints]
    every = [row.settings for row in rows]
    varied = [key for key in sorted({key for own in every for key in own} - _NAMED_APART) if _varies(key, rows)]
    ratios = {round(own["step"] / own["eps"], 9) for own in every if own.get("eps") and "step" in own}
    if "step" in varied and len(ratios) == 1:  # it merely follows ε
        varied.remove("step")
    alike = grouped(every, lambda own: tuple(own.get(key) or None for key in SHAPES_DATA))
    unexplained = any(len({own["data_sha256"] for own in group}) > 1 for group in alike.values())

    def phrases(row: _Shown) -> list[str]:
        own = row.settings
        awp = own.get("awp_gamma") and own.get("method") not in ("awp", "trades-awp") and "awp_gamma" not in varied
        return [
            *["no adversary"] * row.unattacked,
            *[f"inner={setting('inner', own.get('inner'))}"] * (own.get("inner", "pgd") != "pgd"),
            *(f"{key}={setting(key, own[key])}" for key in varied if key in own),
            *["with AWP"] * bool(awp),
            *dict.fromkeys(_versions(row, rows)),
            *[f"training data {own['data_sha256'][:6]}"] * unexplained,
            *[f"extra data: {setting('extra_data', own.get('extra_data'))}"] * bool(own.get("extra_data")),
        ]

    return list(map(phrases, rows))


def _shown(checkpoint: Checkpoint, in_full: bool) -> _Shown:
    run = checkpoint.training
    assert run
    settings = settings_of(run)
    implied = set(run.search.chosen if run.search else ())
    implied |= {"step", "steps"} if settings.get("inner") == "quick" else set()
    implied = set() if in_full else implied
    natural, unattacked = settings.get("method") == "natural", settings.get("eps") == 0
    hidden = implied | (THREAT if natural or unattacked else set())
    shown = {key: value for key, value in settings.items() if key not in hidden}
    return _Shown(shown, implied, checkpoint.code, unattacked and not natural)


def _varies(key: str, rows: Sequence[_Shown]) -> bool:
    def several(group: Iterable[_Shown]) -> bool:
        values = (row.settings.get(key) for row in group if key not in row.implied)
        return len({setting(key, value) if value else None for value in values}) > 1

    if key in ("norm", "eps", "step", "steps", "alpha", "extra_ratio", "mix_alpha"):
        return several(row for row in rows if key in row.settings)  # absent only where the label already says why
    if key.startswith(METHODS_OWN):  # one value for each method is that method's default
        return any(map(several, grouped(rows, lambda row: row.settings.get("method")).values()))
    return several(rows)


def _versions(row: _Shown, rows: Sequence[_Shown]) -> Iterable[str]:
    """The hash of any code, or initial weights, of which the board has several versions under one name."""

    def named(own: _Shown, key: str) -> str:
        value = own.settings.get("arch" if key == "network" else key)
        return plugin.short_target if (plugin := plugin_in(value)) else setting(key, value)

    for key, sha256 in row.code.items():
        if any(other.code.get(key) != sha256 and named(other, key) == named(row, key) for other in rows):
            yield f"{'initial weights' if key == 'init' else 'code'} {sha256[:6]}"
