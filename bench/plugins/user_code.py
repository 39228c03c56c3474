"""Importing a callable from the user's own code, and identifying that code."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from bench.errors import ModelError
from bench.plugins.local_files import (
    MOST_PARSED,
    imported_files,
    imports_when_called,
    is_local,
    module_files,
    package_root,
    syntax_digest,
)
from bench.plugins.projects import FreshLoader, Project
from bench.wording import cause, did_you_mean

_EMPTY = hashlib.sha256(b"").hexdigest()


def load_callable(spec: str) -> Callable[..., Any]:
    """Import `FILE.py:callable` or `module:callable`, as a script run from the current folder would."""
    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise ModelError(f"'{spec}' does not name a function or class: write FILE.py:callable or module:callable.")
    path, project = _file(spec), project_of(spec)
    try:
        with project.importing():
            found: Any = _import_file(path, project) if path else importlib.import_module(location)
    except (Exception, SystemExit) as error:  # A training script may parse its own flags on import.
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


def project_of(spec: str) -> Project:
    return Project.of(_folders(_file(spec)))


def project_needed_by_calls(spec: str) -> Project | None:
    """Return the code's project if its functions import modules as they run, perhaps after another project has."""
    file = source_file(spec)
    if file is None or len(helpers := helper_files(file)) > MOST_PARSED:
        return None
    folders = [*_search_path(file), *(helper.parent for helper in helpers)]
    return project_of(spec) if any(imports_when_called(part, folders) for part in [file, *helpers]) else None


def bind_to_project(network: Any, spec: str) -> None:
    """Make an import inside the network's forward pass find the modules of the project that `spec` names."""
    if project := project_needed_by_calls(spec):
        network.register_forward_pre_hook(lambda *_: project.enter(), prepend=True)
        network.register_forward_hook(lambda *_: project.leave(), always_call=True)


def code_digest(spec: str) -> str | None:
    """Hash the user's file and all the local files that it imports. An installed library's code has no hash."""
    return _files_digest([file]) if (file := source_file(spec)) else None


def source_file(spec: str) -> Path | None:
    """Return the user's own file that `FILE.py:callable` or `module:callable` names."""
    if file := _file(spec):
        return file
    module = spec.rpartition(":")[0]
    files = module_files(module, _search_path(None)) if module else []
    return files[-1] if files else None


def helper_files(file: Path) -> set[Path]:
    """Return the packages around the file, and all the local files that it imports."""
    packages = [folder / "__init__.py" for folder in file.parents[: file.parents.index(package_root(file))]]
    return imported_files([file, *packages], _search_path(file)) - {file.resolve()}


def file_digest(spec: str) -> str | None:
    """Hash the FILE.py alone, without the files that it imports."""
    return syntax_digest(path) if (path := _file(spec)) else None


def _files_digest(files: Iterable[Path]) -> str | None:
    """Hash these files and their helpers. The helpers' names count too, but no folder does."""
    files = list(files)
    helpers = {helper for file in files for helper in helper_files(file)}
    digest = syntax_digest if len(helpers) <= MOST_PARSED else bytes_digest
    named = [f"{helper.name} {found}" for helper in helpers if (found := digest(helper)) != _EMPTY]
    lines = sorted(map(syntax_digest, files)) + sorted(named)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest() if len(lines) > 1 else next(iter(lines), None)


def bytes_digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def classes_digest(classes: Iterable[type]) -> str | None:
    """Hash the user's files that define these classes. A running script is left out, as it holds settings too."""
    with_bases = {base for kind in classes for base in kind.__mro__}
    methods = [(kind.__module__, part) for kind in with_bases for part in vars(kind).values()]
    files = {(module, method.__code__.co_filename) for module, method in methods if isinstance(method, FunctionType)}
    return _files_digest({Path(file) for module, file in files if is_local(module, file) and Path(file).is_file()})


def _file(spec: str) -> Path | None:
    location = spec.rpartition(":")[0]
    if not location.lower().endswith(".py"):
        return None
    path = Path(location).expanduser()
    if not path.is_file():
        raise ModelError(f"Cannot import {spec}: there is no file {path.absolute()}.")
    return path.resolve()


def _folders(file: Path | None) -> list[Path]:
    return list(dict.fromkeys([package_root(file), file.parent, Path.cwd()] if file else [Path.cwd()]))


def _search_path(file: Path | None) -> list[Path]:
    return _folders(file) + [Path(entry).absolute() for entry in Project.callers_path()]


def _import_file(path: Path, project: Project) -> ModuleType:
    # Under a package of its own, the file can use relative imports and replaces no module of the same name.
    root = package_root(path)
    package = ModuleSpec("_user_code_" + hashlib.sha256(bytes(root)).hexdigest()[:12], None)
    package.submodule_search_locations = [str(root)]
    sys.modules.setdefault(package.name, importlib.util.module_from_spec(package))
    name = ".".join([package.name, *path.parent.relative_to(root).parts, path.stem.replace(".", "_")])
    importlib.import_module(name.rpartition(".")[0])
    spec = importlib.util.spec_from_loader(name, FreshLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = project.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
