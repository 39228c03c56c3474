"""Which of the user's files a Python file imports, read from its syntax without running it."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_NEVER_LOCAL = {"bench", "__main__", "__mp_main__", *sys.stdlib_module_names}


def is_local(module: str, location: str) -> bool:
    """Whether a module at this path is the user's own, as opposed to ours, Python's or an installed package's."""
    installed = location.startswith(_STANDARD_LIBRARY) or "site-packages" in location or "dist-packages" in location
    return not installed and module.partition(".")[0] not in _NEVER_LOCAL


def package_root(file: Path) -> Path:
    """The nearest folder above the file that is no package."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").exists() or folder == folder.parent)


def module_files(module: str, folders: Iterable[Path]) -> list[Path]:
    """What importing `module` runs: each package on the way, then the module. Empty if it is not local."""
    for folder in folders:
        if is_local(module, str(folder)) and (files := _files_along(folder, module.split("."))):
            return files
    return []


def imported_files(files: Iterable[Path], folders: Sequence[Path]) -> set[Path]:
    """`files` and all that they import from `folders` or relatively, at any depth and anywhere in their code."""
    found: set[Path] = set()
    waiting, folders = list(files), list(folders)
    while waiting:
        if (file := waiting.pop().resolve()) not in found:
            found.add(file)
            nodes = list(ast.walk(_syntax(file.read_bytes()) or ast.Pass()))
            folders += [folder for node in nodes for folder in _added_to_path(node, file) if folder not in folders]
            waiting += [other for node in nodes for other in _imported_by(node, file, folders)]
    return found


def syntax_digest(file: Path) -> str:
    """Comments and layout play no part."""
    source = file.read_bytes()
    tree = _syntax(source)
    return hashlib.sha256(ast.unparse(tree).encode() if tree else source).hexdigest()


@lru_cache(maxsize=256)
def _syntax(source: bytes) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # importing it will say so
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
        for alias in node.names:  # which may be a submodule
            yield from _named("." * node.level + ".".join(filter(None, [node.module, alias.name])), file, folders)
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")) and node.args:
        name, texts = node.args[0], _texts(node.args[0])
        if isinstance(name, ast.Constant):
            yield from _named(str(name.value), file, folders)
        else:  # chosen when it runs, as in f"models.{name}": any module of that package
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
    """The folders that a call such as sys.path.insert(0, HERE / "src") may mean."""
    if not isinstance(node, ast.Call) or ast.unparse(node.func) not in ("sys.path.insert", "sys.path.append"):
        return []
    parts = _texts(node)
    ways = [Path(*parts), Path(*(part.lstrip("/") for part in parts))]
    possible = [base / way for base in (*file.parents[:3], Path.cwd()) for way in ways]
    return [folder.resolve() for folder in possible if folder.is_dir()]


def _texts(node: ast.AST) -> list[str]:
    """The string literals in an expression, from left to right."""
    literals = [part for part in ast.walk(node) if isinstance(part, ast.Constant)]
    literals.sort(key=lambda part: (part.lineno, part.col_offset))
    return [part.value for part in literals if isinstance(part.value, str)]
