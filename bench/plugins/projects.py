"""Keeping the modules of several projects apart in one process, where Python knows only one `layers` or `utils`."""

import importlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, ClassVar

from bench.plugins.local_files import is_local

Modules = dict[str, ModuleType]
_QUOTED_NAME = re.compile(r"""["']([\w./ -]{1,200})["']""")


class Project:
    """The modules that were imported from some folders. Between `enter` and `leave`, a name means this project's."""

    _known: ClassVar[dict[tuple[Path, ...], "Project"]] = {}
    _entered: ClassVar[list[tuple["Project", set[str], Modules]]] = []
    _in_place: ClassVar["Project | None"] = None  # Its modules are in `sys.modules`, so entering it costs little.
    _added_to_path: ClassVar[list[str]] = []
    _versions: ClassVar[dict[ModuleType, object]] = {}  # What each module was made from.
    _ours: ClassVar[set[ModuleType]] = set()  # These were imported for a project, and not by the caller.

    def __init__(self, folders: Sequence[Path]) -> None:
        self.path = list(map(str, folders))
        self.modules: Modules = {}

    @classmethod
    def of(cls, folders: Sequence[Path]) -> "Project":
        """Return the project in these folders. It starts afresh once one of its modules is out of date."""
        importlib.invalidate_caches()
        cls._in_place = None
        project = cls._known.get(tuple(folders))
        if project is None or any(map(cls._is_stale, project.modules.values())):
            project = cls._known[tuple(folders)] = cls(folders)
        return project

    @classmethod
    def callers_path(cls) -> list[str]:
        """Return `sys.path` without what a project put there."""
        return [entry for entry in sys.path if entry not in cls._added_to_path]

    @contextmanager
    def importing(self) -> Iterator[None]:
        self.enter()
        try:
            yield
        finally:
            self.leave()

    def enter(self) -> None:
        displaced = self._put_in_place()
        self._entered.append((self, set(sys.modules), displaced))
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def leave(self) -> None:
        """Note what was imported meanwhile, and give the caller back the modules that made way."""
        _, before, displaced = self._entered.pop()
        sys.meta_path.remove(self)
        imported = local_modules(sys.modules.keys() - before)
        self.modules |= {name: module for name, module in imported.items() if module not in self._ours}
        self._ours.update(imported.values())
        added = [entry for entry in sys.path if entry not in self._callers_entries]
        self.path += [entry for entry in added if entry not in self.path]
        self._added_to_path[:] = added
        if displaced:
            sys.modules.update(displaced)
            Project._in_place = None
        if self._entered:
            outer, _, displaced_by_outer = self._entered[-1]
            displaced_by_outer.update(outer._put_in_place())

    def _put_in_place(self) -> Modules:
        """Make names mean this project's modules. Return the caller's modules that had to make way."""
        self._callers_entries = self.callers_path()
        sys.path[:] = [*self.path, *(entry for entry in self._callers_entries if entry not in self.path)]
        self._added_to_path[:] = [entry for entry in self.path if entry not in self._callers_entries]
        if Project._in_place is self:
            return {}
        removed = {name: sys.modules.pop(name) for name in self._adopt_or_list_strangers()}
        sys.modules.update(self.modules)
        Project._in_place = self
        return {name: module for name, module in removed.items() if module not in self._ours}

    def _adopt_or_list_strangers(self) -> list[str]:
        """List the imported modules that a fresh process would not get here. Adopt the others, with their state."""
        local = local_modules(list(sys.modules))
        named_alike, strangers, any_differs = set(), set(), False
        for name, module in local.items():
            top = _top_package(name)
            if top not in local:
                continue
            if top in self.modules:
                if local[top] is not self.modules[top]:
                    strangers.add(top)
            elif spec := PathFinder.find_spec(top, sys.path if local[top] in self._ours else self.path):
                named_alike.add(top)
                any_differs |= _location(spec) != _location(local[top].__spec__) or self._is_stale(module)
            elif local[top] in self._ours:
                strangers.add(top)
        if any_differs:  # Any of the modules may hold something of the one that differs.
            strangers |= named_alike
        self.modules |= {name: local[name] for name in local if _top_package(name) in named_alike - strangers}
        return [name for name in local if _top_package(name) in strangers]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Have a user's file compiled afresh. Python calls this for each import while the project is entered."""
        spec = PathFinder.find_spec(name, path)
        if spec is None or not isinstance(spec.loader, SourceFileLoader) or not is_local(name, spec.loader.path):
            return None
        spec.loader = FreshLoader(name, spec.loader.path)
        return spec

    @classmethod
    def _is_stale(cls, module: ModuleType) -> bool:
        if module not in cls._versions:  # The caller imported it, and the date of its compiled file tells when.
            file, compiled = (Path(vars(module).get(name) or "") for name in ("__file__", "__cached__"))
            if file.is_file() and compiled.is_file() and file.stat().st_mtime_ns > compiled.stat().st_mtime_ns:
                return True
            cls._versions[module] = _version(module)
        return cls._versions[module] != _version(module)


class FreshLoader(SourceFileLoader):
    """Compiles the file as it is now. Python's cache misses an edit that keeps the file's size and second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        Project._versions[module] = _version(module)


def _version(module: ModuleType) -> object:
    """Return the module's text, with the environment variables and files that it names and so may have read."""
    file = Path(vars(module).get("__file__") or "")
    if not file.is_file():
        return None
    source = file.read_bytes()
    if not isinstance(vars(module).get("__loader__"), FreshLoader):  # The caller's module may hold their settings.
        return source
    names = set(_QUOTED_NAME.findall(source.decode(errors="replace")))
    paths = {folder / name for name in names if "." in name for folder in (file.parent, Path.cwd())}
    files = {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in paths if path.is_file()}
    return source, files, {name: os.environ.get(name) for name in names}


def _top_package(name: str) -> str:
    return name.partition(".")[0]


def local_modules(names: Iterable[str]) -> Modules:
    """Return those of the named modules that are a user's own."""
    modules = {name: module for name in names if type(module := sys.modules.get(name)) is ModuleType}
    places = {name: _location(vars(module).get("__spec__")) for name, module in modules.items()}
    return {name: modules[name] for name, place in places.items() if place and is_local(name, place)}


def _location(spec: Any) -> str | None:
    """Return a module's file, or the folder of a package that has no `__init__.py`."""
    if not isinstance(spec, ModuleSpec):
        return None
    if spec.has_location:
        return spec.origin
    # Iterating over such a package's path would search `sys.path` again, and find another project's folder.
    folders = getattr(spec.submodule_search_locations, "_path", spec.submodule_search_locations)
    return folders[0] if folders else None
