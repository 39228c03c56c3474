import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


@pytest.fixture(scope="module")
def ending(tmp_path_factory):
    """A case's exit status and standard error, in each of its two processes."""
    folder, here = tmp_path_factory.mktemp("cluster"), Path(__file__)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(here.parents[2])}
    subprocess.run([sys.executable, here.with_name("cluster_worker.py")], cwd=folder, env=environment, check=True)
    return lambda case: [[(folder / f"{case}-{r}.{kind}").read_text() for kind in ("status", "log")] for r in "01"]


def test_leaving_a_cluster_ends_its_threads_and_it_can_be_joined_again(ending):
    for status, printed in ending("leaving"):
        assert status == "0", printed


@pytest.mark.parametrize("case", ["training", "evaluation"], ids=["the other waits for it", "the other is busy"])
def test_when_one_process_fails_all_end_with_its_error(case, ending):
    (first_status, first), (second_status, second) = ending(case)
    assert first_status == "1" and second_status in ("1", "2")
    assert "Error: Process 1 of 2 failed." in first and "Traceback" not in first
    assert "only the second process" in first and "only the second process" in second
