from pathlib import Path

import pytest

import bench
from bench.records.paths import file_name, portable, with_paths, without_folders

MINE = """
import torch
def loss(model, x, x_adv, y, file=None): return torch.nn.functional.cross_entropy(model(x_adv), y, reduction="none")
def attack(model, x, y, threat, file=None): return x
"""


@pytest.mark.parametrize("inside", [True, False])
def test_nothing_that_is_stored_or_published_holds_an_absolute_path(inside, project, tmp_path, monkeypatch):
    Path("mine.py").write_text(MINE)
    monkeypatch.chdir(project if inside else tmp_path)
    given = {"data": project / "d.npz", "arch": f"{project}/net.py:make", "epochs": 1, "steps": 1, "data_dir": project}
    first = bench.train(project / "runs/a", **given, method=f"{project}/mine.py:loss:file={project}/d.npz").folder
    second = bench.train(project / "runs/b", **given, init=first).folder
    attacks = [f"transfer:{first}", f"{project}/mine.py:attack:file={project}/d.npz"]
    bench.evaluate_all([first, second], suite="pgd", attack=attacks)
    bench.evaluate_checkpoint(first / "last.safetensors", project / "runs/c", data=project / "d.npz", eps=0)
    bench.leaderboard([project / "runs"], project / "runs/site")
    files = [file for file in (project / "runs").rglob("*") if file.is_file()]
    assert len(list((project / "runs").rglob("*.result.json"))) == 3
    assert [file for file in files if b"jane" in file.read_bytes() or tmp_path.name.encode() in file.read_bytes()] == []


def test_paths_are_kept_relative_to_the_project_or_the_run(project):
    assert [portable(str(path)) for path in (project / "a/b.npz", "/elsewhere/b.npz", "../a/b.npz")] == [
        "a/b.npz",
        "b.npz",
        "../a/b.npz",
    ]
    assert portable("/scratch/work/nets/net.py", Path("/scratch/work/run")) == "nets/net.py"
    assert portable("../../jane/data/b.npz") == "b.npz"


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ("C:\\Users\\Jane Doe\\d.npz", "d.npz"),
        ("transfer:/home/jane/run", "transfer:run"),
        ("/home/jane/mine.py:loss:radius=0.5,file='/home/jane/w.npy'", "mine.py:loss:file=w.npy,radius=0.5"),
        *((same, same) for same in ("8/255", "0.5/0.5", "hf:microsoft/resnet-50", "data/d.npz")),
    ],
)
def test_only_absolute_paths_are_cut(value, stored):
    assert with_paths({"key": [value]}, file_name) == {"key": [stored]}


def test_messages_lose_their_folders_and_nothing_else():
    text = "At 8/255 and ℓ2/ℓ∞, see https://a.org/b/c: {}net.py failed on '{}d.npz'."
    assert without_folders(text.format("/home/jane/", "/home/Jane Doe/")) == text.format("", "")


def test_a_path_with_spaces_loses_its_folders_too(tmp_path, monkeypatch):
    (folder := tmp_path / "Jane van Doe" / "my work").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(folder.parent))
    text = "{0}mine.py:4: careful at 8/255, in {0}runs or\n{0}d.npz and/or {1}x.py"
    assert without_folders(text.format(f"{folder}/", "C:\\Users\\Jo Doe\\code\\")) == text.format("", "")
    assert without_folders(f"There is no run in {folder.parent}.") == "There is no run in ~."
    assert portable(str(folder.parent)) == "~"
