"""Which of the user's files a Python file imports or reads.

This goes by the file's syntax, because consent to run code must be settled before any of it runs.
"""

import ast
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
MOST_PARSED = 200  # A package with more files is hashed whole, because parsing it would be slow.
_READERS = re.compile(r"(load|read)\w*|genfromtxt|fromfile|open")
_MODE_FOR_WRITING = re.compile("[wax][bt+]*")
_NEVER_LOCAL = {"bench", "__main__", "__mp_main__", *sys.stdlib_module_names}


def is_local(module: str, location: str) -> bool:
    """Say whether a module is the user's own, as opposed to ours, Python's or an installed package's.

    `location` is its file, or the folder in which it is looked for.
    """
    top = module.partition(".")[0]
    return top not in _NEVER_LOCAL and not _is_installed(top, location)


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if module is None or kind.__module__ in ("__main__", "__mp_main__"):
        return True
    file = getattr(module, "__file__", None)
    return bool(file) and is_local(kind.__module__, str(file))


@cache
def _is_installed(top: str, location: str) -> bool:
    if location.startswith((_STANDARD_LIBRARY, "<frozen")) or re.search("(site|dist)-packages", location):
        return True
    path = Path(location, top)
    return any(part.name.removesuffix(".py") in _installed_in(part.parent) for part in [path, *path.parents])


@cache
def _installed_in(folder: Path) -> set[str]:
    """Name the packages that pip has put into the folder, as it does with --target."""
    try:
        records = [record.read_text(encoding="utf-8") for record in folder.glob("*.dist-info/RECORD")]
    except OSError:
        return set()
    return {re.split("[/,.]", line)[0] for record in records for line in record.splitlines()} - {""}


def _large_package(file: Path) -> list[Path]:
    """List the files of the package that holds `file` if they are too many to parse, and otherwise none."""
    top = file.relative_to(root := package_root(file)).parts[0]
    files = list((root / top).rglob("*.py")) if (root / top).is_dir() else []
    return files if len(files) > MOST_PARSED else []


def package_root(file: Path) -> Path:
    """Return the nearest folder above the file that is not a package."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").exists() or folder == folder.parent)


def module_files(module: str, folders: Iterable[Path]) -> list[Path]:
    """List what importing a user's module runs: each package on the way, and then the module."""
    for folder in folders:
        if is_local(module, str(folder)) and (files := _files_along(folder, module.split("."))):
            return files
    return []


def imported_files(files: Iterable[Path], folders: Sequence[Path]) -> set[Path]:
    """Return `files` and all that they import from `folders` or relatively, at any depth."""
    found: set[Path] = set()
    waiting, folders = list(files), list(folders)
    while waiting:
        if (file := waiting.pop().resolve()) not in found:
            found.add(file)
            if file.name == "__init__.py" and (whole := _large_package(file)):
                found.update(whole)
                continue
            nodes = syntax_nodes(file)
            folders += [folder for node in nodes for folder in _added_to_path(node, file) if folder not in folders]
            waiting += [other for node in nodes for other in _imported_by(node, file, folders)]
    return found


def imports_when_called(file: Path, folders: Sequence[Path]) -> bool:
    """Say whether a function in the file imports one of the user's files."""
    functions = [node for node in syntax_nodes(file) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    return any(any(_imported_by(node, file, folders)) for function in functions for node in ast.walk(function))


def data_files(file: Path) -> list[Path]:
    """List the files that the code reads by a literal name, as in np.load("weights.npy").

    A sample of the code's behaviour would miss a change to a few rows of such a file.
    """
    found = []
    for node in syntax_nodes(file):
        if isinstance(node, ast.Call) and _READERS.fullmatch(ast.unparse(node.func).rpartition(".")[2]):
            texts = _texts(node)
            if not any(map(_MODE_FOR_WRITING.fullmatch, texts)):
                found += [folder / text for folder in (file.parent, Path.cwd()) for text in texts]
    return list(filter(os.path.isfile, found))


def syntax_digest(file: Path) -> str:
    """Hash a Python file without its comments and layout."""
    source = file.read_bytes()
    tree = _syntax(source)
    return hashlib.sha256(ast.unparse(tree).encode() if tree else source).hexdigest()


def syntax_nodes(file: Path) -> list[ast.AST]:
    return list(ast.walk(_syntax(file.read_bytes()) or ast.Pass()))


@lru_cache(maxsize=256)
def _syntax(source: bytes) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # Importing the file will report it.
        return None


def _files_along(folder: Path, parts: Sequence[str]) -> list[Path]:
    files = []
    for part in parts:
        folder /= part
        if (package := folder / "__init__.py").is_file():
            files.append(package)
        elif (module := folder.parent / f"{part}.py").is_file():
            return [*files, module]
    return files


def _imported_by(node: ast.AST, file: Path, folders: Sequence[Path]) -> Iterator[Path]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield from module_files(alias.name, folders)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:  # The name may be a submodule's.
            yield from _named("." * node.level + ".".join(filter(None, [node.module, alias.name])), file, folders)
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")) and node.args:
        name, texts = node.args[0], _texts(node.args[0])
        if isinstance(name, ast.Constant):
            yield from _named(str(name.value), file, folders)
        else:  # A name such as f"models.{name}" may mean any module of that package.
            package = texts[0].rpartition(".")[0] if texts else ""
            yield from _named(f"{package}.*" if package else ".*", file, folders)


def _named(name: str, file: Path, folders: Sequence[Path]) -> Iterator[Path]:
    parts = name.lstrip(".").split(".")
    if level := len(name) - len(name.lstrip(".")):
        folders = file.parents[level - 1 : level]
        yield from (found for folder in folders for found in _files_along(folder, parts))
    else:
        yield from module_files(name, folders)
    if parts[-1] == "*":
        for folder in folders:
            if is_local(name, str(folder)):
                yield from folder.joinpath(*parts[:-1]).glob("*.py")


def _added_to_path(node: ast.AST, file: Path) -> list[Path]:
    """List the folders that a call such as sys.path.insert(0, HERE / "src") may mean."""
    if not isinstance(node, ast.Call) or ast.unparse(node.func) not in ("sys.path.insert", "sys.path.append"):
        return []
    parts = _texts(node)
    ways = [Path(*parts), Path(*(part.lstrip("/") for part in parts))]
    possible = [base / way for base in (*file.parents[:3], Path.cwd()) for way in ways]
    return [folder.resolve() for folder in possible if folder.is_dir()]


def _texts(node: ast.AST) -> list[str]:
    """List the string literals in an expression, from left to right."""
    literals = [part for part in ast.walk(node) if isinstance(part, ast.Constant)]
    literals.sort(key=lambda part: (part.lineno, part.col_offset))
    return [part.value for part in literals if isinstance(part.value, str)]
