"""The one answer to "is this the same work?", for runs, rows, results, saved batches and a sweep's cells."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from bench.plugins.naming import plugin_in

CODE = "code."
Identity = dict[str, Any]


def defining(settings: Any, *, with_scope: bool = True) -> dict[str, Any]:
    """Return every setting, unless its own definition says that it cannot change the outcome.

    JSON has no infinity, so that is spelled out.
    """
    left_out = ("nothing",) if with_scope else ("nothing", "scope")
    names = [field.name for field in fields(settings) if field.metadata["affects"] not in left_out]
    return {name: "inf" if (value := getattr(settings, name)) == math.inf else value for name in names}


def incidental(kind: Any) -> list[str]:
    """Name the settings that cannot change the outcome, such as the device."""
    return [field.name for field in fields(kind) if field.metadata["affects"] == "nothing"]


def identity(settings: Mapping[str, Any], contents: Mapping[str, str]) -> Identity:
    """Return a table that is equal only for the same work, on any machine.

    A setting that is off equals one that is absent.
    `settings` are the `defining` ones. `contents` has, by setting, the hash of the code, data or weights that it
    names, which then counts in place of the path.
    """
    found = {CODE + name: sha256 for name, sha256 in contents.items()}
    for name, value in settings.items():
        if plugin := plugin_in(value):
            found[name] = plugin.short_target if name in contents else plugin.target
            found |= {f"{name}.{key}": repr(parameter) for key, parameter in plugin.parameters.items()}
        elif isinstance(value, list | tuple):
            items = [plugin.label if name in contents and (plugin := plugin_in(item)) else item for item in value]
            if items:
                found[name] = json.dumps(items)
        elif name not in contents and value is not None and value is not False:
            found[name] = value
    return dict(sorted(found.items()))


def run_identity(settings: Mapping[str, Any], code: Mapping[str, str], data_sha256: str) -> Identity:
    """Return a run's identity. The one hash of its training examples stands for all the files that they came from."""
    files = [name for name in ("data", "extra_data", "labels") if name == "data" or settings.get(name)]
    return identity(settings, {**code, **dict.fromkeys(files, data_sha256)})


def differences(first: Identity, second: Identity) -> list[str]:
    """Name the settings in which two identities differ."""
    keys = (key for key in first | second if first.get(key) != second.get(key))
    return list(dict.fromkeys(key.removeprefix(CODE).partition(".")[0] for key in keys))


def short_hash(*parts: object, length: int = 12) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:length]
