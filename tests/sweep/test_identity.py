"""What makes a stored cell the one that is asked for: its code, its data and its plug-ins' parameters."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bench.errors import UsageError
from bench.sweep.sweeping import run_sweep
from tests.sweep.helpers import Notes, cells_of, contents, write_data, write_sweep

MINE = """
from torch.nn import functional as F
from helper import mixed

def loss(model, x, x_adv, y, *, share=0.5, T=1):
    return F.cross_entropy(model(mixed(x, x_adv, share)) / T, y, reduction="none")

def other(model, x, x_adv, y): ...

def attack(model, x, y, threat, *, steps=1):
    return x
"""


@pytest.fixture
def project():
    Path("project").mkdir()
    Path("project/mine.py").write_text(MINE)
    Path("project/helper.py").write_text("def mixed(a, b, share):\n    return a + share * (b - a)\n")
    write_data("project/bars.npz")
    return lambda tables, evaluation="": write_sweep("project/s.toml", "bars.npz", tables, evaluation)


def test_a_parameter_multiplies_only_the_plugins_that_have_it(project):
    line = '"method.share" = [0.1, 0.3]'
    cells = cells_of(project(f"[grid]\nmethod = ['trades', 'mine.py:loss:T=2', 'mine.py:other']\n{line}"))
    assert [(cell.training.method, cell.name) for cell in cells] == [
        ("trades", "bars-trades-msgd-l2-seed0"),
        ("project/mine.py:loss:T=2,share=0.1", "bars-loss_t2_share0.1-msgd-l2-seed0"),
        ("project/mine.py:loss:T=2,share=0.3", "bars-loss_t2_share0.3-msgd-l2-seed0"),
        ("project/mine.py:other", "bars-other-msgd-l2-seed0"),
    ]


def test_an_attacks_parameters_add_attacks_and_no_training(project):
    tables = "[grid]\ninner = 'mine.py:attack'\n'inner.steps' = 4\nattack.steps = [2, 3]"
    (cell,) = cells_of(project(tables, "attack = ['mine.py:attack', 'torchattacks:FGSM']"))
    assert cell.training.inner == "project/mine.py:attack:steps=4"
    assert cell.evaluation.attack == (*(f"project/mine.py:attack:steps={n}" for n in (2, 3)), "torchattacks:FGSM")


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ("'trades'", "the sweep has none"),
        ("'mine.py:loss'", "Did you mean share?"),
        ("['mine.py:loss', 'mine.py:other']", "Did you mean share?"),
    ],
)
def test_a_parameter_that_no_plugin_has_is_refused(methods, message, project, nothing_runs):
    with pytest.raises(UsageError, match=message):
        run_sweep(project(f"[grid]\nmethod = {methods}\n'method.shar' = [1, 2]"))


def test_a_filter_picks_a_plugin_by_its_name_with_all_its_parameters(project):
    sweep = project("[grid]\nmethod = ['at', 'mine.py:loss']\n'method.share' = [0.1, 0.3]")
    assert len(cells_of(sweep, {"method": ["mine.py:loss"]})) == 2


def test_a_path_means_the_one_beside_the_file_or_else_the_one_here(project):
    sweep, notes = project("[grid]\nextra-data = 'extra.npz'"), Notes()
    write_data("extra.npz"), write_data("bars.npz")
    (cell,) = run_sweep(sweep, dry_run=True, progress=notes).cells
    assert (cell.settings["data"], cell.settings["extra_data"]) == ("project/bars.npz", "extra.npz")
    assert "bars.npz means project/bars.npz" in notes.text


def test_a_searched_parameter_survives_a_move_but_no_edit_of_a_helper(project, performed, monkeypatch):
    sweep = project("[grid]\nmethod = 'mine.py:loss'\n[search]\nseed = 9\nmethod.share = [0.1, 0.3]")
    report = run_sweep(sweep, "project/out")
    assert not report.failed and len(performed) == 3
    shutil.copytree("project", "moved", copy_function=shutil.copy)
    monkeypatch.chdir("moved")
    assert [cell.state for cell in run_sweep("s.toml", "out").cells] == ["trained", "trained", "finished"]
    assert len(performed) == 3

    Path("helper.py").write_text("def mixed(a, b, share):\n    return a\n")
    before = contents("out")
    with pytest.raises(UsageError, match=r"the code of .*mine\.py.* has changed"):
        run_sweep("s.toml", "out", seeds=[0, 1])
    assert contents("out") == before


def test_an_edited_attack_is_run_again(project, performed):
    sweep = project("", "attack = 'mine.py:attack'")
    run_sweep(sweep), run_sweep(sweep)
    assert len(performed) == 1
    Path("project/mine.py").write_text(MINE.replace("return x", "return x + 0"))
    assert not run_sweep(sweep).failed
    assert len(performed) == 2


def test_a_changed_image_in_a_class_folder_is_noticed(performed):
    pixels = np.random.default_rng(0).integers(0, 256, (41, 8, 8, 3), dtype=np.uint8)
    for number, image in enumerate(pixels[:40]):
        path = Path("images", "test" if number < 6 else "train", "ab"[number % 2], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    sweep = write_sweep("s.toml", "images", "")
    run_sweep(sweep)
    Image.fromarray(pixels[40]).save("images/test/a/0.png")
    assert not run_sweep(sweep).failed
    assert len(list(Path("runs/s").glob("*/results/*.result.json"))) == 2
    Image.fromarray(pixels[40]).save("images/train/a/6.png")
    assert "differs from the data given now" in run_sweep(sweep).failed[0].error


def test_other_initial_weights_under_the_same_name_are_refused(data, unbroken, performed):
    first, second = unbroken.glob("*/best.safetensors")
    sweep = write_sweep("s.toml", data, "[grid]\ninit = 'start.safetensors'")
    shutil.copy(first, "start.safetensors")
    assert not run_sweep(sweep).failed
    shutil.copy(second, "start.safetensors")
    with pytest.raises(UsageError, match=r"the weights of start\.safetensors have changed"):
        run_sweep(sweep, seeds=[0, 1])
