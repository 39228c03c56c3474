import builtins
import itertools
import types

import pytest

import bench
from bench import progress_display
from tests.training.helpers import QUICK


def train(folder, **given):
    return bench.train(folder, **QUICK, arch="fc-a", **given)


def test_a_call_is_silent_unless_it_is_asked_for_progress(tmp_path, capsys, no_plots):
    train(tmp_path / "silent")
    assert capsys.readouterr() == ("", "")
    train(tmp_path / "shown", progress=True)
    printed = capsys.readouterr()
    assert "epoch 2/2" in printed.err and not printed.out
    with pytest.raises(bench.UsageError, match="True or False"):
        train(tmp_path / "other", progress="bars")


def test_a_notebook_gets_a_count_that_the_next_line_overwrites(tmp_path, capsys, no_plots, monkeypatch):
    shell = type("ZMQInteractiveShell", (), {})  # Jupyter's kernel is known by this name.
    monkeypatch.setattr(builtins, "get_ipython", shell, raising=False)
    monkeypatch.setattr(progress_display, "time", types.SimpleNamespace(monotonic=itertools.count().__next__))
    train(tmp_path, progress=True)
    printed = capsys.readouterr().out
    assert "\rtrain: 2 of 6, about 0:00:04 left" in printed and "\x1b" not in printed
    left_on_screen = [line.rpartition("\r")[2] for line in printed.split("\n")]
    assert [line[:9] for line in left_on_screen[-4:]] == ["Training ", "epoch 1/2", "epoch 2/2", ""]
