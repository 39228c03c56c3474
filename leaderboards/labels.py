"""The phrases after a method's name that tell a row from the others, and from the method as it was published."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from bench.leaderboards.checkpoints import OUTER_PARAMETERS, SHORT_HASH, Checkpoint, Settings, grouped, settings_of
from bench.leaderboards.text import once_each, setting
from bench.methods import adds_awp, all_parameters, method_named, outer_named, parameters_of
from bench.plugins.naming import plugin_in

# These are the settings of training's attack.
THREAT = {"norm", "eps", "shift", "mask", "step", "steps", "other_threats", "eps_warmup"}
SHAPES_DATA = ("train_size", "val_size", "val_share", "label_noise", "extra_data", "image_size")
_HASHED = {"init": "initial weights", "mask": "mask"}  # Any other hash of a run is that of code.
_NAMED_APART = {"trainer", "method", "outer", "inner", "extra_data", "data_sha256"}
# A run lacks one of these only where its label already says why.
_READ_BY_SOME = {"norm", "eps", "shift", "step", "steps", "extra_ratio", "mix_alpha", *OUTER_PARAMETERS}


@dataclass(frozen=True)
class _Shown:
    """The settings that a run read, as far as a label may show them."""

    settings: Settings
    implied: set[str]  # These are left out, since a column or another setting says them.
    code: dict[str, str]
    lacks_adversary: bool  # Its method usually has one.
    has_edited_network: bool


def recipe_title(settings: Settings) -> str:
    """Name a recipe by its method and outer optimiser, as in "AT + MSGD"."""
    method = method_title(settings)
    return f"{method} + {outer_named(settings['outer']).title}" if settings.get("outer") else method


def method_title(settings: Settings) -> str:
    """Name the method, or the user's own loop that took its place."""
    return method_named(str(settings.get("trainer") or settings.get("method"))).title


def is_known(key: str, settings: Settings) -> bool:
    """Return whether a run's settings say what it did about this. A user's own loop keeps its recipe to itself."""
    return "trainer" not in settings or key in settings or key in THREAT or key in SHAPES_DATA


def is_unattacked(settings: Settings) -> bool:
    return settings.get("eps") == 0 or method_named(str(settings.get("method"))).attack is None


def unpublished_values(settings: Settings) -> Settings:
    """Return those of a method's parameters that do not have the values that it was published with."""
    parameters = parameters_of(settings)
    return {key: value for key, value in settings.items() if key in parameters and value != parameters[key].default}


def describe(checkpoints: Sequence[Checkpoint], *, in_full: bool = False) -> list[list[str]]:
    """Given one checkpoint of each recipe, return the phrases of each. Only `in_full` do they show tuned values."""
    rows = [_shown(checkpoint, in_full) for checkpoint in checkpoints]
    every = [row.settings for row in rows]
    varied = {key for key in set().union(*every) - _NAMED_APART if _varies(key, rows)}
    ratios = {round(run["step"] / run["eps"], 9) for run in every if run.get("eps") and "step" in run}
    if len(ratios) == 1:  # The step merely follows ε.
        varied.discard("step")
    alike = grouped(every, lambda settings: tuple(settings.get(key) or None for key in SHAPES_DATA))
    data_differ = any(len({settings["data_sha256"] for settings in group}) > 1 for group in alike.values())
    return [list(_phrases(row, rows, varied, data_differ)) for row in rows]


def _phrases(row: _Shown, rows: Sequence[_Shown], varied: set[str], data_differ: bool) -> Iterator[str]:
    settings = row.settings
    if row.lacks_adversary:
        yield "no adversary"
    if settings.get("inner", "pgd") != "pgd":
        yield f"inner={setting('inner', settings['inner'])}"
    shown = (varied & settings.keys()) | unpublished_values(settings).keys()
    for key in sorted(shown):
        yield f"{key}={setting(key, settings[key])}"
    if adds_awp(settings) and "awp_gamma" not in shown:
        yield "with AWP"
    if row.has_edited_network:
        yield "edited network"
    yield from once_each(_versions(row, rows))
    if data_differ:
        yield f"training data {settings['data_sha256'][:SHORT_HASH]}"
    if settings.get("extra_data"):
        yield f"extra data: {setting('extra_data', settings['extra_data'])}"


def _shown(checkpoint: Checkpoint, in_full: bool) -> _Shown:
    run = checkpoint.training
    assert run
    settings, implied = settings_of(run), set[str]()
    if run.search and not in_full:
        implied.update(run.search.chosen)
    if settings.get("inner") == "quick" and not in_full:
        implied.update(["step", "steps"])
    hidden = implied | THREAT if is_unattacked(settings) else implied
    lacks_adversary = settings.get("eps") == 0 and method_named(str(settings.get("method"))).attack is not None
    shown = {key: value for key, value in settings.items() if key not in hidden}
    return _Shown(shown, implied, checkpoint.code, lacks_adversary, checkpoint.has_edited_network)


def _varies(key: str, rows: Sequence[_Shown]) -> bool:
    def has_several_values(group: Iterable[_Shown]) -> bool:
        values = (row.settings.get(key) for row in group if key not in row.implied and is_known(key, row.settings))
        return len({setting(key, value) if value else None for value in values}) > 1

    if key in _READ_BY_SOME:
        return has_several_values(row for row in rows if key in row.settings)
    if key in all_parameters():  # Each method has a default of its own, so only rows of one method are compared.
        return any(map(has_several_values, grouped(rows, lambda row: row.settings.get("method")).values()))
    return has_several_values(rows)


def _versions(row: _Shown, rows: Sequence[_Shown]) -> Iterator[str]:
    """Give the hash of any code, or initial weights, of which the board has several versions under one name."""

    def name_in(shown: _Shown, key: str) -> str:
        value = shown.settings.get("arch" if key == "network" else key)
        return plugin.short_target if (plugin := plugin_in(value)) else setting(key, value)

    for key, sha256 in row.code.items():
        if any(other.code.get(key) != sha256 and name_in(other, key) == name_in(row, key) for other in rows):
            yield f"{_HASHED.get(key, 'code')} {sha256[:SHORT_HASH]}"
