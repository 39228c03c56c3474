import pytest

from bench.progress import Progress
from bench.training import loop


class Notes(Progress):
    text = ""

    def note(self, message):
        self.text += message + "\n"


@pytest.fixture
def notes():
    return Notes()


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes longer than these runs do."""
    monkeypatch.setattr(loop, "plot_history", lambda *_: None)
    monkeypatch.setattr(loop, "plot_simplified", lambda *_: None)
