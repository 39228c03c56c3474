"""What holds for figures in general, and what the user is told of the time that they and the attacks take."""

import subprocess
import sys
from contextlib import contextmanager
from dataclasses import fields

import bench
from bench.evaluation import forecast
from bench.evaluation.figures import FIGURES
from bench.progress import Progress
from tests.evaluation.specimens import EPS, Around, examples, linear


def test_each_figure_has_its_field_and_its_flags_load_without_torch():
    assert {figure.result_field for figure in FIGURES} <= {field.name for field in fields(bench.Result)}
    script = "import sys, bench.evaluation.settings; sys.exit(bool({'torch', 'matplotlib'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


class Watching(Progress):
    def __init__(self):
        self.notes, self.advanced = [], {}

    def note(self, message):
        self.notes.append(message)

    @contextmanager
    def task(self, label, total, done=0):
        yield self.advanced.setdefault(label, []).append


def test_a_forecast_includes_the_checks_which_show_progress_and_it_is_corrected(monkeypatch):
    monkeypatch.setattr(forecast, "_SECONDS_WORTH_A_FORECAST", 0)
    monkeypatch.setattr(forecast, "_SECONDS_WORTH_A_CORRECTION", 1e-9)
    x, y = examples(linear())

    def watched(model):
        bench.evaluate(model, x, y, norm="linf", eps=EPS["linf"], suite="fast", progress=(progress := Watching()))
        return progress

    sound, rounded = watched(linear()), watched(Around(linear(), before=lambda x: (255 * x).round() / 255))
    assert "PGD-20" in sound.notes[0] and "checks" not in sound.notes[0]
    assert "the checks for masked gradients" in rounded.notes[0]
    assert [note.split()[0] for note in rounded.notes] == ["If", "pgd20:", "At", "fast:"]
    assert len(rounded.advanced["trying surrogates, in passes"]) > 10
    # All the examples are in one batch, and yet it shows progress.
    assert len(sound.advanced["pgd20"]) > 5 and sum(sound.advanced["pgd20"]) == len(x)
