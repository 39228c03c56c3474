import ast
import hashlib
import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench.errors import ModelError
from bench.plugins.calling import Bound
from bench.plugins.naming import plugin_from
from bench.plugins.user_code import code_digest, file_digest, load_callable

ON_PATH = "import os, sys\nsys.path.insert(0, os.path.join(os.path.dirname(__file__), 'src'))\n"
WAYS = {  # of reaching a helper: the main file, and the helper's path
    "plain": ("import layers\nf = lambda: layers.VALUE", "layers.py"),
    "in a function": ("def f():\n    from layers import VALUE\n    return VALUE", "layers.py"),
    "relative": ("from .layers import VALUE\nf = lambda: VALUE", "layers.py"),
    "relative in a function": ("def f():\n    from . import layers\n    return layers.VALUE", "layers.py"),
    "through another": ("import between\nf = lambda: between.VALUE", "layers.py"),
    "folder": ("from parts import layers\nf = lambda: layers.VALUE", "parts/layers.py"),
    "folder in a function": ("def f():\n    from parts import layers\n    return layers.VALUE", "parts/layers.py"),
    "package": ("import parts\nf = lambda: parts.VALUE", "parts/__init__.py"),
    "by name": ("import importlib\nm = importlib.import_module('layers')\nf = lambda: m.VALUE", "layers.py"),
    "computed": ("m = __import__(f'parts.{\"layers\"}').layers\nf = lambda: m.VALUE", "parts/layers.py"),
    "added to the path": (ON_PATH + "import layers\nf = lambda: layers.VALUE", "src/layers.py"),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)


def project(folder, way, value):
    main, helper = WAYS[way]
    for name, text in {"net.py": main, "between.py": "from layers import *", helper: f"VALUE = {value}"}.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)
        os.utime(Path(folder, name), (1e9, 1e9))
    return f"{folder}/net.py:f"


@pytest.mark.parametrize("way", WAYS)
def test_two_projects_keep_their_own_helpers(way):
    one, two = (Bound(plugin_from(project(folder, way, value)), ()) for folder, value in [("one", 1), ("two", 2)])
    assert [plugin(context=None) for plugin in (one, two, one, two)] == [1, 2, 1, 2]


@pytest.mark.parametrize("reads", ["int(os.environ['VALUE'])", "int(open('value.txt').read())"])
def test_a_helper_is_imported_again_once_a_setting_that_it_read_has_changed(reads, monkeypatch):
    spec = project("one", "plain", f"0\nimport os\nVALUE = {reads}")
    for value in (1, 20):
        monkeypatch.setenv("VALUE", str(value)) if "environ" in reads else Path("value.txt").write_text(str(value))
        assert load_callable(spec)() == value


@pytest.mark.parametrize("way", WAYS)
def test_a_helper_edited_within_the_second_is_imported_again_and_changes_the_digest(way):
    spec = project("one", way, 1)
    before = code_digest(spec), file_digest(spec)
    assert Bound(plugin_from(spec), ())(context=None) == 1
    project("one", way, 2)
    assert Bound(plugin_from(spec), ())(context=None) == 2
    assert code_digest(spec) != before[0] and file_digest(spec) == before[1]


def test_a_project_never_borrows_a_helper_that_it_lacks():
    load_callable(project("one", "plain", 1))
    spec = project("two", "plain", 2)
    Path("two/layers.py").unlink()
    with pytest.raises(ModelError, match="No module named 'layers'"):
        load_callable(spec)


def test_a_module_by_name_follows_the_current_folder(monkeypatch, tmp_path):
    digests = set()
    for value in (1, 2):
        project(tmp_path / str(value), "plain", value)
        monkeypatch.chdir(tmp_path / str(value))
        assert load_callable("net:f")() == value
        digests.add(code_digest("net:f"))
    assert len(digests) == 2


def test_a_network_and_a_loss_share_their_common_helper():
    Path("common.py").write_text("class Layer: ...")
    for folder in ("nets", "losses"):
        Path(folder).mkdir()
        Path(folder, "mine.py").write_text("from common import Layer")
    assert load_callable("nets/mine.py:Layer") is load_callable("losses/mine.py:Layer")


def test_the_callers_own_module_is_shared_until_edited_and_never_replaced(monkeypatch):
    one, two = project("one", "plain", 1), project("two", "plain", 2)
    monkeypatch.syspath_prepend(Path("one").resolve())
    monkeypatch.delitem(sys.modules, "layers", raising=False)
    mine = importlib.import_module("layers")
    mine.VALUE = 7
    assert (load_callable(one)(), load_callable(two)()) == (7, 2)
    Path("one/layers.py").write_text("VALUE = 3")
    assert load_callable(one)() == 3
    assert sys.modules.pop("layers") is mine


def test_the_digest_ignores_comments_layout_place_and_unused_files():
    digest = code_digest(project("one", "through another", 1))
    shutil.move("one", "moved")
    Path("moved/layers.py").write_text("# why\nVALUE   =   (1)\n")
    Path("moved/unused.py").write_text("A = 1")
    assert code_digest("moved/net.py:f") == digest


def test_a_file_without_helpers_has_the_digest_that_old_runs_stored():
    text = "import math, torch, bench\nfrom torch import nn\ndef f(): return 1  # one\n"
    Path("mine.py").write_text(text)
    stored = hashlib.sha256(ast.unparse(ast.parse(text)).encode()).hexdigest()
    assert code_digest("mine.py:f") == file_digest("mine.py:f") == stored
    assert {code_digest(name) for name in ("at", "timm:resnet18", "torch.nn:Identity")} == {None}


def test_digests_need_no_torch():
    script = "import sys, bench.plugins.user_code; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
