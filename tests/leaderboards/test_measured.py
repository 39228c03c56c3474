"""Our own boards, as a reader finds them."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

import bench
from bench.records.run import Invocation
from tests.leaderboards.synthetic import result, save, training

BOARDS = sorted((Path(__file__).parents[2] / "leaderboards/measured").iterdir())


def models(summary):
    return [model for board in summary["boards"] for row in board["rows"] for model in row["models"]]


@pytest.mark.parametrize("folder", BOARDS, ids=lambda folder: folder.name)
def test_the_commands_read_no_file_of_ours(folder):
    for model in models(json.loads((folder / "leaderboard/leaderboard.json").read_bytes())):
        words = shlex.split(model["train_command"])
        assert (model["needs"], words[words.index("--data") + 1]) == ([], "cifar10")
        assert {shlex.split(line)[2] for line in model["eval_commands"]} == {words[words.index("--out") + 1]}


@pytest.mark.parametrize(
    ("file", "has_the_test_set", "named"),
    [("CIFAR-10.pt", True, "cifar10"), ("poisoned.npz", True, "poisoned.npz"), ("cifar10.npz", False, "cifar10.npz")],
)
def test_a_file_counts_as_a_public_data_set_by_its_name_and_its_test_images(tmp_path, file, has_the_test_set, named):
    made = result(run=replace(training(), invocation=Invocation({"data": file}, [file])))
    if has_the_test_set:
        (ours, *_) = json.loads((BOARDS[0] / "leaderboard/leaderboard.json").read_bytes())["boards"]
        made = replace(made, data=replace(made.data, sha256=ours["data_sha256"]))
    (model,) = models(bench.leaderboard([save(tmp_path, made)]).to_dict())
    assert f"--data {named} " in model["train_command"]
    assert model["needs"] == ([file] if named == file else [])
