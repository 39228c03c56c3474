"""Reading a checkpoint file without running any code in it, and finding the weights among all that it holds."""

import argparse
import contextlib
import pickle
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from bench.errors import ModelError
from bench.models.checkpoint import read_card
from bench.models.programs import as_module
from bench.models.state_dicts import Weights
from bench.plugins.projects import Project
from bench.plugins.user_code import load_callable, project_of
from bench.records.run import Card
from bench.records.weight_folders import weight_files
from bench.wording import cause, did_you_mean, listing

_TOP = "."
_DEEPEST_DICT, _DEEPEST_LIST = 4, 2  # Weights are looked for down to these levels of nesting.
_PREFERRED = ("state_dict", "model", "model_state_dict", "net", "best", "state_dict_ema", "model_ema")
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_WEIGHTS_ALONE = "re-save it with torch.save(model.state_dict(), FILE)"
_RESAVE = f"{_WEIGHTS_ALONE}, or pass --trust-pickle if you trust its author"


def read_file(path: Path, trust_pickle: bool, code: str | None = None) -> tuple[Any, Card | None]:
    """Return what a file or a set of shards holds, on the CPU, and its card if bench wrote it.

    `code` is a FILE.py:callable whose file defines the classes that a trusted pickle names.
    """
    files = weight_files(path)
    if len(files) == 1:
        return _read_one_file(files[0], trust_pickle, code)
    weights: Weights = {}
    for shard in files:
        weights |= _read_one_file(shard, trust_pickle=False, code=None)[0]
    return weights, None


def card_of(path: Path) -> Card | None:
    """Read only the card of a checkpoint. None if bench did not write it, or if it cannot be read."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return read_card(file.metadata() or {}, str(path))
    except (OSError, safetensors.SafetensorError):
        return None


def _read_one_file(path: Path, trust_pickle: bool, code: str | None) -> tuple[Any, Card | None]:
    """The content decides how a file is read, and not its extension."""
    check_is_checkpoint(path)
    if _is_safetensors(_first_bytes(path)):
        try:
            with safetensors.safe_open(path, "pt") as file:
                weights = {name: file.get_tensor(name) for name in list(file.keys())}
                return weights, read_card(file.metadata() or {}, str(path))
        except safetensors.SafetensorError as error:
            raise ModelError(f"{path} is truncated or damaged ({cause(error)}).") from error
    if (program := program_kind(path)) and not trust_pickle:
        raise ModelError(f"{path} is a {program} program, and loading it could run code: {_RESAVE}.")
    try:
        with path.open("rb") as stream, plain_data_allowed():
            if program:
                load = torch.export.load if program == "torch.export" else partial(torch.jit.load, map_location="cpu")
                return as_module(load(stream)), None
            if not trust_pickle:
                return torch.load(stream, map_location="cpu", weights_only=True), None
            # A pickled model names the classes of its repository.
            with (project_of(code) if code else Project.of([Path.cwd(), path.resolve().parent])).importing():
                return torch.load(stream, "cpu", _pickle_with_main(code), weights_only=False), None
    except Exception as error:
        raise explain_load_failure(error, str(path)) from error


def find_weights(content: Any, key: str | None, file: str) -> tuple[Weights | nn.Module, list[str]]:
    """Return the state dict or whole model that `key` names, or else the likeliest, with notices about the choice."""
    candidates = dict(_candidates(content, ()))
    if not candidates:
        raise ModelError(f"{file} holds no weights, only a {type(content).__name__} of other things.")
    if key is not None:
        return _named(candidates, key, file), []
    chosen, *others = sorted(candidates, key=lambda name: _rank(name, candidates[name]))
    notice = f"Using the weights under '{chosen}'; the file also has {listing(others)} (choose with --key)."
    return candidates[chosen], [notice] if others else []


def _candidates(content: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Weights | nn.Module]]:
    """Yield each state dict or model in `content`, with the dotted keys that lead to it."""
    name = ".".join(path) or _TOP
    if isinstance(content, nn.Module):
        yield name, content
    elif isinstance(content, Mapping) and len(path) < _DEEPEST_DICT:
        if "param_groups" in content:  # This is an optimiser's state.
            return
        tensors = {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
        extra = {key: value for key, value in content.items() if str(key).endswith("_extra_state")}
        if any(tensor.ndim > 1 for tensor in tensors.values()):
            yield name, tensors | extra
        for key, value in content.items():
            if key not in extra:
                yield from _candidates(value, (*path, str(key)))
    elif isinstance(content, list | tuple) and len(path) < _DEEPEST_LIST:
        yield from _candidates(dict(enumerate(content)), path)


def _rank(name: str, candidate: Weights | nn.Module) -> tuple[bool, int]:
    has_layers = isinstance(candidate, nn.Module) or any(key.endswith("weight") for key in candidate)
    outermost = name.partition(".")[0]
    return not has_layers, _PREFERRED.index(outermost) if outermost in _PREFERRED else len(_PREFERRED)


def _named(candidates: dict[str, Weights | nn.Module], key: str, file: str) -> Weights | nn.Module:
    if key in candidates:
        return candidates[key]
    # One state dict can hold several networks, such as Lightning's `model.*` beside `ema.*`.
    for container, candidate in candidates.items():
        prefix = key.removeprefix(f"{container}.").rstrip(".") + "."
        if isinstance(candidate, dict) and (part := {k: v for k, v in candidate.items() if k.startswith(prefix)}):
            return part
    found = "at its top level" if list(candidates) == [_TOP] else f"under {listing(list(candidates))}"
    raise ModelError(f"{file} has no weights under '{key}'.{did_you_mean(key, candidates)} It has some {found}.")


def _pickle_with_main(code: str | None) -> Any:
    """Make a pickle module that looks for `__main__.Net` in the user's `code`, the script that saved the model."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module == "__main__" and code and not hasattr(sys.modules[module], name):
                return load_callable(f"{code.rpartition(':')[0]}:{name}")
            return super().find_class(module, name)

    return SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)


def check_is_checkpoint(path: Path) -> None:
    """Refuse a file that is no checkpoint, and name the usual results of a failed download."""
    head = _first_bytes(path)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not head:
        problem = "is empty"
    elif head.startswith(_ZIP) and not zipfile.is_zipfile(path):
        problem = "is truncated: its end is missing"
    elif head.startswith((_ZIP, _PICKLE)) or _is_safetensors(head):
        return
    elif text.startswith(b"<"):
        problem = "is an HTML page, not a checkpoint: its download probably failed"
    elif text.startswith(b"version https://git-lfs"):
        problem = "is a Git LFS pointer, not the checkpoint itself: run `git lfs pull`"
    else:
        problem = "is neither a PyTorch nor a safetensors checkpoint"
    raise ModelError(f"{path} {problem}.")


@contextlib.contextmanager
def plain_data_allowed() -> Iterator[None]:
    """Let torch's weights-only reader also accept the inert values that training scripts save beside weights."""
    # NumPy rebuilds its values through two private functions.
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    allowed: list[Any] = [argparse.Namespace, TorchVersion, np.dtype, np.ndarray]
    # These are NumPy's codes for booleans, numbers and text. Object arrays can hold anything, so they stay out.
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # NumPy 1 and 2
        allowed += [(scalar, f"{module}.scalar"), (array, f"{module}._reconstruct")]
    for module in ("pathlib", "pathlib._local"):
        allowed += [(PurePosixPath, f"{module}.PosixPath"), (PureWindowsPath, f"{module}.WindowsPath")]
    already = torch.serialization.get_safe_globals()  # Leaving the context would take these from the caller.
    with torch.serialization.safe_globals([item for item in allowed if item not in already]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def explain_load_failure(error: Exception, file: str) -> ModelError:
    text = str(error)
    if isinstance(error, ModelError):
        return error
    if isinstance(error, pickle.UnpicklingError) and "weights_only" in text:
        named = re.search(r"GLOBAL (\S+)", text)
        objects = f"pickled objects ({named[1]})" if named else "pickled objects"
        message = f"{file} holds {objects}, and unpickling could run code: {_RESAVE}."
        if named and named[1].startswith("__main__."):
            message += " " + _from_script(named[1].rpartition(".")[2])
        return ModelError(message)
    if isinstance(error, AttributeError) and "__main__" in text and (named := re.search(r"attribute '([\w.]+)'", text)):
        return ModelError(f"{file} needs __main__.{named[1]}. {_from_script(named[1])} Or {_WEIGHTS_ALONE}.")
    if isinstance(error, ModuleNotFoundError) and error.name:
        return ModelError(
            f"{file} needs the module {error.name}. Install its package (pip install), or run from the folder that "
            f"holds it, or {_WEIGHTS_ALONE}."
        )
    if isinstance(error, ImportError | AttributeError):
        return ModelError(
            f"{file} needs the code that saved it ({cause(error)}): run from that code's folder, or {_WEIGHTS_ALONE}."
        )
    return ModelError(f"{file} is truncated, damaged or not from torch.save ({cause(error)}).")


def _from_script(name: str) -> str:
    return f"{name} was defined in the script that saved it: name that script, as in --arch SCRIPT.py:{name}."


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            return stream.read(256)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error


def _is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"  # Eight bytes give the header's length, and its JSON follows.


def program_kind(path: Path) -> str | None:
    """Say whether the file is a "TorchScript" or a "torch.export" program. None if it is neither."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
        if names & {"archive_format", "serialized_exported_program.json"}:
            return "torch.export"
        if "constants.pkl" in names:
            return "TorchScript"
    return None
