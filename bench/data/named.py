"""The data sets known by name: scikit-learn's digits and torchvision's small image sets."""

import os
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import numpy as np
import torch

from bench.data.arrays import checked_split
from bench.data.split import ArraySplit, Dataset
from bench.errors import UsageError

DIGITS_TEST_SIZE = 360


@dataclass(frozen=True)
class Download:
    torchvision_class: str
    classes: int
    augmentation: str
    files: str
    subfolder: str = ""


IDX_FILES = "{train,t10k}-images-idx3-ubyte.gz and {train,t10k}-labels-idx1-ubyte.gz"
DOWNLOADS = {
    "cifar10": Download("CIFAR10", 10, "crop-flip", "cifar-10-python.tar.gz"),
    "cifar100": Download("CIFAR100", 100, "crop-flip", "cifar-100-python.tar.gz"),
    "mnist": Download("MNIST", 10, "none", IDX_FILES, "MNIST/raw"),
    "fashion-mnist": Download("FashionMNIST", 10, "none", IDX_FILES, "FashionMNIST/raw"),
    "svhn": Download("SVHN", 10, "crop", "train_32x32.mat and test_32x32.mat"),
}


def read_digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    whole = ArraySplit(torch.from_numpy(digits.images / 16).float()[:, None], torch.from_numpy(digits.target).long())
    # RandomState's stream is frozen across NumPy versions.
    order = torch.from_numpy(np.random.RandomState(0).permutation(len(whole)))
    return Dataset("digits", 10, whole.select(order[DIGITS_TEST_SIZE:]), whole.select(order[:DIGITS_TEST_SIZE]), "none")


def read_torchvision(name: str, data_dir: Path | None, need_train: bool) -> Dataset:
    download = DOWNLOADS[name]
    root = (data_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "bench" / "data").expanduser()
    splits, names = {}, list[str]()
    for part in ("test", "train"):
        try:
            splits[part], names = _torchvision_split(name, root, part)
        except (OSError, RuntimeError, EOFError, HTTPException) as error:
            if part == "test" or need_train:
                raise UsageError(
                    f"Could not download {name}. Put {download.files} in {root / download.subfolder}, "
                    "or name the folder that has the data with --data-dir."
                ) from error
    labels = {} if name == "mnist" else {title: label for label, title in enumerate(names)}
    return Dataset(
        name, download.classes, splits.get("train"), splits["test"], download.augmentation, class_names=labels
    )


def _torchvision_split(name: str, root: Path, part: str) -> tuple[ArraySplit, list[str]]:
    """Return the split and the names of its classes."""
    from torchvision import datasets

    reader = getattr(datasets, DOWNLOADS[name].torchvision_class)
    if name == "svhn":
        data = reader(str(root), split=part, download=True)
        return checked_split(data.data, data.labels, name, name), []
    data = reader(str(root), train=part == "train", download=True)
    return checked_split(data.data, data.targets, name, name), list(getattr(data, "classes", []))
