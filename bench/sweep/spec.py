"""A sweep as its file or preset describes it, and the flags that override it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import msgspec

from bench.data.headers import dataset_name
from bench.errors import UsageError
from bench.evaluation.settings import EvalSettings
from bench.plugins.consent import refuse_consent_in
from bench.records.identity import incidental
from bench.row_words import row_words
from bench.settings import TRANSFER, by_field_name, field_name, number, parse_settings, read_toml, setting, whole
from bench.sweep.ranges import Asked, corners, range_in
from bench.training.settings import PLUGINS, TrainSettings
from bench.tuner.space import Range, Values
from bench.wording import guess_or_choices

Axes = dict[str, list[Any]]
Point = dict[str, Any]

TRAINING_OVERRIDES = ("data", "data_dir", "arch", "epochs", "train_size", "device", "plain", "trust_code")
EVALUATION_OVERRIDES = ("suite", "n", "autoattack_n")
REPEATED = ("data", "arch")  # A contest can ask its question on several of each.
FILTERS = ("method", "outer", "norm")

_PRESETS = Path(__file__).parent / "presets"
_TABLES = ("train", "grid", "search", "eval", "slurm", "names", "versus")
_KEYS, _SEARCH_KEYS = ("workers", "baseline", "planned"), ("seed", "trials", "recipe", "rows")
_TRAINING = [*(field.name for field in fields(TrainSettings)), "preset", "config"]
_EVALUATION = [*(field.name for field in fields(EvalSettings)), "autoattack_seeds"]
_PATHS = {"config", *(f.name for kind in (TrainSettings, EvalSettings) for f in fields(kind) if f.metadata["path"])}
_WITH_PARAMETERS = (*PLUGINS, "attack")
# Candidates that differ in one of these are validated on different tasks.
_CONDITIONS = ("data", "norm", "eps", "shift", "mask", "range", "train_size", "val_size")


@dataclass(frozen=True)
class SearchSpec:
    axes: Asked = field(default_factory=dict)
    rows: dict[str, Asked] = field(default_factory=dict)  # These apply to the rows that each key's words describe.
    seed: int | None = None  # The trials are trained on this one.
    trials: int | None = None  # Each row gets this many.
    recipe: dict[str, Any] = field(default_factory=dict)  # These settings make the trials cheaper.
    is_wanted: bool = False  # Even an empty [search] asks for tuning.

    @property
    def lists_every_trial(self) -> bool:
        """Lists of values without a budget ask for all their combinations, and for nothing else."""
        searched = [values for asked in [self.axes, *self.rows.values()] for values in asked.values()]
        return bool(searched) and not self.trials and not any(isinstance(values, Range) for values in searched)


@dataclass(frozen=True)
class VersusSettings:
    gap: float = setting(1.0, number(0, 100), "the least difference that matters, in points of robust accuracy")
    max_seeds: int = setting(12, whole(3), "the most seeds that a side is trained on")
    trials: int | None = setting(
        None,
        whole(1),
        "settings that each side tries (4, and 4 for each tuned setting; more if the verdict needs them)",
    )


@dataclass(frozen=True)
class Spec:
    name: str
    train: Point
    grids: list[Axes] = field(default_factory=lambda: [{}])
    search: SearchSpec = field(default_factory=SearchSpec)
    evaluation: Point = field(default_factory=dict)
    slurm: dict[str, Any] = field(default_factory=dict)
    workers: Any = None
    baseline: str | None = None
    planned: list[tuple[str, str]] = field(default_factory=list)  # Each is a row and its baseline, in words.
    names: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    versus: VersusSettings | None = None  # With it, the planned pairs are settled as by `bench versus`.
    sides: dict[str, Point] = field(default_factory=dict)  # By their words, the settings of a contest's sides.
    ablation: dict[str, str] = field(default_factory=dict)  # By the part that it lacks, a side as it was asked.
    asked: dict[str, str] = field(default_factory=dict)  # By a side that is repeated, the side as it was asked.
    conditions: dict[str, Point] = field(default_factory=dict)  # By a side that is repeated, its data and network.


@dataclass
class _Paths:
    """Finds the files that a sweep's file names. Its paths are relative to it."""

    folder: Path
    warnings: list[str] = field(default_factory=list)

    def located(self, table: dict[str, Any]) -> dict[str, Any]:
        if self.folder.resolve() == Path.cwd():
            return table
        return {name: self._value(name, value) for name, value in table.items()}

    def _value(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._value(name, item) for item in value]
        if not isinstance(value, str) or not value.strip() or (name == "data" and dataset_name(value)):
            return value
        if name == "attack" and value.startswith(TRANSFER):
            return TRANSFER + self._path(value.removeprefix(TRANSFER))
        if name in (*_WITH_PARAMETERS, "arch", "init") and ".py:" in value.lower():
            file = r"[^,\s][^,]*?\.py(?=:)" if name == "augment" else r"^.*?\.py(?=:)"  # --augment takes a list.
            return re.sub(file, lambda found: self._path(found[0]), value, flags=re.IGNORECASE)
        is_hub_name = name == "init" and ":" in value and not (self.folder / value).exists()
        return self._path(value) if name in _PATHS and name != "attack" and not is_hub_name else value

    def _path(self, typed: str) -> str:
        """A path that exists only in the working directory is taken from there."""
        here = Path(typed).expanduser()
        beside = self.folder / here
        if here.is_absolute() or (here.exists() and not beside.exists()):
            return typed
        if here.exists() and not here.samefile(beside):
            self.warnings.append(f"Warning: {typed} means {beside}, beside the sweep's file, and not the one here.")
        return str(beside)


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def read_spec(source: Path | str) -> Spec:
    path = _located(source)
    content = read_toml(path)
    try:
        return _spec(path.stem, by_field_name(content), _Paths(Path() if path.parent == _PRESETS else path.parent))
    except UsageError as error:
        raise UsageError(f"In {path}: {error}") from None


def overridden(spec: Spec, given: Mapping[str, Any]) -> Spec:
    """Each given value replaces that setting wherever the file has it."""
    for name, value in given.items():
        if name in EVALUATION_OVERRIDES:
            spec = replace(spec, evaluation=spec.evaluation | {name: value})
        elif name == "seeds":
            spec = replace(spec, grids=[grid | {"seed": listed(name, value)} for grid in spec.grids])
        elif name == "trials":
            spec = _with_trials(spec, whole_number("--trials", value, 1))
        elif name in TRAINING_OVERRIDES:
            grids = [_fixed(grid, name, value) for grid in spec.grids]
            search = _overridden_search(spec.search, name, value)
            spec = replace(spec, train=spec.train | {name: value}, grids=grids, search=search)
        else:
            known = [*TRAINING_OVERRIDES, *EVALUATION_OVERRIDES, *FILTERS, "seeds", "trials"]
            raise UsageError(f"A sweep takes {name!r} only from its file. {guess_or_choices(name, known)}")
    return spec


def _with_trials(spec: Spec, trials: int) -> Spec:
    if spec.versus:
        return replace(spec, versus=replace(spec.versus, trials=trials))
    return replace(spec, search=replace(spec.search, trials=trials, is_wanted=True))


def _fixed(axes: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    return axes | {name: [value]} if name in axes else axes


def _overridden_search(search: SearchSpec, name: str, value: Any) -> SearchSpec:
    """Replace one setting. Trials stay as cheap as they were, and never cost more than the reported runs."""
    recipe = dict(search.recipe)
    with suppress(ValueError):  # A bad value is named later, when the settings are checked.
        if name in recipe and not (name in ("epochs", "train_size") and float(recipe[name]) < float(value)):
            del recipe[name]
    rows = {words: _fixed(axes, name, value) for words, axes in search.rows.items()}
    return replace(search, axes=_fixed(search.axes, name, value), rows=rows, recipe=recipe)


def _located(source: Path | str) -> Path:
    path, name = Path(source).expanduser(), str(source).lower().replace("_", "-")
    if isinstance(source, str) and name in preset_names():
        return _PRESETS / f"{name}.toml"
    if not path.exists():
        known = [*preset_names(), *map(str, path.parent.glob("*.toml"))]
        raise UsageError(f"There is no preset or file {str(source)!r}. {guess_or_choices(str(source), known)}")
    return path


def _spec(name: str, content: dict[str, Any], paths: _Paths) -> Spec:
    for key, value in content.items():
        if (key in (*_TRAINING, *_EVALUATION, "seeds") and not isinstance(value, dict)) or is_parameter(key):
            raise UsageError(f"{key} belongs under the heading [{_home(key, value)}].")
        if key not in (*_TABLES, *_KEYS):
            raise UsageError(f"there is no table or key {key!r}. {guess_or_choices(key, [*_TABLES, *_KEYS])}")
    if not content.keys() & {"train", "grid", "search", "versus"}:
        raise UsageError("there is nothing to run. A sweep needs a [train] or a [grid] table.")

    train = paths.located(_single_values("train", content.get("train", {})))
    tables = content.get("grid") or {}
    grids = [paths.located(_axes("grid", grid)) for grid in (tables if isinstance(tables, list) else [tables])]
    search = _search(content["search"], paths) if "search" in content else SearchSpec()
    evaluation = paths.located(_evaluation(content.get("eval", {}), [train, *grids]))
    baseline, names = content.get("baseline"), content.get("names", {})
    if not isinstance(baseline, str | None):
        raise UsageError('baseline describes one row, as in baseline = "at + msgd".')
    if not isinstance(names, dict) or not all(isinstance(shown, str) for shown in names.values()):
        raise UsageError('[names] gives each row a name to show, as in "mine.py:loss" = "Ours".')
    warnings = list(dict.fromkeys(paths.warnings)) + [
        f"Warning: [search] varies {key}, so its candidates are validated on different tasks, and the easiest may win."
        for key in _CONDITIONS
        if any(len(corners(asked).get(key, ())) > 1 for asked in [search.axes, *search.rows.values()])
    ]
    slurm = _table("slurm", content.get("slurm", {}), None)
    planned, workers = _pairs(content.get("planned", [])), content.get("workers")
    spec = Spec(name, train, grids, search, evaluation, slurm, workers, baseline, planned, names, warnings)
    if "versus" not in content:
        return spec
    if len(grids) > 1 or grids[0].keys() - set(REPEATED) or search.recipe or search.trials or not planned:
        raise UsageError(
            '[versus] needs its pairs above the first heading, as in planned = [["at engm", "at"]]. '
            "[grid] may then list only data and arch, and [search] holds only ranges."
        )
    sides = {words: paths.located(row_words(words).settings()) for pair in planned for words in reversed(pair)}
    return replace(spec, versus=parse_settings(VersusSettings, _table("versus", content["versus"], None)), sides=sides)


def _pairs(planned: Any) -> list[tuple[str, str]]:
    try:
        return msgspec.convert(planned, list[tuple[str, str]])
    except msgspec.ValidationError:
        raise UsageError('planned lists rows with their baselines, as in planned = [["at engm", "at"]].') from None


def _evaluation(table: Any, others: list[dict[str, Any]]) -> dict[str, Any]:
    """Read [eval], and move into it any attack's parameters from the `others`, since they need no further training."""
    evaluation = _table("eval", table, _EVALUATION)
    if "device" in evaluation:
        raise UsageError("a cell is evaluated where it is trained. Put device under [train].")
    if "save_adversarial" in evaluation:
        raise UsageError("every cell would write the same save_adversarial file. Use bench eval on one run for that.")
    if "autoattack_seeds" in evaluation:
        seeds = listed("autoattack_seeds", evaluation["autoattack_seeds"])
        evaluation["autoattack_seeds"] = [whole_number("autoattack_seeds under [eval]", seed, 0) for seed in seeds]
    parameters: Axes = {}
    for source in [evaluation, *others]:
        for key in [key for key in source if key.startswith("attack.")]:
            values = parameters.setdefault(key, [])
            values += [value for value in listed(key, source.pop(key)) if value not in values]
    return evaluation | parameters


def _search(table: Any, paths: _Paths) -> SearchSpec:
    if not isinstance(table, dict):
        raise UsageError("search must be one table: the heading [search], then lines of NAME = [VALUES].")
    options = {field_name(key): value for key, value in table.items() if field_name(key) in _SEARCH_KEYS}
    axes = _asked("search", {key: value for key, value in table.items() if field_name(key) not in options}, paths)
    if not isinstance(options.get("rows", {}), dict):
        raise UsageError("ranges for some rows stand under a heading that describes them, such as [search.rows.engm].")
    rows = {words: _asked(f"search.rows.{words}", asked, paths) for words, asked in options.get("rows", {}).items()}
    recipe = paths.located(_single_values("search.recipe", options.get("recipe", {})))
    searched = [key for asked in [axes, *rows.values()] for key in asked]
    if isinstance(options.get("seed"), list) or "seed" in searched:
        raise UsageError(
            "[search] would pick the luckiest seed. The reported seeds belong under [grid]; "
            "to tune on one of its own, write seed = 100 under [search]."
        )
    if attacks := [key for key in [*searched, *recipe] if key.startswith("attack.")]:
        raise UsageError(f"a search looks at validation accuracy, not at {attacks[0]}. List it under [grid].")
    if twice := [key for key in recipe if key in searched]:
        raise UsageError(f"{twice[0]} is under both [search] and [search.recipe]. Keep one.")
    seed = whole_number("seed under [search]", options["seed"], 0) if "seed" in options else None
    trials = whole_number("trials under [search]", options["trials"], 1) if "trials" in options else None
    search = SearchSpec(axes, rows, seed, trials, recipe, is_wanted=True)
    if "seed" in recipe or (recipe and seed is None and search.lists_every_trial):
        raise UsageError("[search.recipe] needs a seed to tune on, such as seed = 100, directly under [search].")
    return search


def _asked(title: str, table: Any, paths: _Paths) -> Asked:
    return {name: searched_values(name, values) for name, values in paths.located(_axes(title, table)).items()}


def searched_values(name: str, given: Any) -> Values:
    """Read a list of values, or a range written LOW:HIGH."""
    values = list(listed(name, given))
    ranges = [found for value in values if (found := range_in(name, value))]
    if ranges and len(values) > 1:
        raise UsageError(f"{name} takes either a list of values or one range, such as 0.01:1.")
    return ranges[0] if ranges else values


def whole_number(key: str, value: Any, least: int) -> int:
    try:
        return int(whole(least)(value))
    except ValueError as error:
        raise UsageError(f"{key} cannot be {value!r}. {error}") from None


def _single_values(title: str, table: Any) -> dict[str, Any]:
    values = _table(title, table, _TRAINING)
    for key, value in values.items():
        if isinstance(value, list):
            raise UsageError(f"[{title}] takes one value for {key}. A list belongs under [grid].")
    return values


def _table(title: str, table: Any, known: list[str] | None) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError(f"{title} must be a table: the heading [{title}], then lines of NAME = VALUE.")
    named = _flattened(table)
    refuse_consent_in(named, f"[{title}]")
    if known is None:
        return named
    if "seeds" in named and "seed" not in named and title != "eval":
        seeds = named.pop("seeds")
        if not isinstance(seeds, list):
            raise UsageError(f"seeds = {seeds!r} could be a count or one seed. List them, as in seed = [0, 1, 2].")
        named["seed"] = seeds
    for key, value in named.items():
        if key in known or (is_parameter(key) and (title != "eval" or key.startswith("attack."))):
            continue
        if key in (*_TRAINING, *_EVALUATION, *_KEYS, *_SEARCH_KEYS) or is_parameter(key):
            hint = f"It belongs {'above the first heading' if key in _KEYS else f'under [{_home(key, value)}]'}."
        else:
            hint = guess_or_choices(key, [*known, *_SEARCH_KEYS] if title == "search" else known)
        raise UsageError(f"[{title}] has no setting {key!r}. {hint}")
    return named


def _home(key: str, value: Any) -> str:
    if key in _EVALUATION and key not in _TRAINING:
        return "eval"
    if key in _SEARCH_KEYS and key not in _TRAINING:
        return "search"
    return "grid" if isinstance(value, list) else "train"


def _axes(title: str, table: Any) -> Axes:
    axes = {key: listed(key, value) for key, value in _table(title, table, _TRAINING).items()}
    for key, values in axes.items():
        if key == "device" or (key in incidental(TrainSettings) and len(values) > 1):
            raise UsageError(f"{key} does not change what a run learns, so it belongs under [train].")
    return axes


def listed(key: str, value: Any) -> Any:
    # Python's range is not expanded, so that a huge one is refused by its length.
    values = value if isinstance(value, list | tuple | range) else [value]
    if not values:
        raise UsageError(f"{key} is an empty list, which leaves no cells.")
    return values


def is_parameter(key: str) -> bool:
    """Return whether the key names a keyword of a user's plug-in, as `method.share` does."""
    name, dot, _ = key.partition(".")
    return bool(dot) and name in _WITH_PARAMETERS


def _flattened(table: Mapping[str, Any]) -> dict[str, Any]:
    """Spell the keys as fields, and turn `method = {share = …}` into `method.share`."""
    pairs = []
    for key, value in table.items():
        nested = isinstance(value, dict) and field_name(key) in _WITH_PARAMETERS
        pairs += [(f"{key}.{name}", item) for name, item in value.items()] if nested else [(key, value)]
    if len(named := {field_name(key): value for key, value in pairs}) < len(pairs):
        raise UsageError(f"One setting is given twice, spelled two ways, among: {', '.join(table)}.")
    return named
