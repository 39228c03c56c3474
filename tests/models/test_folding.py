import pytest
import torch
from torch import nn

from bench.models.folding import FoldedCopy
from bench.models.registry import build_network


def stirred(model):
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor.mul_(0.8 + 0.4 * torch.rand_like(tensor)).add_(0.1 * torch.rand_like(tensor) * ("mean" in name))
    return model.eval()


def batch_norms(model):
    return sum(isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) for layer in model.modules())


@pytest.mark.parametrize(("arch", "left"), [("small-cnn", 0), ("resnet18", 0), ("preact-resnet18", 9), ("fc-b", 0)])
def test_the_copy_computes_the_same_and_follows_the_weights(arch, left):
    model, x = stirred(build_network(arch, (3, 8, 8), 10)), torch.rand(4, 3, 8, 8)
    copy = FoldedCopy(model)
    assert batch_norms(copy) == left
    torch.testing.assert_close(copy(x), model(x))
    assert not torch.allclose(copy(x), stirred(model)(x))
    copy.refresh()
    torch.testing.assert_close(copy(x), model(x))


class Shared(nn.Module):
    """One convolution read by two BatchNorms, and one whose output also goes round its BatchNorm."""

    def __init__(self):
        super().__init__()
        self.twice, self.skipped = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(3))

    def forward(self, x):
        x = self.skipped(self.norms[1](self.twice(self.norms[0](self.twice(x)))))
        return (self.norms[2](x) + x).mean((2, 3))


def test_a_layer_with_other_readers_is_not_folded():
    model, x = stirred(Shared()), torch.rand(4, 3, 8, 8)
    torch.testing.assert_close(FoldedCopy(model)(x), model(x))


def test_in_16_bits_the_logits_stay_fp32():
    model, x = stirred(build_network("small-cnn", (3, 8, 8), 10)), torch.rand(4, 3, 8, 8)
    logits = FoldedCopy(model, dtype=torch.bfloat16)(x)
    torch.testing.assert_close(logits, model(x), atol=0.01, rtol=0)
    assert not torch.equal(logits, logits.bfloat16().float())
