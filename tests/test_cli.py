import json
import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import bench
from bench.cli.help import GUIDES
from bench.cli.main import main
from bench.settings import flag
from bench.training.settings import TrainSettings

# Each command is given with a word that its one line of refusal must hold.
TYPOS = {
    "train --norm l7": "l2",
    "train --method tardes": "trades",
    "train --epochs x": "whole number",
    "train --norm l2,linf --eps 0.5,x": "--eps",
    "train --preset rapid --augment crop --augment filp": "flip",
    "train --lr -1e-3": "above 0",
    "train --preset rapd": "rapid",
    "train --data cifra10": "cifar10",
    "train --arch resnet-18": "resnet18",
    "train --config missing.toml": "missing.toml",
    "eval model.pt --norm l7": "l2",
    "eval model.pt --eps 8/x": "--eps",
    "eval model.pt --suite fsat": "fast",
    "eval modle.pt": "modle.pt",
    "eval model.pt --attack mien.py:attack": "mien.py",
    "versus at mien.py:loss": "mien.py",
    "versus at tardes": "trades",
    "versus at 'at lr=x'": "--lr",
    "versus at trades --tune lr=0.1,x": "--lr",
    "versus at trades --max-seeds x": "--max-seeds",
    "versus at trades --norm l7": "l2",
    "sweep engm-l3": "engm-l2",
    "sweep demo --method tardes": "trades",
    "sweep demo --seeds 0,x": "--seed",
    "sweep demo --epochs x": "--epochs",
    "sweep demo --workers x": "--workers",
    "demo --device gpu": "cuda",
    "speed --only pgd": "pgd20",
}


def run_in_a_fresh_python(commands):
    """Return each command's exit status, what was printed as errors, and the modules that all of them loaded."""
    script = """
import json, shlex, sys
from bench.cli.main import main
statuses = []
for command in sys.argv[1:]:
    try:
        statuses.append(main(shlex.split(command)))
    except SystemExit as stop:
        statuses.append(stop.code)
print(json.dumps([statuses, list(sys.modules)]))
"""
    done = subprocess.run([sys.executable, "-c", script, *commands], capture_output=True, text=True, check=True)
    statuses, loaded = json.loads(done.stdout.splitlines()[-1])
    assert "argparse" in loaded
    return statuses, done.stderr.splitlines(), set(loaded)


def help_of(words, capsys):
    with pytest.raises(SystemExit):
        main(words.split())
    return capsys.readouterr().out


def test_help_loads_nothing_heavy():
    statuses, _, loaded = run_in_a_fresh_python([f"{command} --help" for command in GUIDES])
    assert set(statuses) == {0}
    assert not loaded & {"torch", "matplotlib", "scipy"}


def test_a_mistyped_value_is_refused_before_torch_is_imported():
    statuses, lines, loaded = run_in_a_fresh_python(TYPOS)
    assert set(statuses) == {2}
    for (command, hint), line in zip(TYPOS.items(), lines, strict=True):
        assert hint in line, command
    assert "torch" not in loaded


def test_help_is_short_and_help_all_is_whole(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    commands = re.findall(r"^    (\w+)", help_of("--help", capsys), re.MULTILINE)
    assert sorted(commands) == sorted(filter(None, GUIDES))
    for command in commands:
        short, whole = help_of(f"{command} --help", capsys), help_of(f"{command} --help-all", capsys)
        assert f"examples:\n  # {next(iter(GUIDES[command].examples))}\n  bench {command}" in short
        assert len(short.splitlines()) <= 55 and "--help-all" in short, command
        assert "--json" in whole and not re.search(r"^  --[\w-]+ \S*\bX\b", whole, re.MULTILINE), command
    whole = help_of("train --help-all", capsys)
    assert all(flag(field.name) in whole for field in fields(TrainSettings))
    assert "--nft-filters N " in whole and "--nft-filters" not in help_of("train --help", capsys)


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("evaluate model.pt", "eval"),
        ("train --epoch 3", "--epochs"),
        ("eval", "required"),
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
