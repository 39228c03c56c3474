"""The built-in augmentations. `names` may hold any of them, and each function applies only those that it implements."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.errors import UsageError
from bench.wording import dimensions

PADDING = 4
PER_IMAGE = {"resized-crop", "randaugment"}  # These are slow, so they belong in a loader's workers.
MIXING = {"mixup", "cutmix"}
# torchvision's 0.08 is for a long run from scratch, and leaves nothing of a small image.
_AREA_OF_A_CROP = (0.35, 1.0)


def check_fits(names: Collection[str], shape: tuple[int, ...], value_range: tuple[float, float] | None = None) -> None:
    for name in sorted(set(names) - {"none", "mixup"}):
        if value_range and name in PER_IMAGE:
            raise UsageError(f"--augment {name} is for pixels in [0, 1], and so cannot be used with --range.")
        if value_range and name == "crop" and not value_range[0] <= 0 <= value_range[1]:
            raise UsageError("--augment crop fills the borders with 0, which is outside --range.")
        if len(shape) != 3:
            raise UsageError(f"--augment {name} needs images, and these examples are {dimensions(shape)} values.")
        if name == "randaugment" and shape[0] not in (1, 3):
            raise UsageError(f"--augment {name} needs grey or RGB images, and these have {shape[0]} channels.")


def image_transform(names: Collection[str], shape: tuple[int, ...]) -> Callable[[Tensor, int], Tensor]:
    """Return a function that augments one image on the CPU, given a seed.

    It returns an image of `shape`. It accepts another size only if `names` includes the resized crop.
    """
    from torchvision.transforms import v2

    steps = []
    if "resized-crop" in names:
        steps.append(v2.RandomResizedCrop(shape[1:], _AREA_OF_A_CROP))
    if "randaugment" in names:
        steps.append(v2.RandAugment())

    def transform(image: Tensor, seed: int) -> Tensor:
        with _seeded(seed):
            for step in steps:
                image = step(image)
        return image.clamp(0, 1) if image.is_floating_point() else image

    return transform


def cropped_and_flipped(x: Tensor, names: Collection[str], generator: torch.Generator) -> Tensor:
    """Shift each example by up to four pixels, with black borders, and mirror half of them. One gather does both."""
    if "crop" not in names and "flip" not in names:
        return x
    count, channels, height, width = x.shape

    def mirrored() -> Tensor:
        return torch.randint(2, (count, 1), generator=generator, device=x.device, dtype=torch.bool)

    if "crop" not in names:
        return torch.where(mirrored()[..., None, None], x.flip(3), x)
    top, left = torch.randint(2 * PADDING + 1, (2, count, 1), generator=generator, device=x.device)
    rows = top + torch.arange(height, device=x.device)
    columns = left + torch.arange(width, device=x.device)
    if "flip" in names:
        columns = torch.where(mirrored(), columns.flip(1), columns)
    positions = torch.add(columns[:, None, :], rows[:, :, None], alpha=width + 2 * PADDING)
    padded = F.pad(x, (PADDING,) * 4).flatten(2)
    return padded.gather(2, positions.flatten(1)[:, None].expand(-1, channels, -1)).view(x.shape)


def mixed(x: Tensor, y: Tensor, names: Collection[str], alpha: float, classes: int, seed: int) -> tuple[Tensor, Tensor]:
    """Blend each example with the one before it, and return soft labels. Given both mixup and cutmix, draw one."""
    from torchvision.transforms import v2

    ways: dict[str, Any] = {"mixup": v2.MixUp, "cutmix": v2.CutMix}
    with _seeded(seed):
        mix = v2.RandomChoice([way(alpha=alpha, num_classes=classes) for name, way in ways.items() if name in names])
        blend, y = mix(x if x.ndim == 4 else x.reshape(len(x), 1, 1, -1), y)
    return blend.reshape(x.shape), y


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """torchvision draws from the CPU's global generator."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield
