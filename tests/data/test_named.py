import gzip
import hashlib
import struct
from urllib.error import URLError

import numpy as np
import pytest
import torch
from scipy.io import savemat

from bench.data.arrays import split_from_arrays
from bench.data.loading import load_dataset
from bench.errors import UsageError


@pytest.fixture
def offline(monkeypatch):
    from torchvision import datasets

    def refuse(*args, **kwargs):
        raise URLError("no network")

    monkeypatch.setattr(datasets.utils, "_get_redirect_url", lambda url, **kwargs: url)
    monkeypatch.setattr(datasets.utils, "_urlretrieve", refuse)
    monkeypatch.setattr("urllib.request.urlopen", refuse)
    return datasets


def test_digits_have_a_fixed_disjoint_split():
    data = load_dataset("Digits")
    assert (len(data.train), len(data.test), data.test.shape, data.augmentation) == (1437, 360, (1, 8, 8), "none")
    assert data.test.labels.bincount().tolist() == [27, 35, 36, 29, 30, 40, 44, 39, 39, 41]
    images = torch.cat([data.train.examples, data.test.examples])
    assert len(images.unique(dim=0)) == 1797 and (images.min(), images.max()) == (0, 1)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("CIFAR-10", "cifar-10-python.tar.gz"),
        ("cifar100", "cifar-100-python.tar.gz"),
        ("MNIST", "images-idx3-ubyte.gz"),
        ("FashionMNIST", "images-idx3-ubyte.gz"),
        ("svhn", "test_32x32.mat"),
    ],
)
def test_without_a_network_one_line_says_where_the_files_go(offline, tmp_path, capsys, name, file):
    with pytest.raises(UsageError) as error:
        load_dataset(name, data_dir=tmp_path)
    message = str(error.value)
    assert file in message and str(tmp_path) in message and "\n" not in message
    assert capsys.readouterr().out == ""


def test_files_put_where_the_message_says_are_used(offline, tmp_path, monkeypatch, pictures, labels):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = tmp_path / "bench" / "data" / "MNIST" / "raw"
    with pytest.raises(UsageError) as error:
        load_dataset("mnist")
    assert f"in {folder}," in str(error.value)
    resources = []
    for name, _ in offline.MNIST.resources:
        array = pictures[..., 0] if "images" in name else labels.astype(np.uint8)
        content = gzip.compress(struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes())
        (folder / name).write_bytes(content)
        resources.append((name, hashlib.md5(content).hexdigest()))
    monkeypatch.setattr(offline.MNIST, "resources", resources)
    data = load_dataset("mnist")
    assert data.train.digest() == split_from_arrays(pictures[..., 0], labels).digest()
    assert (data.name, data.classes, data.augmentation) == ("mnist", 10, "none")


def test_svhn_is_never_flipped_and_evaluates_without_its_training_file(
    offline, tmp_path, monkeypatch, pictures, labels
):
    file = tmp_path / "test_32x32.mat"
    savemat(file, {"X": pictures.transpose(1, 2, 3, 0), "y": np.where(labels == 0, 10, labels)[:, None]})
    monkeypatch.setitem(offline.SVHN.split_list, "test", ["", file.name, hashlib.md5(file.read_bytes()).hexdigest()])
    data = load_dataset("svhn", data_dir=tmp_path, need_train=False)
    assert (data.augmentation, data.train) == ("crop", None)
    assert data.test.digest() == split_from_arrays(pictures, labels).digest()


@pytest.mark.parametrize(
    ("typo", "message"),
    [
        ("Cifra10", r"did you mean cifar10\?"),
        ("fashion", r"did you mean fashion-mnist\?"),
        ("flower.npz", r"did you mean flowers\.npz\?"),
        ("nowhere/cifar10.npz", "no data set, file or folder 'nowhere/cifar10.npz'"),
        ("table.json", "data is a table .* an .npz file"),
    ],
)
def test_unknown_sources(tmp_path, monkeypatch, typo, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flowers.npz").touch()
    (tmp_path / "table.json").touch()
    with pytest.raises(UsageError, match=message):
        load_dataset(typo)


def test_a_published_set_takes_the_labels_that_a_model_has_for_its_names(monkeypatch, pictures, labels):
    class Published:
        classes = ("plane", "car", "bird")

        def __init__(self, *args, **kwargs):
            self.data, self.targets = pictures, labels

    monkeypatch.setattr("torchvision.datasets.CIFAR10", Published)
    data = load_dataset("cifar10", class_names={"bird": 0, "car": 1, "plane": 2})
    assert data.test.labels.tolist() == data.train.labels.tolist() == [2, 1, 0] * 4
    with pytest.raises(UsageError, match=r"'car'.*--class-order listed"):
        load_dataset("cifar10", class_names={"auto": 0, "bird": 1, "plane": 2})
