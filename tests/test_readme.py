import re
import shlex
import shutil
from importlib.resources import files
from pathlib import Path

import numpy as np

from bench.cli.main import main

ROOT = Path(__file__).parents[1]
# Appended to keep the test short and offline; a later flag wins.
SHORTER = {
    "train": "--data digits --epochs 1",
    "eval runs": "--suite fast --n 20",
    "eval model.pt": "--data noise.npz --normalize none --suite pgd",
    "sweep": "--data digits --arch small-cnn --epochs 1 --method at --suite pgd --n 20",
}


def test_the_readmes_commands_run(tmp_path, monkeypatch):
    commands = re.findall(r"^bench ([^#\n]+)", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert {command.split()[0] for command in commands} >= {"train", "eval", "sweep", "leaderboard"}
    monkeypatch.chdir(tmp_path)
    shutil.copy(files("pyautoattack") / "examples/model_test.pt", "model.pt")
    np.savez("noise.npz", x_test=np.random.default_rng(0).random((2, 3, 32, 32)), y_test=[0, 9])
    for command in commands:
        flags = next((flags for start, flags in SHORTER.items() if command.startswith(start)), "")
        assert main(shlex.split(f"{command} {flags}")) == 0, command
    assert (tmp_path / "runs/leaderboard/index.html").exists()


def test_the_manuals_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor
