import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import bench
from bench.cli.main import main


@pytest.mark.parametrize("command", ["", "demo", "train", "eval", "sweep", "status", "compare", "leaderboard", "speed"])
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


@pytest.mark.parametrize(("words", "status"), [("leaderboard RESULTS --json", 0), ("leaderboard missing", 2)])
def test_a_closed_output_pipe_changes_no_exit_status(words, status, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    results = str(Path(__file__).parent / "formats/1/finished")
    command = [sys.executable, "-m", "bench", *(word.replace("RESULTS", results) for word in words.split())]
    assert subprocess.run([*command, "--out", tmp_path], stdout=writing, stderr=writing).returncode == status
    os.close(writing)


def test_the_docs_list_the_public_api():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| `bench\.(\w+)", page, re.MULTILINE)) == sorted(bench.__all__)
    assert all(callable(getattr(bench, name)) for name in bench.__all__)
