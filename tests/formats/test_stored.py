"""Files as a release stored them. Never regenerate these: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest

import bench

STORED = Path(__file__).parent / "1"
SETTINGS = {"arch": "fc-a", "method": "trades", "outer": "engm", "epochs": 3, "train_size": 400, "device": "cpu"}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def test_a_result_opens_whole_and_ranks(stored):
    (path,) = stored.glob("finished/results/*.result.json")
    content = json.loads(path.read_bytes())
    assert content.items() <= bench.Result.from_dict(content).to_dict().items()
    assert len(bench.leaderboard([stored]).to_dict()["boards"]) == 1


def test_a_finished_run_evaluates_as_it_did(stored):
    (path,) = stored.glob("finished/results/*.result.json")
    before = json.loads(path.read_bytes())
    now = bench.evaluate_checkpoint(stored / "finished", suite="pgd", n=50)
    assert (now.outcomes["clean"], now.training.history) == (before["outcomes"]["clean"], before["training"]["history"])


def test_an_interrupted_run_resumes_to_the_finished_one(stored):
    expected = [json.loads(line) for line in (stored / "finished/history.jsonl").read_text().splitlines()]
    (first,) = [json.loads(line) for line in (stored / "interrupted/history.jsonl").read_text().splitlines()]
    history = bench.train(stored / "interrupted", **SETTINGS).history
    assert history[0]["seconds"] == first["seconds"]
    assert [entry["loss"] for entry in history] == pytest.approx([entry["loss"] for entry in expected], rel=1e-3)
