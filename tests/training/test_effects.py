import pytest
import torch

import bench
from bench.records.run import Run
from tests.training import oracles
from tests.training.helpers import QUICK, batch, network, stepper_for, take_step


@pytest.mark.parametrize(
    ("given", "idle"),
    [
        ({"method": "ft", "ft_rate": 0.01}, "Friendly"),
        ({"method": "ft"}, None),
        ({"method": "awp", "awp_warmup": 2}, "AWP"),
        ({"method": "awp", "awp_gamma": 1e-6}, "AWP"),
        ({"method": "awp"}, None),
        ({"outer": "engm", "alpha": 1e4}, "ENGM"),
        ({"outer": "engm", "alpha": 1}, None),
        ({"diagnostics": True, "alpha": 1e4}, None),
    ],
)
def test_a_run_in_which_ft_awp_or_engm_does_nothing_says_so(tmp_path, notes, no_plots, given, idle):
    bench.train(tmp_path, progress=notes, **QUICK | given)
    assert [note.split()[0] for note in Run(tmp_path).config().notes] == ([idle] if idle else [])
    assert ("no measurable effect" in notes.text) == bool(idle)


def test_awps_rise_is_that_of_the_loss():
    model, (x, y) = network(), batch()
    before = oracles.at(model, x, x, y).sum()
    stepper = stepper_for(model, method="natural", awp_gamma=0.002)
    after = take_step(stepper, 0).losses.sum()
    rise = torch.tensor(stepper.effects.end_epoch(stepper.cluster)["awp_rise"])
    torch.testing.assert_close(rise, 1 - before.detach() / after, rtol=0.05, atol=0)
