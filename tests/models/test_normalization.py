from importlib.resources import files

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.transforms.functional import normalize

from bench.errors import ModelError
from bench.models.normalization import NAMED, NONE, Normalization, Normalized, parse_normalization
from bench.models.normalization_choice import choose_normalization
from bench.models.sources import open_model


@given(st.lists(st.tuples(st.floats(-1, 1), st.floats(1e-3, 5)), min_size=1, max_size=4))
def test_text_parses_back_exactly(channels):
    normalization = Normalization(*zip(*channels, strict=True))
    assert parse_normalization(str(normalization)) == normalization


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("None", "none"),
        ("0,0,0/1,1,1", "none"),
        ("CIFAR-10", "cifar10"),
        ("(.4914, .4822, .4465) / (.2023, .1994, .2010)", "cifar10-narrow"),
        (".5,.5,.5/.5", "half"),
    ],
)
def test_spellings(text, name):
    assert str(parse_normalization(text)) == name


@pytest.mark.parametrize(
    ("text", "message"),
    [("imagnet", "Did you mean imagenet"), ("0/0", "above zero"), ("0,0/1,1,1", "2 and 3"), ("125/63", "255")],
)
def test_bad_text_is_explained(text, message):
    with pytest.raises(ModelError, match=message):
        parse_normalization(text)


@pytest.mark.parametrize("name", NAMED)
def test_normalized_matches_torchvision_when_traced(name):
    x, normalization = torch.rand(2, 3, 4, 4), NAMED[name]
    traced = torch.fx.symbolic_trace(Normalized(nn.Identity(), normalization))
    torch.testing.assert_close(traced(x), normalize(x, normalization.mean, normalization.std))


def test_flat_inputs():
    x = torch.rand(2, 5)
    assert Normalized(nn.Identity(), NONE)(x) is x
    torch.testing.assert_close(Normalized(nn.Identity(), NAMED["half"])(x), 2 * x - 1)
    assert choose_normalization(nn.Linear(5, 2), x, torch.tensor([0, 1]))[0] == NONE


def test_colour_statistics_are_refused_for_grey_images():
    with pytest.raises(ModelError, match=r"3 channels.*1×8×8"):
        NAMED["cifar10"].check_fits((1, 8, 8))


class NearestLevel(nn.Module):
    """Sorts images into ten levels of brightness, correctly only under the given normalisation."""

    def __init__(self, normalization):
        super().__init__()
        self.levels = Normalized(nn.Identity(), normalization)(torch.arange(10.0)[None] / 9)

    def forward(self, x):
        return -(x.mean((1, 2, 3))[:, None] - self.levels).abs()


def levels(count=1000):
    y = torch.arange(count) * 10 // count
    return (y / 9).view(-1, 1, 1, 1).expand(-1, 1, 2, 2), y


@pytest.mark.parametrize("name", ["none", "mnist", "half"])
def test_the_true_normalisation_wins_on_data_sorted_by_class(name):
    network, state = NearestLevel(NAMED[name]).train(), torch.get_rng_state()
    chosen, sentence = choose_normalization(network, *levels())
    assert chosen == NAMED[name] and name in sentence
    assert network.training and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("part", [slice(0, 100), slice(0, 1000, 200)], ids=["one class", "five images"])
def test_too_little_evidence_asks_for_the_flag(part):
    x, y = levels()
    with pytest.raises(ModelError, match="--normalize"):
        choose_normalization(NearestLevel(NONE), x[part], y[part])


def test_equal_outputs_are_no_ambiguity():
    network = nn.Sequential(nn.InstanceNorm2d(3, eps=1e-12), nn.Flatten(), nn.Linear(48, 3))
    assert choose_normalization(network, torch.rand(60, 3, 4, 4), torch.arange(60) % 3)[0] == NONE


@pytest.mark.parametrize(
    ("layer", "message"),
    [(nn.Linear(4, 3), "3 outputs.*need 10"), (nn.Linear(9, 10), "1×2×2")],
)
def test_a_model_that_does_not_suit_the_data_is_explained(layer, message):
    with pytest.raises(ModelError, match=message):
        choose_normalization(nn.Sequential(nn.Flatten(), layer), *levels())


def test_nan_logits_are_refused():
    with pytest.raises(ModelError, match="NaN"):
        choose_normalization(nn.Sequential(NearestLevel(NONE), nn.Threshold(9, torch.nan)), *levels())


@pytest.fixture(scope="module")
def cifar(cifar10_npz):
    with np.load(cifar10_npz) as arrays:
        x, y = arrays["x_train"][:3000], arrays["y_train"][:3000]
    return torch.from_numpy(x).permute(0, 3, 1, 2).contiguous() / 255, torch.from_numpy(y).long().flatten()


def test_the_resnet_in_pyautoattack_needs_no_flags(cifar):
    source = open_model(str(files("pyautoattack") / "examples/model_test.pt"))
    network, arch = source.build((3, 32, 32), 10)
    assert (arch, source.normalization) == ("resnet18", None)
    assert choose_normalization(network, cifar[0][:40], cifar[1][:40])[0] == NONE


def test_the_baseline_is_recognised_and_unnormalised(shared, cifar):
    network, arch = open_model(str(shared / "reference/small_bn_l2.pt")).build((3, 32, 32), 10)
    assert (arch, choose_normalization(network, cifar[0][:1000], cifar[1][:1000])[0]) == ("small-cnn", NONE)


@pytest.mark.parametrize("start", [0, 1000, 2000])
@pytest.mark.parametrize("name", ["resnet2b", "cifar_cnn"])
def test_close_candidates_are_listed_even_when_a_wrong_one_leads(shared, cifar, name, start):
    source = open_model(str(shared / f"reference/{name}.pth"), arch=f"{shared}/reference/nets.py:{name}")
    x, y = (values[start : start + 1000] for values in cifar)
    with pytest.raises(ModelError, match=r"cifar10 \(.*%.*--normalize"):
        choose_normalization(source.build((3, 32, 32), 10)[0], x, y)
