import pytest
import torch

import bench
from bench.attacks import pgd
from bench.attacks.attack_model import AttackModel
from bench.threats import make_threat
from tests.threats.oracles import linear_problem

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("norm", ["l0", "patch", "spatial"])]


def test_the_short_search_never_waits_for_the_device(norm):
    model, x, y = (part.cuda() for part in linear_problem((1, 8, 8), examples=16))
    threat, generator = make_threat(norm, steps=4, values=64), torch.Generator("cuda").manual_seed(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        points = pgd.worst_iterate(AttackModel(model), threat, x, y, generator)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert threat.contains(points, x).all()
    assert (model(points).argmax(1) != y).any()


def test_a_gpu_breaks_what_the_cpu_does_under_a_mask(norm):
    model, x, y = linear_problem((1, 8, 8), examples=8)
    given = {"norm": norm, "mask": torch.full((8, 8), 0.3), "suite": "fast"}
    on_cpu, on_gpu = (bench.evaluate(model, x, y, device=device, **given) for device in ("cpu", "cuda"))
    assert on_gpu.outcomes["fast"] == on_cpu.outcomes["fast"]
    assert on_cpu.accuracy["fast"] < 100
