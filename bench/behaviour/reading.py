"""The files and environment variables that a user's own training loop reads.

Other plug-ins are called on fixed inputs, to notice a change that no hash of their code shows. A whole loop costs too
much for that, and may write logs and checkpoints. So its real run is watched, and a hash of each thing read is kept.
"""

import ast
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from bench.plugins.local_files import MOST_PARSED, data_files, is_local, syntax_nodes
from bench.plugins.naming import Plugin
from bench.plugins.user_code import bytes_digest, helper_files
from bench.records.behaviour import Probe, Sample
from bench.records.identity import short_hash

_SAMPLE = "trainer "  # A sample's name is this, and then a relative path, or $ and the name of a variable.
_NO_PROBE = Probe((), 0, 0, model="none")
_MOST_FILES = 100
_HASH_DIGITS = 8  # These show a change, and are too few to give a secret away.
# These say where a run is made, so they differ between the workers and the attempts of one sweep.
_ABOUT_THE_MACHINE = re.compile(
    r"(CUDA|SLURM|MASTER|OMP|MKL|NCCL|WANDB|XDG|HF|TORCH\w*|PYTHON\w*)(_\w+)?"
    r"|(LOCAL_)?(RANK|WORLD_SIZE)|HOME|USER|HOSTNAME|PATH|PWD|TMPDIR|TERM"
)
_watchers: list[dict[str, None]] = []


@contextmanager
def watching_files() -> Iterator[dict[str, None]]:
    """Collect, as the keys of a dict, the files that Python opens meanwhile."""
    _start_listening()
    opened: dict[str, None] = {}
    _watchers.append(opened)
    try:
        yield opened
    finally:
        _watchers.pop()


@cache
def _start_listening() -> None:
    """Add the hook only once, because Python cannot remove it."""

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _watchers and isinstance(arguments[0], str | Path):
            _watchers[-1][os.path.abspath(arguments[0])] = None  # noqa: PTH100

    sys.addaudithook(hear)


def sample_reading(trainer: Plugin, opened: Iterable[str], began_ns: int) -> dict[str, Sample]:
    """Sample what a loop has read. A file that has changed since `began_ns` is its output, and does not count."""
    sources = _source_files(trainer)
    named = [Path(value) for value in trainer.parameters.values() if isinstance(value, str)]
    named += [file for source in sources for file in data_files(source)]  # A library may open these without Python.
    names: dict[str, None] = {}
    for file in [*named, *map(Path, opened)]:
        if len(names) < _MOST_FILES and (name := _name_of(file, trainer)) and file.stat().st_mtime_ns < began_ns:
            names[name] = None
    variables = sorted({f"${name}" for source in sources for name in _variables_read(source)})
    return sample_again(trainer, [_SAMPLE + name for name in [*sorted(names), *variables]])


def sample_again(trainer: Plugin, sample_names: Iterable[str]) -> dict[str, Sample]:
    """Sample the files and variables of a stored run as they are now. A file that is gone has no sample."""
    digests = {}
    for sample_name in sample_names:
        name = what_was_read(sample_name)
        if name.startswith("$"):
            digests[sample_name] = short_hash(os.environ.get(name[1:]))
        elif os.path.isfile(file := _home(trainer) / name) and _name_of(file, trainer):  # noqa: PTH113
            digests[sample_name] = bytes_digest(file)
    return {name: Sample(_NO_PROBE, [[int(digest[:_HASH_DIGITS], 16)]], [0]) for name, digest in digests.items()}


def what_was_read(sample_name: str) -> str:
    return sample_name.removeprefix(_SAMPLE)


def _home(trainer: Plugin) -> Path:
    """Return the folder to which the files' names are relative, so that the project may move."""
    return Path(trainer.location).expanduser().resolve().parent if trainer.is_file else Path.cwd()


def _name_of(file: Path, trainer: Plugin) -> str | None:
    """Name a file of the user's project. Code, hidden files such as caches, and installed packages have no name."""
    if not os.path.isfile(file) or file.suffix in (".py", ".pyc"):  # noqa: PTH113
        return None
    file, home = Path(os.path.abspath(file)), _home(trainer)  # noqa: PTH100
    projects = [home, Path.cwd()] if home.is_relative_to(Path.cwd()) else [home]
    inside = [file.relative_to(folder) for folder in projects if file.is_relative_to(folder) and folder.name]
    if not inside or any(part.startswith(".") for part in inside[0].parts) or not is_local("", str(file)):
        return None
    return Path(os.path.relpath(file, home)).as_posix()


def _source_files(trainer: Plugin) -> list[Path]:
    file = Path(trainer.location).expanduser().resolve()
    if not (trainer.is_file and file.is_file()):
        return []
    helpers = sorted(helper_files(file))
    return [file, *helpers] if len(helpers) <= MOST_PARSED else [file]


def _variables_read(file: Path) -> set[str]:
    """Name the environment variables that the code reads, as in os.environ["EPOCHS"], and does not set itself."""
    read: set[str] = set()
    written: set[str] = set()
    for node in syntax_nodes(file):
        if isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith("environ"):
            name, sets_it = node.slice, not isinstance(node.ctx, ast.Load)
        elif isinstance(node, ast.Call) and node.args and re.search(r"environ\.\w+$|getenv$", ast.unparse(node.func)):
            name, sets_it = node.args[0], not ast.unparse(node.func).endswith(("get", "getenv"))
        else:
            continue
        if isinstance(name, ast.Constant):
            (written if sets_it else read).add(str(name.value))
    return {name for name in read - written if not _ABOUT_THE_MACHINE.fullmatch(name)}
