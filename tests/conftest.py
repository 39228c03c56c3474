import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from bench.progress import Progress

SHARED = Path(__file__).parents[2] / "shared"

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # No later garbage collection then walks through torch and timm.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


class Notes(Progress):
    text = ""

    def note(self, message):
        self.text += message + "\n"


@pytest.fixture
def notes():
    return Notes()


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes longer than small runs do."""
    for plot in (
        "training.loop.plot_history",
        "training.loop.plot_simplified",
        "evaluation.recording.plot_examples",
        "figures.save_plot",
    ):
        monkeypatch.setattr(f"bench.{plot}", lambda *_: None)


@pytest.fixture(autouse=True, scope="session")
def own_consent(tmp_path_factory):
    """What the tests train with is not noted in the home of whoever runs them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the data and reference models in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def cifar10_npz(shared, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "cifar10.npz"
    subprocess.run([sys.executable, shared / "data/unpack.py", "cifar10", path], check=True)
    return path
