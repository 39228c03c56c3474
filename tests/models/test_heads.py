from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bench.errors import ModelError
from bench.models.heads import head_parameters, with_new_head
from bench.models.registry import build_network

IMAGE = (3, 32, 32)
CODE = """
from torch import nn
class Fixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(3, 3), nn.Linear(3072, 3)
    def forward(self, x): return self.last(self.first(x.flatten(1)))
def normed(num_classes): return nn.Sequential(Fixed(), nn.Linear(3, num_classes), nn.BatchNorm1d(num_classes))
def fixed_and_normed(): return normed(3)
"""


@pytest.mark.parametrize(
    ("arch", "head"),
    [
        ("wrn-10-1", ("fc.",)),
        ("timm:convnext_atto", ("head.fc.",)),
        ("torchvision:squeezenet1_1", ("classifier.",)),
        ("net.py:Fixed", ("last.",)),
        ("net.py:normed", ("1.", "2.")),
    ],
)
def test_only_the_head_is_new_and_its_weights_load_again(repository, save, assert_loads_as, arch, head):
    Path("net.py").write_text(CODE)
    network = build_network(arch, IMAGE, 3)
    before = {key: value.clone() for key, value in network.state_dict().items() if not key.startswith(head)}
    network = with_new_head(network, arch, IMAGE, 7).eval()
    assert network(torch.rand(2, *IMAGE)).shape == (2, 7)
    assert all(torch.equal(value, network.state_dict()[key]) for key, value in before.items())
    assert_loads_as(save(network.state_dict()), network, arch=arch)


def test_a_head_that_cannot_be_found_is_explained(repository):
    Path("net.py").write_text(CODE)
    with pytest.raises(ModelError, match="num_classes"):
        with_new_head(build_network("net.py:fixed_and_normed", IMAGE, 3), "net.py:fixed_and_normed", IMAGE, 7)


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier, self.scale = nn.Linear(8, 3, bias=False), nn.Parameter(torch.ones(1, 3))
        self.trunk = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))

    def forward(self, x):
        prototypes = F.normalize(self.classifier.weight)  # before the trunk runs
        return self.scale * F.linear(F.normalize(self.trunk(x)), prototypes)


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.first, self.second, self.unused = (nn.Linear(4, width) for width in (4, 3, 3, 5))

    def forward(self, x):
        with torch.no_grad():
            features = x + self.trunk(x)
        logits = torch.empty(len(x), 3)
        logits[:] = (self.first(features) + self.second(features)) / 2
        return self.unused(features), logits


@pytest.mark.parametrize(("kind", "head"), [(Cosine, ("classifier", "scale")), (Distilled, ("first", "second"))])
def test_the_head_is_what_the_inputs_meet_last(kind, head):
    network = kind()
    found = head_parameters(network, torch.rand(2, 4))
    assert found == {parameter for name, parameter in network.named_parameters() if name.startswith(head)}
    assert network.training
