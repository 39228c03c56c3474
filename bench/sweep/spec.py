"""A sweep as its file or preset describes it, and the flags that override it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from bench.errors import UsageError
from bench.evaluation.settings import EvalSettings
from bench.settings import by_field_name, read_toml
from bench.training.settings import CIRCUMSTANCES, TrainSettings
from bench.wording import guess_or_choices

Axes = dict[str, list[Any]]

TRAINING_OVERRIDES = ("data", "data_dir", "arch", "epochs", "train_size", "device", "plain")
EVALUATION_OVERRIDES = ("suite", "n", "autoattack_n")
FILTERS = ("method", "outer", "norm")

_PRESETS = Path(__file__).parent / "presets"
_TABLES = ("train", "grid", "search", "eval", "slurm")
_TRAINING = [*(field.name for field in fields(TrainSettings)), "preset", "config"]
_EVALUATION = [field.name for field in fields(EvalSettings)]


@dataclass(frozen=True)
class Spec:
    name: str
    train: dict[str, Any]
    grids: list[Axes]
    search: Axes
    evaluation: dict[str, Any]
    slurm: dict[str, Any]
    workers: Any


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def read_spec(source: Path | str) -> Spec:
    path = _located(source)
    content = read_toml(path)
    try:
        return _spec(path.stem, by_field_name(content))
    except UsageError as error:
        raise UsageError(f"In {path}: {error}") from None


def overridden(spec: Spec, given: Mapping[str, Any]) -> Spec:
    """Each given value replaces that setting wherever the file has it."""
    for name, value in given.items():
        if name in EVALUATION_OVERRIDES:
            spec = replace(spec, evaluation=spec.evaluation | {name: value})
        elif name == "seeds":
            spec = replace(spec, grids=[grid | {"seed": listed(name, value)} for grid in spec.grids])
        elif name in TRAINING_OVERRIDES:
            search, *grids = (axes | {name: [value]} if name in axes else axes for axes in [spec.search, *spec.grids])
            spec = replace(spec, train=spec.train | {name: value}, grids=grids, search=search)
        else:
            known = [*TRAINING_OVERRIDES, *EVALUATION_OVERRIDES, *FILTERS, "seeds"]
            raise UsageError(f"A sweep takes {name!r} only from its file. {guess_or_choices(name, known)}")
    return spec


def _located(source: Path | str) -> Path:
    path, name = Path(source).expanduser(), str(source).lower().replace("_", "-")
    if isinstance(source, str) and name in preset_names():
        return _PRESETS / f"{name}.toml"
    if not path.exists():
        known = [*preset_names(), *map(str, path.parent.glob("*.toml"))]
        raise UsageError(f"There is no preset or file {str(source)!r}. {guess_or_choices(str(source), known)}")
    return path


def _spec(name: str, content: dict[str, Any]) -> Spec:
    for key, value in content.items():
        if key in (*_TRAINING, *_EVALUATION, "seeds") and not isinstance(value, dict):
            raise UsageError(f"{key} belongs under the heading [{_home(key, value)}].")
        if key not in (*_TABLES, "workers"):
            raise UsageError(f"there is no table or key {key!r}. {guess_or_choices(key, [*_TABLES, 'workers'])}")
    if not content.keys() & {"train", "grid", "search"}:
        raise UsageError("there is nothing to run. A sweep needs a [train] or a [grid] table.")

    train = _table("train", content.get("train", {}), _TRAINING)
    for key, value in train.items():
        if isinstance(value, list):
            raise UsageError(f"[train] takes one value for {key}. A list belongs under [grid].")
    listed = content.get("grid") or {}
    grids = [_axes("grid", grid) for grid in (listed if isinstance(listed, list) else [listed])]
    search = _axes("search", content.get("search", {}))
    if "seed" in search:
        raise UsageError("[search] would pick the luckiest seed. Seeds belong under [grid].")
    if twice := [key for grid in grids for key in grid if key in search]:
        raise UsageError(f"{twice[0]} is under both [grid] and [search]. Keep one.")
    evaluation = _table("eval", content.get("eval", {}), _EVALUATION)
    if "device" in evaluation:
        raise UsageError("a cell is evaluated where it is trained. Put device under [train].")
    if "save_adversarial" in evaluation:
        raise UsageError("every cell would write the same save_adversarial file. Use bench eval on one run for that.")
    slurm = _table("slurm", content.get("slurm", {}), None)
    return Spec(name, train, grids, search, evaluation, slurm, content.get("workers", 1))


def _table(title: str, table: Any, known: list[str] | None) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError(f"{title} must be a table: the heading [{title}], then lines of NAME = VALUE.")
    named = by_field_name(table)
    if known is None:
        return named
    if "seeds" in named and "seed" not in named and title != "eval":
        seeds = named.pop("seeds")
        if not isinstance(seeds, list):
            raise UsageError(f"seeds = {seeds!r} could be a count or one seed. List them, as in seed = [0, 1, 2].")
        named["seed"] = seeds
    for key, value in named.items():
        if key not in known:
            elsewhere = key in (*_TRAINING, *_EVALUATION, "workers")
            place = "above the first heading" if key == "workers" else f"under [{_home(key, value)}]"
            hint = f"It belongs {place}." if elsewhere else guess_or_choices(key, known)
            raise UsageError(f"[{title}] has no setting {key!r}. {hint}")
    return named


def _home(key: str, value: Any) -> str:
    if key in _EVALUATION and key not in _TRAINING:
        return "eval"
    return "grid" if isinstance(value, list) else "train"


def _axes(title: str, table: Any) -> Axes:
    axes = {key: listed(key, value) for key, value in _table(title, table, _TRAINING).items()}
    for key, values in axes.items():
        if key == "device" or (key in CIRCUMSTANCES and len(values) > 1):
            raise UsageError(f"{key} does not change what a run learns, so it belongs under [train].")
    return axes


def listed(key: str, value: Any) -> Any:
    # A range stays one, so that a huge one is refused by its length.
    values = value if isinstance(value, list | tuple | range) else [value]
    if not values:
        raise UsageError(f"{key} is an empty list, which leaves no cells.")
    return values
