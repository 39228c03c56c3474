"""Outside models as the seeds of a row, and a result that was made in memory."""

import base64
import re
from pathlib import Path

import pytest
import torch

import bench
from bench.evaluation.seed_files import rows_of
from bench.records.store import read_results
from tests.evaluation.specimens import examples, linear


@pytest.mark.parametrize(
    ("files", "rows"),
    [
        ("at/a at/b trades/a trades/b", "at at trades trades"),
        ("at/seed0_epoch9 at/seed1_epoch7 trades/seed0_epoch8", "at at trades"),
        ("at/run1_best at/run2_best trades/run1_best", "at at trades"),
        ("at/model trades/model", "at trades"),
        ("l2/at/0 l2/at/1 linf/at/0", "l2/at l2/at linf/at"),
        ("trades/seed0 trades/seed1", "trades trades"),
        ("at_seed0 at_seed1 trades_seed0 trades_seed1 mart", "at at trades trades -"),
        ("at/seed0/model at/seed1/model trades/seed0/model trades/seed1/model", "at at trades trades"),
        ("seed0/at seed0/trades seed1/at seed1/trades", "at trades at trades"),
        ("at trades", "- -"),
        ("one/resnet other/vit", "- -"),
        ("at/best at/last trades/epoch10 trades/epoch20", "- - - -"),
        ("at/seed0_best at/seed0_last at/seed1_best trades/a", "at/best - at/best trades"),
    ],
)
def test_paths_say_which_files_are_seeds(tmp_path, files, rows):
    paths = [tmp_path / f"{file}.pt" for file in files.split()]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert [rows_of(paths).get(path, "-") for path in paths] == rows.split()


def test_each_folder_is_a_row_and_naming_a_row_corrects_it(files, bench_eval):
    checkpoints = [Path("ck", folder, f"seed{seed}.pt") for folder in ("at", "trades") for seed in (0, 1)]
    for number, path in enumerate(checkpoints):
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({key: (1 + number) * value for key, value in files.model.state_dict().items()}, path)
    flags = [*files.words[1:], "--suite", "pgd"]

    def stored_rows():
        return sorted(result.row for result in read_results([Path("runs")]))

    assert "The row trades has 2 seeds" in bench_eval(*checkpoints, *flags).err
    assert stored_rows() == ["at", "at", "trades", "trades"]
    assert "--row mine" in bench_eval(checkpoints[0], *flags, "--row", "mine", "--json").json["command"]
    assert bench_eval(checkpoints[0], *flags, "--json").json["row"] == "mine"
    assert stored_rows() == ["at", "mine", "trades", "trades"]


def test_a_result_made_in_memory_is_saved_once_for_a_leaderboard(tmp_path):
    x, y = examples(linear())
    results = [bench.evaluate(linear(seed=seed), x, y, suite="pgd", eps=0.05, row="mine") for seed in (0, 1, 0)]
    files = [result.save(tmp_path) for result in results]
    assert files[0] == files[2] != files[1]
    assert {(result.row, result.model.sha256) for result in read_results([tmp_path])} == {
        ("mine", result.model.sha256) for result in results
    }


def test_a_notebook_shows_a_table_and_a_plot_in_which_names_stay_text():
    x, y = examples(linear())
    result = bench.evaluate(linear(), x, y, suite="pgd", eps=0.05, name="<script>$\\bad$")
    html = result._repr_html_()
    assert "<script>" not in html and "&lt;script&gt;$\\bad$" in html
    assert f"<th>Best known</th><td>{result.accuracy['best_known']:.2f}</td>" in html
    assert base64.b64decode(re.search('base64,(.*?)"', html)[1]).startswith(b"\x89PNG")
