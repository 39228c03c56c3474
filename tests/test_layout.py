import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LINKED = ("attacks", "models", "leaderboards")
# Any folder may import these modules, because they import only each other.
LEAF_NAMES = ("errors", "wording", "suites", "files", "keywords", "plugins.naming")
# Any folder may import these too. Loading them loads more than the leaves, but no torch.
SHARED_NAMES = ("records", "plugins", "figures", "methods", "row_words", "threats")


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        depth = len(path.relative_to(ROOT / folder).parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level > depth:
                yield "bench"
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("attacks", ("bench",)),
        ("models", ("bench",)),
        ("bench/opening", ("bench.training", "bench.evaluation", "bench.cli")),
        ("bench/records", ("bench", "torch")),
        ("leaderboards", ("bench", "torch")),
        ("bench/evaluation", ("bench.training", "bench.cli")),
        ("bench/training", ("bench.evaluation", "bench.cli")),
        ("bench/data", ("bench.training", "bench.evaluation", "bench.cli")),
    ],
)
def test_imports_go_one_way(folder, forbidden):
    names = set(imports(folder))
    assert names
    allowed = tuple(f"bench.{name}." for name in (*LEAF_NAMES, *SHARED_NAMES, Path(folder).name))
    assert not [name for name in names if name.startswith(forbidden) and not name.startswith(allowed)]


def test_the_modules_that_any_folder_may_import_load_nothing_else():
    modules = [f"bench.{name}" for name in LEAF_NAMES]
    script = f"import sys, {', '.join(modules)}; print(*(m for m in sys.modules if m.startswith(('bench.', 'torch'))))"
    loaded = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert sorted(loaded.split()) == sorted([*modules, "bench.plugins"])


def test_the_wheel_holds_everything_under_one_name(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "__pycache__"))
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", tmp_path, source], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info" not in name}
    files = [path.relative_to(source) for top in ("bench", *LINKED) for path in (source / top).rglob("*.*")]
    measured = ("leaderboards/measured/", "leaderboards/gpu/")
    shipped = [path for path in files if path.suffix != ".md" and not path.as_posix().startswith(measured)]
    assert packed == {f"bench/{path.as_posix().removeprefix('bench/')}" for path in shipped}
