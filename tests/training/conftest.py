import pytest

from bench.training import loop


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes longer than these runs do."""
    monkeypatch.setattr(loop, "plot_history", lambda *_: None)
    monkeypatch.setattr(loop, "plot_simplified", lambda *_: None)
