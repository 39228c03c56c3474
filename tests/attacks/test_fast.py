import json
import runpy

import numpy as np
import pytest
import torch

import bench
from bench import evaluate_checkpoint
from bench.attacks.attack_model import AttackModel
from bench.attacks.fast import fast_attack
from bench.attacks.verifier import Verifier
from tests.attacks.specimens import MASKS, breakable, examples, fast, generator, linear, threat

NORMS = pytest.mark.parametrize("norm", ["l2", "linf", "l1"])


@NORMS
@pytest.mark.parametrize("classes", [2, 3, 10, 100])
def test_it_is_exact_on_linear_models(norm, classes):
    model, ball = linear(classes), threat(norm, scale=0.5)
    x, y = examples(model, 200)
    found = fast(model, ball, x, y)
    assert torch.equal(found.broken, breakable(model, ball, x, y))
    assert torch.equal(Verifier(model).breaks(ball, found.points, x, y), found.broken)
    assert torch.equal(found.points[~found.broken], x[~found.broken])


def test_sound_gradients_cost_a_small_share_of_autoattacks_passes():
    model = linear(10)
    found = fast(model, threat("linf"), *examples(model, 400))
    assert not found.widened
    assert found.passes < 9700 * (~found.broken).sum() / 200


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_a_coarse_copy_gives_only_gradients_and_its_margins_count_for_nothing(norm):
    model, ball = linear(10), threat(norm, scale=0.5)
    x, y = examples(model, 200)
    passes = []
    coarse = AttackModel(lambda x: passes.append(len(x)) or model(x) + 0.02 * torch.arange(10))
    found = fast_attack(AttackModel(model), Verifier(model), ball, x, y, generator(), coarse=coarse)
    assert passes and torch.equal(found.broken, breakable(model, ball, x, y))


def test_a_rival_that_starts_last_but_gains_most_is_found():
    model, ball = linear(10), threat("l2")
    model[1].weight[9] *= 30
    model[1].bias[9] = -0.5 * model[1].weight[9].sum() - 1
    x, y = examples(model, 2000)
    logits = model(x)
    x, y = (part[logits.argmin(1) == 9][:200] for part in (x, y))
    expected = breakable(model, ball, x, y)
    found = fast(model, ball, x, y)
    assert torch.equal(found.broken, expected)
    assert (model(found.points).argmax(1) == 9).any()


@NORMS
@pytest.mark.parametrize("mask", MASKS)
def test_it_sees_through_masked_gradients(norm, mask):
    model, ball = linear(10), threat(norm)
    x, y = examples(model, 100)
    found, expected = fast(MASKS[mask](model), ball, x, y), breakable(model, ball, x, y)
    assert torch.equal(found.broken, expected)


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_with_wrong_gradients_and_no_surrogate_a_random_search_comes_near(norm):
    model, ball = linear(10), threat(norm)
    x, y = examples(model, 60)
    masked, expected = MASKS["wrong gradients"](model), breakable(model, ball, x, y)
    found = fast_attack(AttackModel(masked, 256), Verifier(masked), ball, x, y, generator())
    assert found.widened
    assert not (found.broken & ~expected).any()
    assert found.broken.sum() >= 0.8 * expected.sum()


def test_a_break_of_the_search_copy_alone_does_not_count():
    model, ball = linear(10), threat("l2")
    x, y = examples(model, 100)
    found = fast(model, ball, x, y, AttackModel(lambda x: model(x) + 0.05 * torch.arange(10)))
    assert found.broken.any()
    assert not (found.broken & ~breakable(model, ball, x, y)).any()


def test_batches_come_in_a_few_shapes():
    model, sizes = linear(10), set()

    def counted(x):
        sizes.add(len(x))
        return model(x)

    fast(model, threat("l2"), *examples(model, 300), AttackModel(counted, 256))
    assert 256 in sizes
    assert all(size % (16 if size > 96 else 4) == 0 for size in sizes)


@pytest.mark.parametrize(
    ("weights", "arch", "given"),
    [
        ("resnet2b.pth", "resnet2b", {"normalize": "cifar10", "norm": "linf", "eps": "2/255"}),
        ("cifar_cnn.pth", "cifar_cnn", {"normalize": ".491373,.482353,.446667/.247059,.243529,.261569"}),
        ("small_bn_l2.pt", "small_bn", {"normalize": "none"}),
    ],
)
def test_it_leaves_no_more_survivors_than_autoattack(shared, cifar10_npz, tmp_path, weights, arch, given):
    folder = shared / "reference"
    result = evaluate_checkpoint(
        folder / weights, tmp_path, arch=f"{folder}/nets.py:{arch}", data=cifar10_npz, n=500, suite="fast", **given
    )
    theirs = json.loads((folder / "survivors.json").read_text())[weights.partition(".")[0]]["square"]
    assert result.outcomes["fast"].count("1") <= len(theirs)


def test_where_gradients_mislead_it_breaks_most_of_what_they_leave(shared):
    model = runpy.run_path(shared / "reference/nets.py")["mnist_cnn"]()
    model.load_state_dict(torch.load(shared / "reference/mnist_cnn.pth"))
    arrays = np.load(shared / "reference/mnist-1000.npz")
    x, y = torch.from_numpy(arrays["x_test"][:16, None]) / 255, torch.from_numpy(arrays["y_test"][:16])

    def survivors(name):
        points = bench.attack(model, x, y, attack=name, norm="l2", eps=2.5)
        assert (points - x).flatten(1).norm(dim=1).max() < 2.5001 and torch.equal(points, points.clamp(0, 1))
        return (model(points).argmax(1) == y).sum()

    assert survivors("fast") <= 1 and survivors("pgd") >= 8


def test_nor_under_l1(shared, cifar10_npz, tmp_path):
    given = {"arch": f"{shared}/reference/nets.py:small_bn", "data": cifar10_npz, "normalize": "none", "norm": "l1"}
    result = evaluate_checkpoint(shared / "reference/small_bn_l2.pt", tmp_path, n=150, suite="fast", **given)
    assert result.threat.eps == 12 and result.outcomes["fast"].count("1") <= 40  # pyautoattack's count
    assert not result.flags
