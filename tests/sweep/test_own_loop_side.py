import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bench

SMALL = {"arch": "fc-a", "epochs": 2, "steps": 1, "eps": 0.1, "suite": "pgd", "device": "cpu", "max_seeds": 3}
calls = []


def fit(x, y, threat, *, seed, lr=0.1, epochs=9):
    calls.append((seed, lr, epochs, x))
    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), int(y.max()) + 1))
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(epochs):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def as_set(images):
    return {image.numpy().tobytes() for image in images}


def test_a_loop_is_tuned_and_judged_as_a_built_in_side_is(performed, tmp_path, monkeypatch, capsys):
    charted = []
    monkeypatch.setattr("bench.training.loop.plot_history", lambda folder, *_: charted.append(folder))
    y = np.arange(140) % 2
    x = (np.random.default_rng(0).random((140, 1, 4, 4)) / 2).astype("float32")
    x[np.arange(140), 0, y] += 0.5
    np.savez(data := tmp_path / "data.npz", x_train=x[:100], y_train=y[:100], x_test=x[100:], y_test=y[100:])
    asked = SMALL | {"data": data, "out": tmp_path / "out", "trials": 2, "tune": {"lr": "0.05:2"}}

    report = bench.versus("at", fit, progress=True, **asked)
    assert "fit has no keyword for --arch" in capsys.readouterr().err
    seeds, rates, epochs, images = zip(*calls, strict=True)
    assert seeds == (1000, 1000, 0, 1, 2) and set(epochs) == {2}
    assert rates[0] == 0.1 != rates[1] and len(set(rates[2:])) == 1 and rates[2] in rates[:2]
    assert [len(seen) for seen in images] == [72, 72, 90, 90, 90]
    assert all(as_set(seen) <= as_set(torch.from_numpy(x[:100])) for seen in images)
    assert report.threats[0].comparisons[0].row.passes == 2 * 2 * 90
    assert len(charted) == 3 and not any("trials" in folder.parts for folder in charted)

    bench.versus("at", fit, **asked)
    assert len(calls) == 5


def test_a_loop_that_is_named_as_a_loss_is_told_the_right_words(tmp_path):
    (file := tmp_path / "mine.py").write_text("def fit(x, y, threat, *, seed): ...")
    with pytest.raises(bench.UsageError, match=r"given as trainer=.*mine.py:fit"):
        bench.versus("at", f"{file}:fit", out=tmp_path / "out")
