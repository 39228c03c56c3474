from copy import deepcopy

import pytest
import timm
import torch
from torch.nn import functional as F

import bench
from bench.training.step import in_half_precision
from tests.training.helpers import CLASSES, QUICK, batch, network, stepper_for, weights

pytestmark = pytest.mark.usefixtures("no_plots")
NETWORKS = """import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.hidden, self.head = nn.Linear(64, 16), nn.Linear(16, 16), nn.Linear(16, 12)
    def features(self, x): return self.hidden(x).tanh()
    def forward(self, x): return self.head(self.features(self.first(x.flatten(1))))

class Thrifty(Plain):
    def features(self, x): return checkpoint(super().features, x, use_reentrant=True)

class Masked(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0] * 10 + [-torch.inf] * 2))
    def forward(self, x): return super().forward(x) + self.mask
"""


@pytest.fixture
def arch(tmp_path):
    (tmp_path / "nets.py").write_text(NETWORKS)
    return f"{tmp_path}/nets.py:{{}}".format


@pytest.mark.parametrize(
    "given", [{"method": "trades", "label_smoothing": 0.1}, {"method": "mart", "augment": "mixup"}]
)
def test_masked_classes_spoil_neither_a_loss_nor_the_average(tmp_path, arch, given):
    first, last = bench.train(tmp_path / "run", **QUICK | given, arch=arch("Masked"), ema=0.9).history
    assert last["loss"] < first["loss"]
    assert weights(tmp_path / "run")["mask"].tolist() == [0] * 10 + [-torch.inf] * 2


def test_a_reentrant_checkpoint_changes_no_weight(tmp_path, arch):
    for name in ("Plain", "Thrifty"):
        bench.train(tmp_path / name, **QUICK, arch=arch(name), method="awp", outer="engm", freeze="first")
    torch.testing.assert_close(weights(tmp_path / "Thrifty"), weights(tmp_path / "Plain"))


def test_a_gradient_penalty_reaches_through_attention():
    def penalty(model, x, x_adv, y):
        loss = F.cross_entropy(model(x.requires_grad_()), y, reduction="sum")
        return torch.autograd.grad(loss, x, create_graph=True)[0].square().flatten(1).sum(1)

    model = timm.models.VisionTransformer(6, 3, 2, CLASSES, embed_dim=8, depth=1, num_heads=2)
    stepper_for(model, method=penalty, eps=0, plain=True)(*batch(), 0, torch.Generator())
    assert model.blocks[0].attn.qkv.weight.grad.norm() > 0


def test_a_copy_made_during_an_update_in_16_bits_runs_on_its_own_weights():
    model, (x, _) = network(), batch()
    with in_half_precision(model, torch.bfloat16):
        teacher = deepcopy(model)
        before = teacher(x)
        model[-1].bias.data += 1
        assert torch.equal(teacher(x), before) and not torch.equal(model(x), before)
