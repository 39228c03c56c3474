"""A run's settings as a sweep compares and names them."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

from bench.plugins.naming import plugin_in
from bench.records.identity import defining, identity, incidental
from bench.records.paths import file_name, portable, with_paths
from bench.settings import spelled
from bench.training.settings import PLUGINS, TrainSettings

_IN_EVERY_NAME = ("data", "trainer", "method", "inner", "outer", "norm", "seed")
_LONGEST_WORD, _LONGEST_RECIPE = 40, 120


def spelling(settings: TrainSettings) -> dict[str, Any]:
    """Return the settings under a sweep's keys, such as `method.share`. Paths lose their folders."""
    flat = defining(settings)
    for name in PLUGINS:
        items = flat[name] if isinstance(flat[name], tuple) else [flat[name]]
        if plugins := {item: plugin for item in items if (plugin := plugin_in(item))}:
            flat[name] = ",".join(plugins[item].short_target if item in plugins else item for item in items)
            flat |= {f"{name}.{key}": value for plugin in plugins.values() for key, value in plugin.parameters.items()}
    paths = [name for name in ("data", "extra_data", "labels", "mask", "init", "arch") if flat[name]]
    return flat | {name: PureWindowsPath(flat[name]).name for name in paths}


def run_key(settings: TrainSettings, home: Path | None = None) -> str:
    """Return a text that is equal only for equal settings. With `home`, paths are as a run there stores them."""
    flat = defining(settings)
    return repr(identity(with_paths(flat, partial(portable, run=home / "run")) if home else flat, {}))


def recipe_key(settings: TrainSettings) -> str:
    """Return a text that is equal for all the seeds of one recipe."""
    return run_key(replace(settings, seed=0))


def differing_settings(first: TrainSettings, second: TrainSettings) -> set[str]:
    """Return the keys in which two recipes differ, whatever their seeds."""
    one, other = (identity(spelling(settings) | {"seed": None}, {}) for settings in (first, second))
    return {key for key in one | other if one.get(key) != other.get(key)}


def folder_name(settings: TrainSettings, varied: dict[str, Any], mark: str = "") -> str:
    """Return the usual name of a run, with the `varied` settings and the `mark` before its seed."""
    flat = spelling(settings)
    words = [Path(settings.data).stem, *settings.words(), settings.norm]
    for name in sorted(varied.keys() - incidental(TrainSettings)):
        value = flat.get(name, None if "." in name else varied[name])
        if name.partition(".")[0] in _IN_EVERY_NAME:
            continue
        if isinstance(value, str | bool | list | tuple):
            words.append(f"{name}_{str(with_paths(value, file_name))[-_LONGEST_WORD:]}")
        elif value is not None:
            words.append(name + spelled(value).removesuffix(".0"))
    return safe_name(words) + f"{mark}-seed{settings.seed}"


def safe_name(words: Iterable[str]) -> str:
    safe = [re.sub(r"[^\w.-]+", "_", word.lower()).strip("._-") or "data" for word in words]
    return "-".join(safe).encode()[:_LONGEST_RECIPE].decode(errors="ignore")
