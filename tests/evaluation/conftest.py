import json
from dataclasses import dataclass

import pytest

from bench.cli.main import main
from bench.evaluation import recording
from bench.evaluation.figures import FIGURES
from tests.evaluation.specimens import Files, shorten_autoattack


@pytest.fixture(autouse=True)
def short_autoattack(monkeypatch):
    shorten_autoattack(monkeypatch.setattr)


@pytest.fixture(autouse=True)
def no_pictures(request, monkeypatch):
    """Drawing takes longer than these evaluations do."""
    if "pictures" not in request.fixturenames:
        monkeypatch.setattr(recording, "plot_examples", lambda *_: None)
        for figure in FIGURES:
            monkeypatch.setattr(figure, "picture", None)


@pytest.fixture
def pictures():
    """Asking for this fixture turns drawing back on."""


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Files(tmp_path)


@dataclass(frozen=True)
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def mistake(self):
        """The one line with which the command refused."""
        assert (self.status, self.out) == (2, ""), self.err
        assert self.err.splitlines()[-1].startswith("Error: ")
        return self.err.splitlines()[-1]


@pytest.fixture
def bench_eval(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that whatever --arch adds to the path is undone

    def run(*words):
        status = main(["eval", *map(str, words), "--device", "cpu"])
        return Finished(status, *capsys.readouterr())

    return run
