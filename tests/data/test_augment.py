import pytest
import torch
from torch.nn import functional as F

from bench.data.augment import augment
from bench.errors import UsageError


def every_view(image):
    padded, (height, width) = F.pad(image, (4, 4, 4, 4)), image.shape[1:]
    crops = [padded[:, top : top + height, left : left + width] for top in range(9) for left in range(9)]
    return torch.stack(crops + [crop.flip(2) for crop in crops])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("kind", "views"), [("crop", 81), ("crop-flip", 162)])
def test_each_example_gets_its_own_crop_and_every_crop_occurs(kind, views, device):
    image = torch.rand(2, 6, 7)
    scales = 1 + torch.arange(2000.0).view(-1, 1, 1, 1)
    batch = augment((image * scales).to(device), kind, torch.Generator(device).manual_seed(0))
    assert batch.is_contiguous()
    candidates, drawn = every_view(image), set()
    for example, scale in zip(batch.cpu(), scales, strict=True):
        (match,) = (candidates * scale == example).flatten(1).all(1).nonzero()
        drawn.add(int(match))
    assert drawn == set(range(views))


def test_only_the_generator_decides():
    x, state = torch.rand(8, 3, 8, 8), torch.get_rng_state()
    first, again, other = (augment(x, "crop-flip", torch.Generator().manual_seed(seed)) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_vectors_can_only_be_left_alone():
    x = torch.rand(4, 10)
    assert augment(x, "none", torch.Generator()) is x
    with pytest.raises(UsageError, match="needs images"):
        augment(x, "crop", torch.Generator())
    with pytest.raises(UsageError, match="crop-flip"):
        augment(x, "flop", torch.Generator())
