from functools import partial

import pytest

from bench.errors import UsageError
from bench.methods import METHODS, OUTER_OPTIMIZERS
from bench.training.parameters import Tunable, tunable
from bench.training.settings import train_settings


def tunable_under(**given):
    return tunable(train_settings(given))


@pytest.mark.parametrize(
    ("given", "defaults"),
    [
        ({"diagnostics": True}, {}),
        ({"method": "trades", "kl_weight": 1}, {"kl_weight": 6}),
        ({"method": "trades-awp", "outer": "engm"}, {"kl_weight": 6, "awp_gamma": 0.005, "alpha": 5}),
        ({"method": "fat", "awp_gamma": 0.02}, {"fat_tau": 0, "awp_gamma": 0.01}),
    ],
)
def test_a_run_offers_the_parameters_that_it_reads_with_their_published_defaults(given, defaults):
    assert {name: entry.default for name, entry in tunable_under(**given).items()} == defaults


@pytest.mark.parametrize("part", [*({"method": name} for name in METHODS), *({"outer": n} for n in OUTER_OPTIMIZERS)])
def test_both_ends_of_each_range_are_legal_settings(part):
    for name, entry in tunable_under(**part).items():
        for end in (entry.low, entry.high):
            value = getattr(train_settings(part | {name: end}), name)
            assert value == end and isinstance(value, int) == entry.whole


def loss(model, x, x_adv, y, *, share=0.9, rho=0.05, beta=6.0, shift=-2.0, smooth=0.0, k=8, power: float = 2, **more):
    raise NotImplementedError


def test_a_plugins_range_keeps_the_kind_of_its_default():
    found = {name.removeprefix("method."): entry for name, entry in tunable_under(method=loss).items()}
    assert all(entry.low <= entry.default < entry.high for entry in found.values())
    assert 0 < found["share"].low < found["share"].high < 1 and found["rho"].log
    assert found["beta"] == Tunable(6, 0.6, 60, log=True, whole=False)
    assert found["shift"].high < 0 and found["smooth"].low == 0
    assert not found["shift"].log and not found["smooth"].log
    assert [name for name, entry in found.items() if entry.whole] == ["k"]


def test_what_is_no_dial_is_left_alone():
    def optimizer(model, *, lr=0.1, weight_decay=0.1, beta=0.9, eps=1e-8, nesterov=True, kind="a", cap=None, seed=1):
        raise NotImplementedError

    assert list(tunable_under(optimizer=optimizer)) == ["optimizer.beta"]


def test_a_plugin_may_state_its_ranges(monkeypatch):
    monkeypatch.setattr(loss, "ranges", {"share": (0, 1), "k": [1, 64], "beta": None}, raising=False)
    found = tunable_under(method=partial(loss, rho=0.1))
    assert found["method.share"] == Tunable(0.9, 0, 1, log=False, whole=False)
    assert found["method.k"] == Tunable(8, 1, 64, log=True, whole=True)
    assert "method.beta" not in found


@pytest.mark.parametrize(
    ("ranges", "message"),
    [({"shar": (0, 1)}, "Did you mean share"), ({"share": (1, 0)}, r"\(low, high\)"), ((0, 1), "must be a dict")],
)
def test_a_mistaken_range_is_named(monkeypatch, ranges, message):
    monkeypatch.setattr(loss, "ranges", ranges, raising=False)
    with pytest.raises(UsageError, match=message):
        tunable_under(method=loss)
