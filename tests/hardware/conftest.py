import pytest

from bench.hardware import tuning


@pytest.fixture
def compiling_any_size(monkeypatch):
    monkeypatch.setattr(tuning, "_FEWEST_FLOPS_TO_COMPILE_IN_FP32", 0)
