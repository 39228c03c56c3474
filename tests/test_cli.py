import re
import subprocess
import sys
from pathlib import Path

import pytest

import bench
from bench.cli.main import main


@pytest.mark.parametrize("command", ["", "demo", "train", "eval", "sweep", "leaderboard", "speed"])
def test_help_loads_nothing_heavy(command):
    words = [sys.executable, "-X", "importtime", "-m", "bench", *command.split(), "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert f"usage: bench {command}" in done.stdout
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in loaded
    assert not loaded & {"torch", "numpy", "matplotlib", "scipy"}


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("evaluate model.pt", "eval"),
        ("train --epoch 3", "--epochs"),
        ("train --method trade", "trades"),
        ("eval", "required"),
        ("speed --only pgd", "pgd20"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(words, hint, capsys):
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert hint in line


def test_the_docs_list_the_public_api():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| `bench\.(\w+)", page, re.MULTILINE)) == sorted(bench.__all__)
    assert all(callable(getattr(bench, name)) for name in bench.__all__)
