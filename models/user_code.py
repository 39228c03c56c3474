"""Importing a callable from the user's own code."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.errors import ModelError
from bench.wording import cause, did_you_mean


def load_callable(spec: str) -> Callable[..., Any]:
    """Import `FILE.py:callable` or `module:callable`, as a script run from the current folder would."""
    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise ModelError(f"'{spec}' does not name a function or class: write FILE.py:callable or module:callable.")
    path = Path(location).expanduser() if location.lower().endswith(".py") else None
    if path and not path.is_file():
        raise ModelError(f"Cannot import {spec}: there is no file {path.absolute()}.")
    allow_imports_from(Path.cwd())
    try:
        found: Any = _import_file(path.resolve()) if path else importlib.import_module(location)
    except (Exception, SystemExit) as error:  # a training script may parse its own flags on import
        raise ModelError(f"Importing {location} failed ({cause(error)}).") from error
    for part in name.split("."):
        if not hasattr(found, part):
            public = (other for other in dir(found) if not other.startswith("_"))
            raise ModelError(f"{location} has no '{name}'.{did_you_mean(part, public)}")
        found = getattr(found, part)
    if not callable(found):
        raise ModelError(f"{spec} is a {type(found).__name__}, not a function or class.")
    function: Callable[..., Any] = found
    return function


def absolute_spec(spec: str) -> str:
    """`FILE.py:callable` spelt so that it works from any folder; any other name as it is."""
    location, _, name = spec.rpartition(":")
    return f"{Path(location).expanduser().resolve()}:{name}" if location.lower().endswith(".py") else spec


def allow_imports_from(folder: Path) -> None:
    """The folder stays first on the path, because user code may import more when it is called."""
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()


def _import_file(path: Path) -> ModuleType:
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists() or folder == folder.parent)
    allow_imports_from(path.parent)
    allow_imports_from(root)
    # Under a package of its own, the file can use relative imports and replaces no module of the same name.
    package = ModuleType("_user_code_" + hashlib.sha256(bytes(root)).hexdigest()[:12])
    package.__path__ = [str(root)]
    sys.modules.setdefault(package.__name__, package)
    name = ".".join([package.__name__, *path.parent.relative_to(root).parts, path.stem.replace(".", "_")])
    importlib.import_module(name.rpartition(".")[0])
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
