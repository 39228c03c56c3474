import json

import pytest

from bench.errors import ResultError
from bench.leaderboards.record import FORMAT, Result

from .synthetic import SOFTMAX, result, training

FULL = result(run=training([{"epoch": 1.0, "loss": 2.0}]), flags=[SOFTMAX], pgd20="1100", autoattack="10")


def stored():
    return json.loads(json.dumps(FULL.to_dict()))


def test_a_result_survives_json():
    assert Result.from_dict(stored()) == FULL
    assert Result.from_dict(stored() | {"a_later_addition": 1}) == FULL


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.update(kind="other"), "not a result"),
        (lambda d: d.update(format=FORMAT + 1), "upgrade"),
        (lambda d: d.pop("model"), "`model` is missing"),
        (lambda d: d.update(seed=True), "`seed` should be a whole number"),
        (lambda d: d.update(flags=["softmax_output"]), r"`flags\[0\]` should be an object"),
        (lambda d: d["threat"].update(eps="8/255"), "`threat.eps` should be a number"),
        (lambda d: d["threat"].update(eps=float("nan")), "its threat"),
        (lambda d: d["training"]["history"][0].update(loss="low"), r"history\[0\].loss"),
        (lambda d: d["outcomes"].pop("clean"), "`outcomes.clean` is missing"),
        (lambda d: d["outcomes"].update(pgd20="11x0"), "0 or 1"),
        (lambda d: d["outcomes"].update(autoattack=""), "0 or 1"),
        (lambda d: d["outcomes"].update(pgd20="10"), "has 2 examples"),
        (lambda d: d["outcomes"].update(autoattack="111000"), "has 6 examples"),
        (lambda d: d["accuracy"].update(pgd20=75.0), "outcomes give 50"),
        (lambda d: d["accuracy"].pop("pgd20"), "summary"),
        (lambda d: d.update(examples=5), "summary"),
    ],
)
def test_damage_is_named(damage, message):
    damaged = stored()
    damage(damaged)
    with pytest.raises(ResultError, match=message):
        Result.from_dict(damaged)
