"""Made-up files under the names that the manual uses. Those of public data sets have the real layouts and counts."""

import ast
import csv
import shutil
from fnmatch import fnmatch
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from zlib import crc32

import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import torch
from PIL import Image

import bench
from bench.models.registry import build_network
from tests.manual.pages import PAGES, ROOT, blocks, definitions

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
NETS = """
from bench.models.registry import build_network

def risk():
    return build_network("mlp", (4,), 2)

def resnet2b():
    return build_network("small-cnn", (3, 32, 32), 10)
"""


@cache
def cifar10(train):
    """Each class is one shade of grey under noise. A few updates learn that, and a wrong normalisation spoils it."""
    count, generator = 50_000 if train else 10_000, np.random.default_rng(train)
    labels = generator.permutation(count) % 10
    images = generator.bit_generator.random_raw(count * 384).view(np.uint8).reshape(count, 32, 32, 3)
    images >>= 2
    images += (20 * labels).astype(np.uint8)[:, None, None, None]
    return images, labels


def torchvision_cifar10(root, train, download):
    images, labels = cifar10(train)
    return SimpleNamespace(data=images, targets=labels.tolist(), classes=CLASSES)


def torchvision_cifar100(root, train, download):
    images, shades = cifar10(train)
    labels = 10 * shades + np.arange(len(shades)) % 10
    return SimpleNamespace(data=~images, targets=labels.tolist(), classes=[f"class {n}" for n in range(100)])


def some_images(count, train=False):
    images, labels = cifar10(train)
    return images[:count], labels[:count]


def arrays(path, train=None, test=None):
    (x_train, y_train), (x_test, y_test) = some_images(train, True), some_images(test)
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)


def corruptions(folder):
    """The files are sparse: they have CIFAR-10-C's 50,000 rows, and take no room."""
    folder.mkdir()
    np.save(folder / "labels.npy", np.tile(cifar10(False)[1], 5).astype(np.uint8))
    for name in ("fog", "gaussian_noise"):
        np.lib.format.open_memmap(folder / f"{name}.npy", "w+", np.uint8, (50_000, 32, 32, 3))


def class_folders(folder, *splits):
    for place, split in enumerate(splits):
        images, labels = (part[100 * place :] for part in some_images(100 * place + 80))
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            (folder / split / CLASSES[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / split / CLASSES[label] / f"{number:03}.jpg", quality=95)


def loose_images(folder):
    folder.mkdir()
    for number, image in enumerate(some_images(80)[0]):
        Image.fromarray(image).save(folder / f"{number:03}.png")


def label_rows(heading):
    return [heading, *([f"{number:03}.png", CLASSES[label]] for number, label in enumerate(some_images(80)[1]))]


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def label_workbook(path):
    workbook = openpyxl.Workbook()
    for row in label_rows(["file", "species"]):
        workbook.active.append(row)
    workbook.save(path)


def parquet(path):
    files = sorted(made("images", path.parent).iterdir())
    images = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    pyarrow.parquet.write_table(pyarrow.table({"image": images, "label": some_images(80)[1]}), path)


def runs(folder):
    settings = {"data": "cifar10", "arch": "fc-a", "epochs": 2, "train_size": 160, "val_size": 16, "batch_size": 32}
    for method in ("at", "trades"):
        run = bench.train(folder / f"{method}-0", method=method, lr=0.03, steps=1, keep_every=2, plain=True, **settings)
        bench.evaluate_checkpoint(run.folder, suite="pgd", n=8, plain=True)


def bare_weights(path):
    """They are trained, because bench finds a file's activation and normalisation by trying them."""
    images, labels = some_images(960, train=True)
    batches = (torch.from_numpy(images).permute(0, 3, 1, 2) / 255).split(32)
    network = build_network("small-cnn", (3, 32, 32), 10)
    optimizer = torch.optim.Adam(network.parameters(), 0.002)
    for x, y in zip(batches, torch.from_numpy(labels).split(32), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    torch.optim.swa_utils.update_bn(batches[:8], network)
    torch.save(network.state_dict(), path)


def outside_checkpoints(folder):
    for name in ("at/seed0.pt", "at/seed1.pt", "trades/seed0.pt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        other_weights(folder / name, folder.parent)


def other_weights(path, store=None):
    """Every file gets weights that differ a little, since copies would count as one model."""
    weights = torch.load(made("model.pt", store or path.parent))
    torch.manual_seed(crc32("/".join(path.parts[-2:]).encode()))
    last = list(weights)[-1]
    torch.save(weights | {last: weights[last] + 0.01 * torch.randn_like(weights[last])}, path)


def patients(seed):
    generator = np.random.default_rng(seed)
    numbers = {"age": generator.integers(20, 80, 200), "glucose": generator.uniform(60, 160, 200)}
    table = pd.DataFrame(numbers).assign(sex=generator.choice(["female", "male"], 200))
    return table.assign(outcome=np.where(table.glucose > 110, "ill", "well"))


def audio(path):
    x, y = np.random.default_rng(0).uniform(-1, 1, (60, 100)), np.arange(60) % 2
    np.savez(path, x_train=x[:50], y_train=y[:50], x_test=x[50:], y_test=y[50:])


MAKERS = {
    **dict.fromkeys(["a.pt", "b.pt", "c.pt"], other_weights),
    "CIFAR-10-C": corruptions,
    "audio.npz": audio,
    "camelyon": lambda folder: class_folders(folder, "train", "test", "test_ood"),
    "cifar10.npz": arrays,
    "ck": outside_checkpoints,
    "flowers": lambda folder: class_folders(folder, "train", "test"),
    "images": loose_images,
    "labels.csv": lambda path: write_csv(path, label_rows(["file", "label"])),
    "labels.xlsx": label_workbook,
    "mine.npz": lambda path: arrays(path, 200, 50),
    "model.pt": bare_weights,
    "nets.py": lambda path: path.write_text(NETS),
    "new_patients.xlsx": lambda path: patients(1).to_excel(path, index=False),
    "patients.csv": lambda path: patients(0).to_csv(path, index=False),
    "risk.pt": lambda path: torch.save(build_network("mlp", (4,), 2).state_dict(), path),
    "runs": runs,
    "sticker.png": lambda path: Image.fromarray(np.tri(32, dtype=bool)).save(path),
    "test.parquet": parquet,
}


def made(name, store):
    """Make a stand-in once, and keep it in `store` for the commands that follow."""
    if not (store / name).exists():
        MAKERS[name](store / name)
    return store / name


def provide(command, store):
    """Put into the working folder whatever the command reads."""
    words = command.words
    for before, word in pairwise(words):
        if before == "--out":
            continue
        for part in word.replace(",", " ").replace("=", " ").removeprefix("transfer:").split():
            _provide_path(Path(part.partition(":")[0]), command, store)


def _provide_path(path, command, store):
    if path.exists():
        return
    if path == Path("runs/patients"):
        bench.train(path, data=made("patients.csv", store), label_column="outcome", epochs=1, plain=True)
    elif path.parts[0] == "runs":
        known = [run for run in made("runs", store).iterdir() if len(path.parts) == 1 or fnmatch(run.name, path.name)]
        for run in known:
            shutil.copytree(run, Path("runs", run.name))
        if not known:
            shutil.copytree(store / "runs/at-0", Path(*path.parts[:2]))
    elif path.parts[0] in MAKERS:
        if not Path(path.parts[0]).exists():
            Path(path.parts[0]).symlink_to(made(path.parts[0], store))
    elif (ROOT / path).is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, path)
    elif path.name == "mine.py":
        # Where two pages define one name, the command's page comes last and so wins.
        pages = [*PAGES, *filter(None, [command.page])]
        path.write_text("\n".join(ast.unparse(node) for page in pages for node in definitions(page)))
    elif path.name == "mine.toml":
        path.write_text(blocks(command.page or ROOT / "docs/sweeps.md", "toml")[0])
        _provide_path(Path("mine.py"), command, store)
