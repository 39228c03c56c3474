import inspect
from dataclasses import fields

import pytest

import bench
from bench.cli.main import read_command
from bench.evaluation.settings import EvalSettings


def keywords(function):
    return set(inspect.signature(function).parameters) - {"given", "keywords", "overrides", "progress"}


def flags(command):
    return set(vars(read_command(command.split()))) - {"command", "help_all", "json"}


@pytest.mark.parametrize(
    ("name", "command", "only_in_python", "only_as_flags"),
    [
        ("train", "train", set(), set()),
        ("evaluate_checkpoint", "eval", {"source"}, {"checkpoint"}),
        ("evaluate_all", "eval", {"sources"}, {"checkpoint"}),
        ("versus", "versus at trades", set(), {"dry_run"}),
        ("run_sweep", "sweep demo", {"source"}, {"sweep"}),
    ],
)
def test_a_functions_keywords_are_its_commands_flags(name, command, only_in_python, only_as_flags):
    """If this fails, write the new setting into bench/keywords.py."""
    assert keywords(getattr(bench, name)) - only_in_python == flags(command) - only_as_flags


def test_evaluate_offers_every_keyword_that_needs_no_file():
    from bench.evaluation.flow import _SETTINGS_FOR_FILES

    settings = {field.name for field in fields(EvalSettings)}
    assert keywords(bench.evaluate) & settings == settings - set(_SETTINGS_FOR_FILES)
    assert keywords(bench.evaluate) - settings == {"model", "x", "y", "name"}


def test_dir_lists_the_public_names_and_nothing_else():
    assert set(dir(bench)) == {*bench.__all__, "__version__"}
