import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter


@pytest.fixture(scope="session")
def pictures():
    """Twelve smooth uint8 NHWC images whose channels correlate, as a photograph's do."""
    random = np.random.default_rng(0)
    noise = random.normal(size=(12, 16, 16, 1)) + 0.3 * random.normal(size=(12, 16, 16, 3))
    return (gaussian_filter(noise, (0, 1.5, 1.5, 0)) * 200 + 128).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="session")
def labels():
    return np.arange(12) % 3


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "set.npz", **arrays)
        return str(tmp_path / "set.npz")

    return save


@pytest.fixture
def save_folder(pictures, labels):
    def save(root, names=("cat", "dog", "eel"), images=pictures, suffix=".png"):
        for index, (image, label) in enumerate(zip(images, labels, strict=False)):
            (root / names[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / names[label] / f"{index:02}{suffix}")
        return str(root)

    return save
