"""The hashes that tell one version of a user's code from another. `bench.behaviour` notices what they cannot see."""

import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

from bench.plugins.local_files import MOST_PARSED, data_files
from bench.plugins.naming import Plugin, plugin_in
from bench.plugins.pickling import Hasher, is_users_function, parts_of
from bench.plugins.user_code import bytes_digest, code_digest, helper_files, source_file
from bench.records.identity import defining
from bench.records.run import weights_file
from bench.records.weight_folders import is_model_folder, weight_files
from bench.threats.mask_files import mask_hash, names_a_mask

# For a variable that a plug-in changed by running: from its name and its hash afterwards, to its hash before.
_BEFORE_RUNNING: dict[tuple[str, str], str] = {}


def contents(settings: Any) -> dict[str, str]:
    """Return, for each setting that names a user's code or initial weights, the hash of what it names."""
    found = {}
    for name, value in defining(settings).items():
        if digest := plugins_digest(plugins_in(value), name):
            found[name] = digest
        elif name == "init" and value and (weights := _initial_weights(value)):
            found[name] = _joined(list(map(bytes_digest, weights)))
        elif name == "mask" and names_a_mask(value):
            found[name] = mask_hash(value)
    return found


def _initial_weights(init: str) -> list[Path]:
    """List the files that --init names. A name on a hub has none."""
    folder = Path(init.removeprefix("hf:")).expanduser()
    return [file for file in weight_files(folder if is_model_folder(folder) else weights_file(init)) if file.is_file()]


def plugins_in(value: Any) -> list[Plugin]:
    """Return the plug-ins in a setting's value, which may be a tuple of several."""
    return list(filter(None, map(plugin_in, value if isinstance(value, tuple) else [value])))


def plugins_digest(plugins: Iterable[Plugin], setting: str) -> str | None:
    """Hash the plug-ins of one setting together."""
    # A training loop often reloads a file that it has saved. `behaviour/reading.py` tells that from its inputs.
    digests = [digest for plugin in plugins if (digest := plugin_digest(plugin, with_data=setting != "trainer"))]
    return _joined(digests) if digests else None


def plugin_digest(plugin: Plugin, *, with_data: bool = True) -> str | None:
    """Hash a plug-in with the data files that it names. A function of an installed library has no hash.

    A passed function counts as it is in memory: its file may be stale, absent, or the script that sets the seed.
    """
    data = [Path(value) for value in plugin.parameters.values() if isinstance(value, str) and os.path.isfile(value)]  # noqa: PTH113
    if plugin.function:
        digest = hashlib.sha256(repr(sorted(_part_digests(plugin).items())).encode()).hexdigest()
    else:
        digest = code_digest(plugin.target) or ""
        if file := source_file(plugin.target):
            helpers = sorted(helper_files(file))
            for source in [file, *helpers] if len(helpers) <= MOST_PARSED else [file]:
                data += data_files(source)
    return _joined([digest, *dict.fromkeys(map(bytes_digest, data if with_data else []))]) or None


@contextmanager
def keeping_identity(plugins: Iterable[Plugin]) -> Iterator[None]:
    """Let passed functions run without becoming other functions.

    A function that logs into a list or counts its calls changes the variables that it is hashed with. The next seed
    would then count as another method, so such a variable keeps the hash that it had before.
    """
    passed = [plugin for plugin in plugins if plugin.function]
    before = [_part_digests(plugin) for plugin in passed]
    try:
        yield
    finally:
        for plugin, digests in zip(passed, before, strict=True):
            for name, digest in _part_digests(plugin).items():
                if digest != digests.get(name, digest):
                    _BEFORE_RUNNING[name, digest] = digests[name]


def _part_digests(plugin: Plugin) -> dict[str, str]:
    function: Any = plugin.function
    parts = {}
    if isinstance(function, partial):
        # Parameters that have a spelling are already part of the plug-in's name.
        parts = {f"{key}=": value for key, value in function.keywords.items() if key not in plugin.parameters}
        parts |= {f"<argument {number}>": value for number, value in enumerate(function.args)}
        function = function.func
    if isinstance(function, FunctionType) and is_users_function(function):
        parts |= parts_of(function)
    else:
        parts["<object>"] = function
    digests = {name: _value_digest(value) for name, value in parts.items()}
    return {name: _BEFORE_RUNNING.get((name, digest), digest) for name, digest in digests.items()}


def _value_digest(value: Any) -> str:
    try:
        return Hasher().digest(value)
    except Exception:  # What cannot be identified is never the same.
        return uuid.uuid4().hex


def _joined(digests: list[str]) -> str:
    return hashlib.sha256(" ".join(digests).encode()).hexdigest() if len(digests) > 1 else digests[0]
