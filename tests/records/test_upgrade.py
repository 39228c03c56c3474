"""Runs that release 0.1.0 stored, with a user's code and absolute paths. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import bench
from bench.plugins.naming import Plugin

STORED = Path(__file__).parents[1] / "formats" / "0.1.0"
OWN = {
    "data": "d.npz",
    "arch": "net.py:make",
    "method": "mine.py:loss",
    "steps": 1,
    "batch_size": 32,
    "schedule": "constant",
}


@pytest.fixture(autouse=True)
def stored(project):
    shutil.copytree(STORED, project, dirs_exist_ok=True)


def leaks(folder):
    return [file.name for file in Path(folder).rglob("*") if file.is_file() and b"/home/" in file.read_bytes()]


def test_it_needs_consent_once_and_then_evaluates_as_it_did():
    (path,) = Path("runs/own/results").iterdir()
    with pytest.raises(bench.UsageError, match="--trust-code"):
        bench.evaluate_checkpoint("runs/own", suite="pgd")
    for given in ({"trust_code": True}, {}):
        now = bench.evaluate_checkpoint("runs/own", "out", suite="pgd", **given)
        assert now.outcomes["clean"] == json.loads(path.read_bytes())["outcomes"]["clean"]
    assert not leaks("out")


def test_its_result_shares_a_row_with_a_new_seed_and_leaks_nothing():
    bench.train("runs/new", **OWN, epochs=2, seed=1)
    bench.evaluate_checkpoint("runs/new", suite="pgd", attack="mine.py:attack")
    (board,) = bench.leaderboard(["runs"], "site").to_dict()["boards"]
    ((old, new),) = [row["models"] for row in board["rows"]]
    assert set(old["needs"]) == set(new["needs"]) == {"d.npz", "net.py", "mine.py"}
    assert leaks("runs/own") and not leaks("site")


def test_it_goes_on_for_longer_and_then_holds_no_absolute_path():
    before = Path("runs/own/history.jsonl").read_text()
    assert len(bench.train("runs/own", **OWN, epochs=3).history) == 3
    assert Path("runs/own/history.jsonl").read_text().startswith(before)
    assert not {"config.json", "last.safetensors"} & set(leaks("runs/own"))


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("ft", {"method": "ft", "arch": "fc-a", "data": "big.npz", "steps": 1}),
        ("preset", {"preset": "ft/fc-a/convex", "data": "digits", "train_size": 100}),
    ],
)
def test_the_same_command_resumes_with_the_defaults_that_it_began_with(name, given):
    digits = load_digits()
    big = np.kron(digits.images, np.ones((4, 4)))[:100, 2:30, 2:30] * 15
    np.savez("big.npz", x_train=big.astype("uint8"), y_train=digits.target[:100])
    whole = [json.loads(line)["loss"] for line in Path("runs", name, "whole.jsonl").read_text().splitlines()]
    history = bench.train(f"runs/{name}", **given, epochs=2).history
    assert [entry["loss"] for entry in history] == pytest.approx(whole, rel=1e-3)


def test_a_passed_function_that_an_older_release_hashed_gets_a_way_to_go_on():
    def loss(model, x, x_adv, y):
        return torch.nn.functional.cross_entropy(model(x_adv), y, reduction="none")

    with pytest.raises(bench.UsageError, match=r"passed from Python.*--init \S*last\.safetensors"):
        bench.train("runs/own", **OWN | {"method": Plugin("mine.py", "loss", {}, loss)}, epochs=3)
