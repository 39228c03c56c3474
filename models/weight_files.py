"""Reading a checkpoint file without running any code in it."""

import argparse
import contextlib
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import safetensors
import torch
from torch.torch_version import TorchVersion

from bench.errors import ModelError
from bench.wording import cause

from .checkpoint import Card, read_card
from .projects import Project

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_RESAVE = "re-save it with torch.save(model.state_dict(), FILE), or pass --trust-pickle if you trust its author"


def read_file(path: Path, trust_pickle: bool) -> tuple[Any, Card | None]:
    """What the file holds, on the CPU, and its card if it is one of ours. The content decides, not the extension."""
    check_is_checkpoint(path)
    if _is_safetensors(_head(path)):
        try:
            with safetensors.safe_open(path, "pt") as file:
                return {name: file.get_tensor(name) for name in list(file.keys())}, read_card(
                    file.metadata() or {}, str(path)
                )
        except safetensors.SafetensorError as error:
            raise ModelError(f"{path} is truncated or damaged ({cause(error)}).") from error
    if _is_torchscript(path) and not trust_pickle:
        raise ModelError(f"{path} is a TorchScript program, and loading it could run code: {_RESAVE}.")
    # A pickled model names the classes of its repository.
    code = Project.of([Path.cwd(), path.resolve().parent]).importing() if trust_pickle else contextlib.nullcontext()
    try:
        with path.open("rb") as stream, plain_data_allowed(), code:
            return torch.load(stream, map_location="cpu", weights_only=not trust_pickle), None
    except Exception as error:
        raise explain_load_failure(error, str(path)) from error


def check_is_checkpoint(path: Path) -> None:
    """Name the usual results of a failed download."""
    head = _head(path)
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
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    allowed: list[Any] = [argparse.Namespace, TorchVersion, np.dtype, np.ndarray]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}  # not object arrays, which hold anything
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # NumPy 1 and 2
        allowed += [(scalar, f"{module}.scalar"), (array, f"{module}._reconstruct")]
    for module in ("pathlib", "pathlib._local"):
        allowed += [(PurePosixPath, f"{module}.PosixPath"), (PureWindowsPath, f"{module}.WindowsPath")]
    already = torch.serialization.get_safe_globals()  # leaving the context would take these from the caller
    with torch.serialization.safe_globals([item for item in allowed if item not in already]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def explain_load_failure(error: Exception, file: str) -> ModelError:
    text = str(error)
    if isinstance(error, pickle.UnpicklingError) and "weights_only" in text:
        named = re.search(r"GLOBAL (\S+)", text)
        objects = f"pickled objects ({named[1]})" if named else "pickled objects"
        return ModelError(f"{file} holds {objects}, and unpickling could run code: {_RESAVE}.")
    if isinstance(error, ImportError | AttributeError):
        return ModelError(f"{file} needs the code that saved it ({cause(error)}): run from that code's folder.")
    return ModelError(f"{file} is truncated, damaged or not from torch.save ({cause(error)}).")


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            return stream.read(256)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error


def _is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"  # the header's length in eight bytes, then its JSON


def _is_torchscript(path: Path) -> bool:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
    return False
