"""Every command in the README, the manual and --help is checked as it is written, and then run with less work.

A command that reads a new kind of file needs a maker in `stand_ins.py`.
"""

import ast
import glob
import inspect
import re

import pytest

import bench
from bench.cli.main import main, read_command
from tests.manual import stand_ins
from tests.manual.pages import PAGES, ROOT, all_commands, blocks, commands_in
from tests.sweep.helpers import run_in_this_process

COMMANDS = all_commands()
# These need a hub, a cluster or an idle machine, or cannot be made smaller. Tests of their own run them.
CANNOT_RUN = re.compile(r"^speed|^demo|\b(hf|timm|robustbench):|--slurm")
# These flags come last, and so replace the command's own. The data keeps its size.
LESS_WORK = {
    "train": "--epochs 1 --train-size 32 --val-size 8 --steps 1 --plain",
    "eval": "--n 4 --plain",
    "versus": "--epochs 1 --train-size 32 --val-size 8 --steps 1 --n 4 --max-seeds 3 --trials 1 --plain",
    "sweep": "--data digits --epochs 1 --n 4 --seeds 0 --trials 1 --plain",
}
# These flags come first, and so apply where the command does not choose.
CHEAP_DEFAULTS = {
    "train": "--arch fc-a",
    "eval": "--suite pgd",
    "versus": "--arch fc-a --suite pgd",
    "sweep": "--arch fc-a --suite pgd",
}


def with_less_work(words):
    name, *rest = words
    flags = LESS_WORK.get(name, "").split()
    if "deep" in rest:
        flags += ["--deep-budget", "200"]
    if name == "sweep":
        # A built-in sweep has dozens of rows, and may hold out many images for validation.
        flags += ["--train-size", "32"] if rest[0].endswith(".toml") else ["--method", "at"]
    return [name, *CHEAP_DEFAULTS.get(name, "").split(), *rest, *flags]


def as_a_shell_would_pass(command):
    patterns = [word for word in command.line.split() if "*" in word and word[0] not in "'\""]
    matches = {pattern: sorted(glob.glob(pattern)) for pattern in patterns}  # noqa: PTH207
    return [path for word in command.words for path in matches.get(word) or [word]]


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("stand-ins")


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda host, *_, **__: pytest.fail(f"{host} needs a stand-in."))
    monkeypatch.setattr("torchvision.datasets.CIFAR10", stand_ins.torchvision_cifar10)
    monkeypatch.setattr("torchvision.datasets.CIFAR100", stand_ins.torchvision_cifar100)
    run_in_this_process(monkeypatch)  # A worker process would see neither of these.


@pytest.mark.parametrize("command", COMMANDS, ids=str)
def test_a_command_works(command, store, offline, no_plots, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    stand_ins.provide(command, store)
    words = as_a_shell_would_pass(command)
    assert read_command(words).command == words[0]
    if CANNOT_RUN.search(command.line):
        return
    status = 1 if "--check" in words else 0  # Pages that were never written are stale.
    assert main(with_less_work(words)) == status, capsys.readouterr().err


def test_commands_are_found_however_a_page_shows_them():
    page = (
        "```sh\nmake demo\nbench train \\\n  --epochs 1  # a remark\n```\n"
        "    bench status runs/mine      a remark\n\n    torchrun --nproc-per-node 4 -m -- bench eval runs/a\n"
        "bench reads tables. Run `bench sweep mine.toml`, but not `bench eval FOLDER` or `bench compare --json`."
    )
    assert commands_in(page) == ["train --epochs 1", "status runs/mine", "eval runs/a", "sweep mine.toml"]
    assert {command.words[0] for command in COMMANDS if command.page} >= {*LESS_WORK, "compare", "leaderboard"}


def test_the_manuals_python_uses_public_names_and_their_keywords():
    nodes = [node for page in PAGES for block in blocks(page, "python") for node in ast.walk(ast.parse(block))]
    calls = [
        node for node in nodes if isinstance(node, ast.Call) and re.fullmatch(r"bench\.\w+", ast.unparse(node.func))
    ]
    assert calls
    for call in calls:
        keywords = {keyword.arg for keyword in call.keywords if keyword.arg}
        assert keywords <= set(inspect.signature(getattr(bench, call.func.attr)).parameters), ast.unparse(call)


def test_the_manuals_links_lead_somewhere():
    for page in [ROOT / "CHANGELOG.md", *PAGES]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor
