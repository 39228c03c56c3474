import pytest
import torch

from bench.data.flat_images import restore_images
from bench.data.loading import load_dataset


def restored(x):
    return restore_images([x.reshape(len(x), -1)])[0]


@pytest.mark.parametrize("count", [1, 10, 5000])
def test_real_photographs_in_either_order(cifar10_npz, count):
    x = load_dataset(str(cifar10_npz)).test.examples[:count]
    assert torch.equal(restored(x), x)
    assert torch.equal(restored(x.permute(0, 2, 3, 1)), x)


def test_digits_even_on_noise():
    digits = load_dataset("digits").test.examples
    assert torch.equal(restored(digits), digits)
    large = torch.nn.functional.pad(torch.nn.functional.interpolate(digits, size=16, mode="bilinear"), (6,) * 4)
    assert restored(torch.maximum(large, torch.rand_like(large))).shape == large.shape


@pytest.mark.parametrize("documents", [20, 2000])
@pytest.mark.parametrize("words", [784, 3072, 1000])
def test_word_weights_stay_vectors(documents, words):
    frequency, length = 0.5 / torch.randperm(words).add(1).sqrt(), torch.rand(documents, 1) * 4
    present = (torch.rand(documents, words) < frequency * length).float()
    with_bigrams = present + present.roll(1, 1)
    for counts in (present, with_bigrams):
        assert restored(torch.nn.functional.normalize(counts * -frequency.log())).shape == (documents, words)


def test_tables_stay_vectors():
    assert restored(torch.rand(100, 1).expand(100, 16)).shape == (100, 16)
    assert restored((torch.rand(100, 1) + torch.rand(100, 64)) / 2).shape == (100, 64)


def test_dense_bytes_are_pixels_even_without_structure():
    x = torch.randint(256, (20, 3, 8, 8), dtype=torch.uint8)
    assert torch.equal(restored(x), x)


@pytest.mark.parametrize("kind", ["noise", "smooth series"])
def test_columns_that_only_look_like_an_image_are_not_augmented(npz, kind):
    noise = torch.rand(200, 192 + 39)
    x = noise[:, :192] if kind == "noise" else noise.unfold(1, 40, 1).mean(2)
    data = load_dataset(npz(x_train=(255 * x).byte(), y_train=torch.arange(200) % 2))
    assert data.augmentation == "none" and "--layout stored" in data.notices[0]
