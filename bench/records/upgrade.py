"""All that is known about older releases. Their files pass through here, and come out as today's would be.

Release 0.1.0 stored absolute paths, and its commands only as text. Its first files also lack settings that came later,
and hash only the file of a user's loss. Up to 0.2.0, runs kept no sample of how a user's code behaved.

The records import this module, so it names none of their classes.
"""

import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

from bench.plugins.naming import Plugin, plugin_in
from bench.plugins.user_code import code_digest, file_digest
from bench.records.paths import file_name, with_paths
from bench.threats import make_threat

_Result = TypeVar("_Result", bound=Any)

_FIRST = "0.1.0"
_PATH_SETTINGS = ("data", "extra_data", "init", "corruptions")
_DATA_NAMES = ("digits", "cifar10", "cifar100", "mnist", "fashionmnist", "svhn")
_HUBS = ("timm:", "hf:", "robustbench:")
_RADII = {"l2": 128 / 255, "linf": 8 / 255}  # Release 0.1.0 used these whatever the data.
_EVERY_PRESET = {"val_size": None, "nft_labels": False, "val_share": None, "nft_weight_decay": None}
_SMALL_PRESET = {"optimizer": "adam", "schedule": "constant", "batch_size": 32, "weight_decay": 0, "epochs": 200}
_RESNET_PRESET = {"optimizer": "sgd", "schedule": "cosine", "lr": 0.1, "weight_decay": 5e-4, "epochs": 250}
_ONE_RAPID_EPOCH = {"arch": "rapid-cnn-12", "augment": "light", "lr": 0.03, "weight_decay": 0.15}  # In release 0.2.0.
_PRETRAINED_SHAPE = (3, 224, 224)  # Release 0.2.0 chose a pretrained model's radius for this size, whatever its own.
_SAMPLED_FILES, _SAMPLED_BYTES = 2048, 200_000_000  # Release 0.2.0 hashed this much of a folder of images.


class StoredRun(Protocol):
    """The parts of a run's config that tell which release began it."""

    @property
    def version(self) -> str: ...
    @property
    def settings(self) -> Mapping[str, Any]: ...
    @property
    def code(self) -> Mapping[str, str]: ...
    @property
    def data_sha256(self) -> str: ...
    @property
    def behaviour(self) -> object: ...


def upgraded_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a run's config, a card's copy of it, or a result's `training`. Paths stay, so that they can be found."""
    stored = _with_size_of_images(stored)
    if stored.get("invocation"):
        return stored
    settings = {"inner": "pgd"} | stored["settings"]
    method = settings.pop("method_sha256", None) or stored.get("method_sha256")
    words = _words(stored["command"])
    return stored | {
        "version": _FIRST,
        "settings": settings,
        "code": ({"method": method} if method else {}) | (stored.get("code") or {}),
        "command": shlex.join(with_paths(words, file_name)),
        "invocation": _invocation(words[len(["bench", "train"]) :]),
    }


def _with_size_of_images(stored: dict[str, Any]) -> dict[str, Any]:
    """Where --image-size differed from a pretrained model's size, releases up to 0.2.0 did without its processor."""
    image_format, side = stored.get("image_format"), stored["settings"].get("image_size")
    if not (image_format and side) or list(image_format["size"]) == [3, side, side]:
        return stored
    return stored | {"image_format": image_format | {"size": [3, side, side], "processor": None}}


def upgraded_result(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a result that has been checked. What it becomes still needs `Result.shareable`."""
    if run := stored.get("training"):
        stored = stored | {"training": upgraded_config(run)}
    words = _words(stored["command"])
    if stored.get("invocation") or words[:2] != ["bench", "eval"]:
        return stored
    flags = words[len(["bench", "eval", "MODEL"]) :]
    return stored | {"command": shlex.join(with_paths(words, file_name)), "invocation": _invocation(flags)}


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:  # The command was edited by hand.
        return command.split()


def _invocation(words: list[str]) -> dict[str, Any]:
    """Read the flags, and the files that they name, from the words of a command."""
    flags: dict[str, Any] = {}
    files = []
    words = with_paths(words, file_name)
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        name = word.removeprefix("--").replace("-", "_")
        if not word.startswith("--") or name == "out":
            continue
        value = True if following.startswith("--") else following
        flags[name] = [*flags.get(name, []), value] if name == "attack" else value
        if (plugin := plugin_in(following)) and plugin.is_file:
            files.append(plugin.location)
        elif following.startswith("transfer:") or _is_path(name, following):
            files.append(following.removeprefix("transfer:"))
    return {"flags": flags, "files": files}


def _is_path(setting: str, value: str) -> bool:
    if setting == "data":
        return re.sub(r"[-_ ]", "", value.lower()) not in _DATA_NAMES
    return setting in _PATH_SETTINGS and not value.startswith("timm:")


def former_hashes(plugin: Plugin) -> set[str | None]:
    """Return the hashes that release 0.1.0 may have given this file as it is now. They cover less than today's."""
    return set() if plugin.function else {file_digest(plugin.target), code_digest(plugin.target)}


def todays_hashes(run: StoredRun, code: Mapping[str, str], settings: Any) -> dict[str, str]:
    """Return the run's hashes as they would be today, given the `code` that the `settings` name now.

    What release 0.1.0 did not hash is taken to be unchanged.
    """
    hashes = dict(run.code)
    for name, now in code.items() if run.version == _FIRST else ():
        plugin = plugin_in(getattr(settings, name))
        if name not in hashes or (plugin and hashes[name] in former_hashes(plugin)):
            hashes[name] = now
    return hashes


def why_not_recognised(run: StoredRun, plugins: Iterable[Plugin]) -> str | None:
    """Explain why the run's hash of a function cannot be held against today's, if it cannot."""
    if run.behaviour is None and any(plugin.function for plugin in plugins):
        return (
            f"Release {run.version} hashed a function that is passed from Python in another way, "
            "so it cannot be recognised even if it is unchanged."
        )
    return None


def former_defaults(configs: Iterable[StoredRun], norm: str, preset: str | None) -> dict[str, Any]:
    """Return the defaults that have changed since these runs began, so that the same command goes on with them."""
    runs = [run for run in configs if run.settings["norm"] == norm]
    first = [run.settings for run in runs if run.version == _FIRST]
    if preset and re.match("n?ft/", preset.lower()):
        recipe = _EVERY_PRESET | (_RESNET_PRESET if "resnet18" in preset.lower() else _SMALL_PRESET)
        return recipe if first else {}
    former = _used_by(first, {"eps": _RADII.get(norm), "ft_rate": 0.01})
    if preset and preset.strip().lower() == "rapid" and all(run.settings["arch"] != "patch-cnn" for run in runs):
        former |= _used_by([run.settings for run in runs if _is_one_rapid_epoch(run.settings)], _ONE_RAPID_EPOCH)
    if any(str(settings["init"]).startswith("timm:") for settings in first):
        former["preset"] = "none"
    fine_tuned = [run.settings for run in runs if run.settings.get("init") and "init_head" not in run.settings]
    if fine_tuned:
        former["init_head"] = "plain"
    pretrained = [settings for settings in fine_tuned if settings["init"].lower().startswith(_HUBS)]
    return _used_by(pretrained, {"eps": make_threat(norm, values=math.prod(_PRETRAINED_SHAPE)).eps}) | former


def _is_one_rapid_epoch(settings: Mapping[str, Any]) -> bool:
    return bool(settings["epochs"] == 1 and settings["arch"] == _ONE_RAPID_EPOCH["arch"])


def _used_by(runs: list[Mapping[str, Any]], defaults: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in defaults.items() if any(run.get(name) == value for run in runs)}


class FormerWays(NamedTuple):
    """What a run did when it began and must go on doing, although a new run would not."""

    first_examples: bool = False  # It took the first --train-size examples, and decoded them all for their hash.
    keeps_head: bool = False  # It kept the head of --init, even for another number of classes.
    muon_takes_embeddings: bool = False  # Muon, and not AdamW, trained patch embeddings and position tables.


def former_ways(run: StoredRun | None, data_sha256: str, pretrained: bool) -> FormerWays:
    """Say how a stored run goes on. `data_sha256` is the hash of the examples that a new run would take."""
    if run is None or run.behaviour is not None:
        return FormerWays()
    first = run.version == _FIRST
    return FormerWays(
        first_examples=first and run.data_sha256 != data_sha256,
        keeps_head=first and not pretrained,
        muon_takes_embeddings=True,
    )


def has_former_data_hash(run: StoredRun, splits: Sequence[Any]) -> bool:
    """Say whether the run stored these splits' hash as release 0.2.0 took it, from a sample of a large folder."""
    if run.behaviour is not None:
        return False
    hashes = [
        split.fingerprint_from(split.sample(_SAMPLED_FILES, _SAMPLED_BYTES)) if split.streamed else split.fingerprint()
        for split in splits
    ]
    return run.data_sha256 == "+".join(hashes)


def record_in_note(note: Mapping[str, Any], result_name: str) -> Mapping[str, Any] | None:
    """The first sweeps kept a cell's record in its sweep.json, with the names of the results that it stood for."""
    return note if result_name in note.get("results", ()) else None


def with_lent_hashes(results: Sequence[_Result]) -> list[_Result]:
    """An older result may lack the hash of some code. It takes that of the others' file of that name, if all agree."""
    known: dict[tuple[str, str], set[str]] = {}
    for result in results:
        for name, spec in _named_files(result).items():
            known.setdefault((name, spec), set()).update(filter(None, [_hashes(result).get(name)]))

    def with_hashes(result: _Result) -> _Result:
        lacking = {
            name: known[name, spec] for name, spec in _named_files(result).items() if name not in _hashes(result)
        }
        lent = {name: min(hashes) for name, hashes in lacking.items() if len(hashes) == 1}
        if not lent:
            return result
        code = result.code | ({"network": lent.pop("network")} if "network" in lent else {})
        run = result.training and replace(result.training, code=(result.training.code or {}) | lent)
        completed: _Result = replace(result, code=code, training=run, lent_hashes=True)
        return completed

    return list(map(with_hashes, results))


def _named_files(result: Any) -> dict[str, str]:
    """Return, by setting, the names of the code and weights that a result depends on."""
    settings = result.training.settings if result.training else {}
    named = settings | {"network": result.model.arch}
    specs = {name: plugin.short_target for name, value in named.items() if (plugin := plugin_in(value))}
    return specs | ({"init": file_name(settings["init"])} if settings.get("init") else {})


def _hashes(result: Any) -> dict[str, str]:
    trained = result.training.code if result.training else None
    return dict(trained or {}) | dict(result.code)
