from pathlib import Path

import pytest

from bench.errors import UsageError
from bench.sweep.cell_maker import MOST_CELLS
from bench.sweep.sweeping import run_sweep
from tests.sweep.helpers import cells_of, grid_of

CLEAN = """\
# ℓ∞, two methods
[train]
norm = "linf"
eps = "4/255"
batch-size = 64

[grid]
method = ["at", "trades"]
seed = [0, 1]

[eval]
suite = "pgd"
"""


def written(content):
    path = Path("mine.toml")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def names(content, only=None, **overrides):
    return [cell.name for cell in cells_of(written(content), only, **overrides)]


def test_a_grid_is_every_combination_with_the_seeds_varying_slowest():
    cells = cells_of(written(CLEAN))
    assert [cell.name for cell in cells] == [
        "digits-at-msgd-linf-seed0",
        "digits-trades-msgd-linf-seed0",
        "digits-at-msgd-linf-seed1",
        "digits-trades-msgd-linf-seed1",
    ]
    assert {(c.training.eps, c.training.batch_size, c.evaluation.suite) for c in cells} == {(4 / 255, 64, "pgd")}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("batch-size", "Batch_Size").replace("[grid]", "[Grid]").replace("trades", "TRADES"),
        CLEAN.replace('"linf"', '"Inf"').replace('"at"', '"vanilla"').replace("seed", "seeds"),
        CLEAN.replace("64", '"64"').replace("[0, 1]", "[0, 1, 0]"),
    ],
    ids=["windows", "letter case", "aliases", "quoted number and repeated seed"],
)
def test_other_spellings_give_the_same_cells(content):
    assert cells_of(written(content)) == cells_of(written(CLEAN))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[trian]\nepochs = 1", "Did you mean train?"),
        ("[train]\nepoch = 1", "Did you mean epochs?"),
        ("[grid]\nmethod = ['at', 'trads']", "Did you mean trades?"),
        ("[train]\n[eval]\nsuite = 'standart'", "Did you mean standard?"),
        ("[train]\neps = 8/255", 'eps = "8/255"'),
        ("[train]\nnorm = 'linf'\n[eval]\neps = 8", "did you mean 8/255?"),
        ("epochs = 3\n[grid]", "under the heading [train]"),
        ("[train]\nsuite = 'pgd'", "under [eval]"),
        ("[train]\nworkers = 2", "above the first heading"),
        ("workers = 0\n[train]", "--workers cannot be 0"),
        ("[train]\nlr = [0.1, 0.2]", "A list belongs under [grid]"),
        ("[grid]\nseeds = 3", "a count or one seed"),
        ("[grid]\nlr = []", "empty list"),
        ("[grid]\ndevice = ['cpu', 'cuda']", "belongs under [train]"),
        ("[search]\nseed = [0, 1]", "luckiest seed"),
        ("[grid]\nseed = [0, 1]\n[search]\nseed = 1\nlr = [1, 2]", "Seed 1 is both tuned on and reported"),
        ("[search]\nlr = [1, 2]\n[search.recipe]\nepochs = 1", "needs a seed to tune on"),
        ("[search]\nseed = 9\nepochs = [1, 2]\n[search.recipe]\nepochs = 1", "both [search] and [search.recipe]"),
        ("[search]\nseed = 9\nalpha = [1, 2]\nrecipe.outer = 'msgd'\n[grid]\nouter = 'engm'", "no difference"),
        ("[search]\nlr = '1:0.1'", "the lower one first"),
        ("[search]\nlr = ['0.1:1', 2]", "either a list of values or one range"),
        ("[search]\nmomentum = '0.5:2'", "--momentum cannot be 2"),
        ("[train]\n[eval]\ntrust-code = true", "only you can give that consent"),
        ("[grid]\ntrust_code = [true]", "only you can give that consent"),
        ("[train]\n[names]\nmart = 'MART'", "describes none of its rows"),
        ("planned = [['at', 'mart']]\n[versus]\n[search.rows.muon]\nlr = [1, 2]", "describes none of its rows"),
        ("[grid]\nmethod = 'a.py:loss'\nmethod.share = [1]", 'as in "method.share" = 0.3'),
        ("[search]\ntrials = 0\nlr = [1, 2]", "trials under [search] cannot be 0"),
        ("[search]\ntrails = 3", "Did you mean trials?"),
        ("[search.rows.engn]\nlr = [1, 2]", "describes none of its rows: at + msgd"),
        ("[search]\nattack.steps = [1, 2]", "List it under [grid]"),
        ("baseline = 'trades'\n[train]", "describes none of its rows"),
        ("[train]\nbaseline = 'at'", "above the first heading"),
        ("[grid]\nlr = [1]\n[search]\nlr = [2]", "both [grid] and [search]"),
        ("[train]\n[eval]\nsave-adversarial = 'a.npz'", "the same save_adversarial file"),
        ("[train]\nbatch-size = 2\nbatch_size = 4", "given twice"),
        ("planned = ['at', 'trades']\n[train]", "rows with their baselines"),
        ("planned = [['at', 'trades']]\n[train]", "describes none of its rows"),
        ("[versus]\ngap = 2", "needs its pairs"),
        ("planned = [['at', 'trades']]\n[versus]\ngaps = 2", "Did you mean gap?"),
        ("", "nothing to run"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(content, message, nothing_runs):
    with pytest.raises(UsageError) as refusal:
        run_sweep(written(content))
    assert message in str(refusal.value)
    assert not Path("runs").exists()


@pytest.mark.parametrize(("typed", "meant"), [("engm-l3", "engm-l2"), ("mnie.toml", "mine.toml")])
def test_a_misspelled_preset_or_file_gets_a_suggestion(typed, meant):
    written(CLEAN)
    with pytest.raises(UsageError, match=f"Did you mean {meant}"):
        run_sweep(typed)


def test_the_limit_admits_a_grid_of_its_size_and_no_larger():
    assert len(names("[grid]", seeds=range(MOST_CELLS))) == MOST_CELLS
    with pytest.raises(UsageError, match="makes 2,001 cells, and a sweep holds at most 2,000"):
        names("[grid]", seeds=range(MOST_CELLS + 1))


def test_a_huge_grid_is_refused_without_being_listed():
    axes = "\n".join(f"{name} = {list(range(1, 101))}" for name in ("seed", "epochs", "steps", "lr", "batch-size"))
    with pytest.raises(UsageError, match="10,000,000,000 cells"):
        names(f"[grid]\n{axes}")


def test_a_setting_that_a_cell_does_not_read_does_not_multiply_it():
    assert names("[grid]\nouter = ['msgd', 'engm']\nalpha = [1, 2.5]") == [
        "digits-at-msgd-l2-seed0",
        "digits-at-engm-l2-alpha1-seed0",
        "digits-at-engm-l2-alpha2.5-seed0",
    ]


def test_autoattack_can_be_kept_to_some_seeds():
    cells = cells_of(written("[grid]\nseed = [0, 1]\n[eval]\nsuite = 'all'\nautoattack-seeds = [1]"))
    assert [cell.evaluation.suite for cell in cells] == ["fast", "all"]


def test_several_grids_are_joined():
    content = "[[grid]]\nmethod = ['at', 'mart']\n[[grid]]\nmethod = 'at'\nnorm = ['l2', 'linf']"
    assert names(content) == ["digits-at-msgd-l2-seed0", "digits-mart-msgd-l2-seed0", "digits-at-msgd-linf-seed0"]


def test_cells_with_one_name_get_different_folders():
    assert len(set(names("[grid]\ndata = ['a/x.npz', 'b/x.npz']"))) == 2


def test_filters_keep_a_part_of_the_grid():
    assert names(CLEAN, {"method": ["TRADES"]}, seeds=[7]) == ["digits-trades-msgd-linf-seed7"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"method": "mart"}, "have at, trades: no mart"),
        ({"method": []}, "leaves no cells"),
        ({"epoch": 3}, "Did you mean epochs"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(given, message, nothing_runs):
    with pytest.raises(UsageError, match=message):
        run_sweep(written(CLEAN), **given)


def test_every_row_is_planned_against_the_baseline_unless_the_file_plans():
    grid = "[grid]\nmethod = ['at', 'trades', 'mart']\nnorm = ['l2', 'linf']\nseed = [0, 1, 2, 3]"
    study = grid_of(written(f"baseline = 'at'\n{grid}")).study()
    assert [(len(study.runs[row]), control) for row, control in study.planned] == [(8, "at")] * 2
    assert study.looks == [4]
    assert grid_of(written(f"planned = [['mart', 'trades']]\n{grid}")).study().planned == [("mart", "trades")]
    assert grid_of(written(grid)).study().planned == []
