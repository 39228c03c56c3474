"""ℓ0, the patch and the spatial threat: what each contains, and what its attack finds."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

import bench
from bench.threats import Limits, make_threat
from tests.threats.oracles import exact_outcomes, linear_problem, rise_in_a_region

SHAPE = (3, 6, 7)
SIZES = {"l0": 2, "patch": 2, "spatial": 30}


@pytest.mark.parametrize("norm", ["l0", "patch"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_region_is_exact_on_a_linear_model(norm, masked):
    model, x, y = linear_problem(SHAPE, examples=30, classes=12, low=-1, high=1)
    masks = np.random.default_rng(0).choice([0, 0.2, 1], x.shape) if masked else np.ones(x.shape)
    size = 2 if masked else 1
    with torch.no_grad():
        model[1].bias[:3] += 22  # Without some confident examples, none would survive.
    y = model(x).argmax(1)

    def rise(weights, example):
        return rise_in_a_region(norm, size, weights, x[example].numpy(), masks[example], -1, 1)

    result = bench.evaluate(model, x, y, norm=norm, eps=size, range="-1,1", mask=masks if masked else None)
    assert result.outcomes["best_known"] == exact_outcomes(model, x, y, rise)
    assert 0 < result.accuracy["best_known"] < 100
    assert "autoattack" not in result.accuracy


def test_a_region_contains_only_its_few_pixels():
    x = torch.full((5, *SHAPE), 0.5)
    points = x.clone()
    points[0, :, 1:3, 4:6] = 1
    points[1, 0, 0, 0] = points[1, 2, 5, 6] = 0
    points[2, 0, 1, :3] = 0.5 + 1e-7
    points[3, 0, 0, 0] = 1.01
    points[4, 0, 0, 0] = torch.nan
    assert make_threat("l0", 2).contains(points, x).tolist() == [False, True, False, False, False]
    assert make_threat("patch", 2).contains(points, x).tolist() == [True, False, False, False, False]


def moved(image, degrees, right, down):
    """Rotate anticlockwise about the centre and then shift, by SciPy."""
    cos, sin = np.cos(np.deg2rad(degrees)), np.sin(np.deg2rad(degrees))
    matrix, centre = np.array([[cos, sin], [-sin, cos]]), (np.array(image.shape[1:]) - 1) / 2
    offset = centre - matrix @ (centre + np.array([down, right]))
    channels = [ndimage.affine_transform(plane, matrix, offset, order=1, mode="grid-constant") for plane in image]
    return torch.from_numpy(np.stack(channels))


def test_the_spatial_threat_contains_its_poses_and_nothing_else():
    x = torch.rand(1, 3, 12, 15, generator=torch.Generator().manual_seed(0))
    x[..., :5, :] = 1  # Many poses agree on a flat area.
    poses = [(0, 0, 0), (30, -3, 3), (-7, 0.5, -1.5), (31, 0, 0), (0, 3.5, 0), (10, 1, 1)]
    points = torch.stack([moved(x[0].numpy(), *pose) for pose in poses]).clamp(0, 1)
    points[-1, 0, 8, 8] += 1 / 255
    threat, x = make_threat("spatial"), x.expand_as(points)
    assert threat.contains(points, x).tolist() == [True, True, True, False, False, False]
    assert threat.described(points, x)[2] == "+0.5, -1.5 px\n-7°"


@pytest.mark.parametrize("norm", SIZES)
def test_random_points_are_allowed_even_on_sparse_images_in_another_range(norm):
    generator = torch.Generator().manual_seed(0)
    x = (torch.rand(40, 1, 16, 16, generator=generator) > 0.97) * 200.0 + 10
    threat = make_threat(norm, SIZES[norm], limits=Limits(10, 210))
    points = threat.random_point(x, generator)
    assert threat.contains(points, x).all()
    assert (points != x).flatten(1).any(1).all()


def test_the_spatial_attack_breaks_whatever_its_authors_grid_does():
    model, x, y = linear_problem((1, 8, 8), examples=12, classes=2)
    grid = list(itertools.product(np.linspace(-4, 4, 31), *[np.linspace(-0.1, 0.1, 5)] * 2))
    survives = [
        bool((model(torch.stack([moved(image.numpy(), *pose) for pose in grid])).argmax(1) == label).all())
        for image, label in zip(x, y, strict=True)
    ]
    result = bench.evaluate(model, x, y, norm="spatial", eps=4, shift=0.1, suite="fast")
    assert result.outcomes["fast"] == "".join(str(int(kept)) for kept in survives)
    assert 0 < sum(survives) < len(x)


def test_a_break_inside_the_range_is_found():
    class Band(nn.Module):
        """Says class 1 only where the last column lies within 0.02 of 0.6."""

        def forward(self, x):
            return torch.stack([(x[:, -1] - 0.6).abs().clamp_max(0.1), 0.02 + 0 * x[:, 0]], 1)

    x = 0.4 * torch.rand(10, 5, generator=torch.Generator().manual_seed(0))
    result = bench.evaluate(Band(), x, torch.zeros(10).long(), norm="l0", eps=1, suite="fast")
    assert (result.accuracy["clean"], result.accuracy["fast"]) == (100, 0)


class Rounded(nn.Module):
    def forward(self, x):
        return (x * 255).round() / 255


class Noisy(nn.Module):
    def forward(self, x):
        return x + 1e-4 * torch.randn_like(x)


@pytest.mark.parametrize(("norm", "defence"), [("l0", Rounded), ("patch", Rounded), ("l0", Noisy)])
def test_masked_gradients_and_noise_do_not_help(norm, defence):
    model, x, y = linear_problem((1, 4, 4), examples=8, classes=3)
    x = Rounded()(x)
    bare = bench.evaluate(model, x, y, norm=norm, eps=1, suite="fast")
    defended = bench.evaluate(nn.Sequential(defence(), model), x, y, norm=norm, eps=1, suite="fast")
    assert defended.outcomes["best_known"] == bare.outcomes["best_known"]
    assert 0 < bare.accuracy["best_known"] < 100


@pytest.mark.parametrize("norm", SIZES)
def test_the_deep_search_keeps_to_its_budget_and_a_target_is_reached(norm):
    from bench.attacks.attack_model import AttackModel
    from bench.attacks.fast import deep_attack, targeted_attack
    from bench.attacks.verifier import Verifier

    model, x, y = linear_problem((1, 8, 8), examples=8, classes=3)
    threat, generator = make_threat(norm, SIZES[norm], values=64), torch.Generator().manual_seed(0)
    tools = AttackModel(model, 16), Verifier(model)
    with torch.no_grad():
        model[1].bias[0] += 100
        assert deep_attack(*tools, threat, x, 0 * y, generator, 300).passes < 1.5 * 300 * len(x)  # Batches are padded.
        model[1].bias[0] -= 100
    goals = (y + 1) % 3
    found = targeted_attack(*tools, replace(threat, targeted=True), x, goals, generator)
    assert found.broken.any()
    assert (model(found.points).argmax(1) == goals).tolist() == found.broken.tolist()


def test_one_run_trains_under_all_three_and_meets_their_worst_case(tmp_path, no_plots):
    run = bench.train(tmp_path, norm="l0,patch,spatial", method="trades", arch="fc-a", epochs=1, steps=3, device="cpu")
    found = bench.evaluate_all(run.folder, suite="pgd", n=20, device="cpu").to_dict()
    assert [result["threat"].get("shift") for result in found["results"]] == [None, None, 1]
    (row,) = found["threats"][0]["rows"]
    assert row["worst_case"] is not None


@pytest.mark.parametrize(
    ("shape", "given", "message"),
    [
        (SHAPE, {"norm": "l0", "eps": "8/255"}, "number of pixels that may change, so it cannot be 8/255"),
        (SHAPE, {"norm": "patch", "eps": 8}, "does not fit"),
        (SHAPE, {"norm": "spatial", "eps": 0, "shift": 3}, "For shifts alone"),
        ((10,), {"norm": "spatial"}, "is for images"),
        (SHAPE, {"norm": "l0", "smallest": True}, "Use --curve"),
    ],
)
def test_a_size_or_a_shape_that_cannot_be_meant_is_refused(shape, given, message):
    with pytest.raises(bench.UsageError, match=message):
        bench.evaluate(*linear_problem(shape), **given)
