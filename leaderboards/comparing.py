"""Any runs, recipes or checkpoints against a baseline, on the examples that they share."""

import glob
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.errors import UsageError
from bench.leaderboards import cautions
from bench.leaderboards.averaging import averaged
from bench.leaderboards.checkpoints import (
    BEST_KNOWN,
    PROVED,
    Criterion,
    grouped,
    is_attack,
    merge,
    threat_fields,
    threat_of,
    weakest_first,
    with_criterion,
)
from bench.leaderboards.comparisons import Comparison
from bench.leaderboards.conclusions import conclusions
from bench.leaderboards.lost_seeds import LostSeed, how_they_ended, read_lost_seeds
from bench.leaderboards.render.ablation import ablation_tables
from bench.leaderboards.render.table import Table
from bench.leaderboards.rows import Row, labelled, make_rows, with_lost_seeds
from bench.leaderboards.selection import distinct, with_studies
from bench.leaderboards.study import Studies, Study, read_with_studies, study_folders
from bench.leaderboards.text import once_each
from bench.records.paths import portable
from bench.records.result import Result, ThreatInfo
from bench.records.store import SUFFIX, upgraded
from bench.wording import counted, guess_or_choices, listing

Source = Path | str | Result


@dataclass(frozen=True)
class ThreatComparisons:
    data: str
    threat: ThreatInfo
    criterion: Criterion
    comparisons: list[Comparison]
    warnings: list[str]

    @property
    def norm(self) -> str:
        return self.threat.norm

    @property
    def eps(self) -> float:
        return self.threat.eps


@dataclass(frozen=True)
class ComparisonReport:
    threats: list[ThreatComparisons]

    @property
    def comparisons(self) -> list[Comparison]:
        return [comparison for threat in self.threats for comparison in threat.comparisons]

    @property
    def warnings(self) -> list[str]:
        return once_each(warning for threat in self.threats for warning in threat.warnings)

    @property
    def conclusions(self) -> list[str]:
        """Say where each gain holds, of the questions that were asked on several data sets or networks."""
        return conclusions(self.comparisons)

    @property
    def ablation_tables(self) -> list[Table]:
        return ablation_tables(self.comparisons)

    def _repr_html_(self) -> str:
        """A notebook calls this to display the report."""
        from bench.leaderboards.notebook import comparisons_html  # It loads Matplotlib.

        remarks = [*self.conclusions, *(f"Warning: {warning}" for warning in self.warnings)]
        return comparisons_html(self.comparisons, remarks)

    def __repr__(self) -> str:
        """Give the findings. The fields hold every example's outcome, which would fill a terminal or a notebook."""
        return "\n".join([*(comparison.finding for comparison in self.comparisons), *self.conclusions])

    def to_dict(self) -> dict[str, Any]:
        comparisons = [
            comparison.to_dict()
            | {"data": found.data, **threat_fields(found.threat), "attacks": found.criterion.attacks}
            for found in self.threats
            for comparison in found.comparisons
        ]
        content = {"comparisons": comparisons, "conclusions": self.conclusions, "warnings": self.warnings}
        return {"kind": "bench-comparison", "format": 1} | content


@dataclass(frozen=True)
class _Side:
    name: str  # As the user typed it.
    results: list[Result]
    studies: Studies
    lost: list[LostSeed]  # The diverged runs in its folders and their studies, of whatever recipe.


def compare(
    baseline: Source | Sequence[Source],
    *others: Source | Sequence[Source],
    attack: str | None = None,
    weights: bool = False,
    balanced: bool | None = None,
    study: Study | None = None,
) -> ComparisonReport:
    """Hold each of `others` against `baseline`, under every threat that all have met.

    Each is a run folder, a result or its file, or a folder, pattern or list of one recipe's seeds. With `weights`,
    verdicts are about these very weights and not about their recipes. With `balanced`, accuracy is the mean over
    classes; by default that is as the runs were planned or evaluated. `study` stands in for the board.json above them.
    """
    if not others:
        raise UsageError("Give a baseline, and at least one other to compare with it.")
    sides = [_read(given) for given in (baseline, *others)]
    studies: Studies = {}
    for side in sides:
        found = {result.model.sha256: [study] for result in side.results} if study else side.studies
        for sha256 in found:
            studies.setdefault(sha256, []).extend(found[sha256])
    return ComparisonReport(
        [_compare_on(sample, sides, studies, attack, weights, balanced) for sample in _shared_samples(sides)]
    )


def _read(given: Source | Sequence[Source]) -> _Side:
    parts = [given] if isinstance(given, Path | str | Result) else list(given)
    name = ", ".join(part.name if isinstance(part, Result) else portable(str(part)) for part in parts)
    paths = [path for part in parts if not isinstance(part, Result) for path in _expanded(Path(part).expanduser())]
    stored, studies = read_with_studies(paths)
    results = [upgraded(part) for part in parts if isinstance(part, Result)] + stored
    # The study's whole folder is searched, so that naming only the survivors does not hide the seeds that diverged.
    lost = read_lost_seeds([*paths, *study_folders(paths)])
    if not results and lost:
        raise UsageError(f"{name} has no result. {how_they_ended(lost)}")
    if not results:
        raise UsageError(f"No *{SUFFIX} files in {name}. Run `bench eval` on it first.")
    return _Side(name, results, studies, lost)


def _expanded(path: Path) -> list[Path]:
    """Return the folders and result files that a path or a pattern names."""
    if path.exists():
        usable = [path] if path.is_dir() or path.suffix == ".json" else []
    else:
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise UsageError(f"Nothing matches {path}.")
        usable = [match for match in matches if match.is_dir() or match.name.endswith(SUFFIX)]
    if not usable:
        raise UsageError(f"{path} is not a result. Run `bench eval` on it, and give the folder that holds the result.")
    return usable


def _shared_samples(sides: Sequence[_Side]) -> list[Result]:
    """For each test set and threat, return a result that stands for the most examples that every side has met."""
    results = [result for side in sides for result in side.results]
    samples = {(result.data.sha256, result.threat.identity): result for result in results}
    shared: list[Result] = []
    for sample in sorted(samples.values(), key=lambda sample: (-sample.examples, sample.data.sha256)):
        met_by_all = all(_reaches(side.results, sample) for side in sides)
        if met_by_all and not any(_begins_with(longer, sample) for longer in shared):
            shared.append(sample)
    if not shared:
        met = "; ".join(f"{side.name} has {listing(sorted(set(map(_about, side.results))), limit=4)}" for side in sides)
        raise UsageError(
            f"They share no test examples under one threat: {met}. Evaluate every seed with the same --n and threat."
        )
    return sorted(shared, key=lambda sample: (sample.data.name, sample.threat.identity))


def _about(result: Result) -> str:
    examples = f"{counted(result.examples, 'example')} of {result.data.name} (hash {result.data.sha256[:8]})"
    return f"{examples} at {result.threat.label}"


def _reaches(results: Sequence[Result], sample: Result) -> bool:
    """Return whether every model that met the sample's threat on its data did so on all of its examples."""
    related = [result for result in results if _begins_with(result, sample) or _begins_with(sample, result)]
    models = {result.model.sha256 for result in related}
    return bool(related) and models == {result.model.sha256 for result in related if _begins_with(result, sample)}


def _begins_with(result: Result, sample: Result) -> bool:
    """Return whether the result met the sample's threat, on examples of which the sample's are the first."""
    if result.threat.identity != sample.threat.identity:
        return False
    if result.examples <= sample.examples:
        return result.examples == sample.examples and result.data.sha256 == sample.data.sha256
    if result.labels and sample.labels and not result.labels.startswith(sample.labels + " "):
        return False
    return bool(result.first_sha256) and result.first_sha256 == sample.first_sha256


def _compare_on(
    sample: Result, sides: Sequence[_Side], studies: Studies, attack: str | None, weights: bool, balanced: bool | None
) -> ThreatComparisons:
    sides = [replace(side, results=[r for r in side.results if _begins_with(r, sample)]) for side in sides]
    examples = _reached_by(attack, sides, sample.examples) if attack else sample.examples
    rows = labelled([_row(side, examples) for side in sides])
    if not weights:
        rows = [with_lost_seeds(row, side.lost) for row, side in zip(rows, sides, strict=True)]
    rows = _judged_by(attack, rows, examples, sample.threat.eps)
    control, *others = rows = averaged(with_studies(_named_apart(rows, sides), studies, {}), balanced)
    criterion = control.criterion
    assert criterion
    comparisons = [Comparison(row, control, criterion.key, len(others) == 1, weights) for row in others]
    warnings = list(_warnings_on_arguments(sides, rows))
    for study in distinct(comparison.study for comparison in comparisons):
        warnings += cautions.attempt_warnings(study)
    warnings += cautions.measurement_warnings(rows, criterion)
    if not weights:
        warnings += cautions.fairness_warnings(rows, comparisons)
    warnings += sorted({result.data.note for side in sides for result in side.results} - {""})
    return ThreatComparisons(sample.data.name, threat_of(sample), criterion, comparisons, warnings)


def _reached_by(attack: str, sides: Sequence[_Side], examples: int) -> int:
    """Count the examples that the attack reached in every model."""
    for side in sides:
        fewest = min(result.examples for result in side.results)
        for checkpoint in merge([_cut(result, fewest) for result in side.results]):
            if attack == PROVED and attack not in checkpoint.outcomes:
                raise UsageError(f"{checkpoint.name} in {side.name} has no proved figure. Evaluate it with --prove.")
            if attack not in checkpoint.outcomes:
                advice = guess_or_choices(attack, checkpoint.outcomes)
                raise UsageError(f"{checkpoint.name} in {side.name} has not met {attack}. {advice}")
            examples = min(examples, len(checkpoint.outcomes[attack]))
    return examples


def _cut(result: Result, examples: int) -> Result:
    """Keep the first examples. A comparison reads only outcomes and labels, so the rest stays as it is."""
    return replace(
        result,
        outcomes={key: outcomes[:examples] for key, outcomes in result.outcomes.items()},
        proved=result.proved and replace(result.proved, outcomes=result.proved.outcomes[:examples]),
        labels=result.labels and " ".join(result.labels.split()[:examples]),
    )


def _row(side: _Side, examples: int) -> Row:
    """Make one row of a side's results. Outside checkpoints of one network count as its seeds."""
    checkpoints = merge([_cut(result, examples) for result in side.results])
    rows = [row for row in make_rows(checkpoints) if not row.repeat]
    if len(rows) == 1:
        return rows[0]
    networks = {(seed.code.get("network") or seed.model.arch, seed.model.layout) for seed in checkpoints}
    weights = {seed.model.sha256 for seed in checkpoints}
    is_unnamed = not any(seed.training or seed.row for seed in checkpoints)
    if is_unnamed and len(networks) == 1 and len(weights) == len(rows):
        return Row(checkpoints, [f"and {len(checkpoints) - 1} more"])
    raise UsageError(
        f"{side.name} holds several recipes: {listing([row.label for row in rows])}. Give a folder or a quoted "
        f"pattern for each, or use `bench leaderboard {side.name} --baseline ROW`."
    )


def _judged_by(attack: str | None, rows: Sequence[Row], examples: int, eps: float) -> list[Row]:
    """Give the rows their criterion, which is the user's `attack` if there is one, and its outcomes."""
    criterion, checkpoints = with_criterion([seed for row in rows for seed in row.checkpoints], examples, eps)
    if attack == BEST_KNOWN:
        met_by_all = set.intersection(*(set(checkpoint.outcomes) for checkpoint in checkpoints))
        criterion = Criterion(attack, weakest_first(met_by_all))
    elif attack:
        criterion = Criterion(attack, [attack] if is_attack(attack) else [])
    if criterion is None:
        raise UsageError("No attack covers every shared example of all of them. Evaluate them with one --suite.")
    seeds = iter(checkpoints)
    return [replace(row, checkpoints=[next(seeds) for _ in row.checkpoints], criterion=criterion) for row in rows]


def _named_apart(rows: Sequence[Row], sides: Sequence[_Side]) -> list[Row]:
    """Rows that share a label go by what the user typed, and by their place if that is the same too."""
    labels, typed = Counter(row.label for row in rows), Counter(side.name for side in sides)
    named = []
    for place, (row, side) in enumerate(zip(rows, sides, strict=True), start=1):
        name = f"{side.name} ({place})" if typed[side.name] > 1 else side.name
        named.append(replace(row, display_name=name) if labels[row.label] > 1 else row)
    return named


def _warnings_on_arguments(sides: Sequence[_Side], rows: Sequence[Row]) -> Iterator[str]:
    for row, side in zip(rows, sides, strict=True):
        if row.flags:
            scope = "" if row.doubts else ", for a figure that the verdict does not use"
            yield f"{row.name} is flagged{scope}. {' '.join(flag.message for flag in row.flags)}"
        if not row.runs and not row.checkpoints[0].row and len(row.checkpoints) > 1:
            yield f"The {len(row.checkpoints)} outside checkpoints in {side.name} are taken as seeds of one recipe."
    if any(recipe and len(same) > 1 for recipe, same in grouped(rows, lambda row: row.recipe).items()):
        yield "Some arguments are seeds of one recipe. To pool them, give one pattern in quotes, such as 'runs/at-*'."
