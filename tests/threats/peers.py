"""Other people's attacks under ℓ0, patches and rotations. Run as a script, this prints a table of docs/threats.md.

pip install adv-lib
python tests/threats/peers.py cifar10.npz
"""
# ruff: noqa: T201

import itertools
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import affine

import bench

REFERENCE = Path(__file__).parents[3] / "shared/reference"


def adv_lib_survivors(name, model, x, y, eps):
    """These attacks minimise the changed values. A point counts here if it changes few enough pixels."""
    from adv_lib import attacks

    options = {"fmn": {"norm": 0, "steps": 1000}, "pdpgd": {"norm": 0}, "vfga": {"max_iter": x.shape[1] * eps}}
    points = getattr(attacks, name)(model, x, y, targeted=False, **options.get(name, {}))
    return (model(points).argmax(1) == y) | ((points != x).any(1).sum((1, 2)) > eps)


def pgd_everywhere_survivors(model, x, y, eps, steps=100, places_at_once=112):
    """Run PGD with the patch in every place, and stop on an example as soon as it falls."""
    masks = torch.zeros((x.shape[2] - eps + 1) * (x.shape[3] - eps + 1), 1, *x.shape[2:], dtype=torch.bool)
    for mask, (top, left) in zip(masks, itertools.product(*(range(n - eps + 1) for n in x.shape[2:])), strict=True):
        mask[:, top : top + eps, left : left + eps] = True

    def falls(image, label, masks):
        content = torch.rand(len(masks), *image.shape)
        for _ in range(steps):
            logits = model(content.requires_grad_().where(masks, image))
            if (logits.argmax(1) != label).any():
                return True
            (gradient,) = torch.autograd.grad(F.cross_entropy(logits, label.expand(len(masks))), content)
            content = (content.detach() + 0.05 * gradient.sign()).clamp(0, 1)
        return False

    parts = masks[torch.randperm(len(masks))].split(places_at_once)
    return torch.tensor([not any(falls(*example, part) for part in parts) for example in zip(x, y, strict=True)])


@torch.no_grad()
def grid_survivors(model, x, y, eps, shift=3, *, stops_early):
    """Try the 31 × 5 × 5 poses of Engstrom et al. (2019), on every example or on those that still stand."""
    standing, shifts = torch.ones_like(y, dtype=torch.bool), np.linspace(-shift, shift, 5).tolist()
    for angle, *move in itertools.product(np.linspace(-eps, eps, 31).tolist(), shifts, shifts):
        for rows in (standing | (not stops_early)).nonzero()[:, 0].split(128):
            moved = affine(x[rows], angle, move, 1, [0.0], InterpolationMode.BILINEAR)
            standing[rows] &= model(moved).argmax(1) == y[rows]
    return standing


PEERS = {
    "l0": {name: partial(adv_lib_survivors, name) for name in ("sigma_zero", "fmn", "pdpgd", "vfga")},
    "patch": {"PGD-100 everywhere": pgd_everywhere_survivors},
    "spatial": {
        "the whole grid": partial(grid_survivors, stops_early=False),
        "the grid, stopping early": partial(grid_survivors, stops_early=True),
    },
}


def race(title, model, x, y, norm, eps):
    def ours(model, x, y, eps):
        return model(bench.attack(model, x, y, norm=norm, eps=eps)).argmax(1) == y

    is_correct = model(x).argmax(1) == y
    print(f"{title}, {norm} {eps}: {int(is_correct.sum())} of {len(y)} are correct")
    left = {}
    for name, survivors in ({"ours": ours} | PEERS[norm]).items():
        torch.manual_seed(0)
        began = time.process_time()
        left[name] = survivors(model, x[is_correct], y[is_correct], eps)
        seconds, missed = time.process_time() - began, int((left["ours"] & ~left[name]).sum())
        print(f"  {name}: {int(left[name].sum())} survive in {seconds:.1f} s; breaks {missed} of ours", flush=True)


def first_images(file, count):
    with np.load(file) as arrays:
        x, y = torch.from_numpy(arrays["x_test"][:count]), torch.from_numpy(arrays["y_test"][:count])
    return (x[:, None] if x.ndim == 3 else x.permute(0, 3, 1, 2)).contiguous() / 255, y.long()


def reference_model(file, arch, shape):
    model = bench.load(REFERENCE / file, arch=f"{REFERENCE}/nets.py:{arch}", normalize="none", shape=shape)
    return model.requires_grad_(False)


if __name__ == "__main__":
    torch.set_num_threads(1)
    cifar = reference_model("small_bn_l2.pt", "small_bn", (3, 32, 32))
    mnist = reference_model("mnist_cnn.pth", "mnist_cnn", (1, 28, 28))
    race("small_bn", cifar, *first_images(sys.argv[1], 100), "l0", 5)
    race("mnist_cnn", mnist, *first_images(REFERENCE / "mnist-1000.npz", 100), "l0", 6)
    race("small_bn", cifar, *first_images(sys.argv[1], 1000), "spatial", 30)
    race("small_bn", cifar, *first_images(sys.argv[1], 50), "patch", 5)
