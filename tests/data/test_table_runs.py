"""Training and evaluating on a table, and by the mean over classes."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

import bench
from bench.errors import UsageError
from bench.records.result import Result

pytestmark = pytest.mark.usefixtures("no_plots")
NUMBERS = ["age", "glucose", "weight"]
LINEAR = """
import torch

def Net(num_classes=2):
    layer = torch.nn.Linear(5, 2)
    layer.bias.data = torch.tensor([0.0, 100.0])  # Until weights are loaded, it gives one answer.
    return layer
"""


def patients(count, seed):
    random = np.random.default_rng(seed)
    numbers = random.normal([50, 100, 0.08], [15, 20, 0.01], (count, 3)).round(4)
    frame = pd.DataFrame(numbers, columns=NUMBERS).assign(sex=random.choice(["female", "male"], count))
    risk = frame.glucose + frame.age / 2 + random.normal(0, 8, count)
    return frame.assign(outcome=np.where(risk > 135, "ill", "well"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    patients(300, 0).to_csv(folder / "patients.csv", index=False)
    columns = {"label_column": "outcome", "fixed": "age"}
    recipe = {"norm": "linf", "epochs": 3, "schedule": "constant", "batch_size": 32, "steps": 2, "val_size": 60}
    with patch("bench.training.loop.plot_history"):
        return bench.train(folder / "run", data=folder / "patients.csv", balanced=True, **columns, **recipe).folder


@pytest.fixture
def evaluate(run, tmp_path):
    def evaluate(table, **keywords):
        table.to_csv(tmp_path / "other.csv", index=False)
        return bench.evaluate_checkpoint(run, tmp_path, data=tmp_path / "other.csv", suite="verdict", **keywords)

    return evaluate


def test_a_linear_model_gets_its_exact_robust_accuracy_and_its_columns_effects(tmp_path):
    train, test, eps = patients(25, 1), patients(150, 2), 0.1
    pd.concat([train.assign(split="train"), test.assign(split="test")]).to_csv(tmp_path / "t.csv", index=False)
    weights, bias = np.array([-0.05, -0.1, 50, 0.2, 0]), 10.3
    state = {"weight": torch.tensor(np.stack([0 * weights, weights])), "bias": torch.tensor([0, bias])}
    torch.save(state, tmp_path / "model.pt")
    (tmp_path / "net.py").write_text(LINEAR)
    result = bench.evaluate_checkpoint(
        tmp_path / "model.pt",
        tmp_path,
        arch=f"{tmp_path}/net.py:Net",
        data=tmp_path / "t.csv",
        label_column="outcome",
        fixed=["age"],
        norm="linf",
        suite="fast",
        eps=eps,
        save_adversarial=tmp_path / "breaks.npz",
    )

    x, signs = pd.get_dummies(test.drop(columns="outcome")).to_numpy(float), np.where(test.outcome == "well", 1, -1)
    low, high = train[NUMBERS].min().to_numpy(), train[NUMBERS].max().to_numpy()
    assert ((x[:, :3] < low) | (x[:, :3] > high)).any()
    worst, radii = x.copy(), eps * (high - low) * [0, 1, 1]
    moved = x[:, :3] - signs[:, None] * np.sign(weights[:3]) * radii
    worst[:, :3] = moved.clip(np.minimum(low, x[:, :3]), np.maximum(high, x[:, :3]))
    clean, robust = (signs * (rows @ weights + bias) > 0 for rows in (x, worst))
    assert [kept == "1" for kept in result.outcomes["best_known"]] == robust.tolist()
    assert not result.flags

    saved, broken = np.load(tmp_path / "breaks.npz"), clean & ~robust
    assert broken.sum() > 10 and np.array_equal(saved["x_clean"], x)
    assert np.array_equal(saved["x_adv"][:, [0, 3, 4]], x[:, [0, 3, 4]])
    moves = saved["x_adv"] - x
    assert (np.abs(moves[:, :3]) <= 1.0001 * radii).all()
    assert np.array_equal(signs * (saved["x_adv"] @ weights + bias) > 0, robust)
    harm = (-signs[:, None] * moves * weights).sum(0)
    effects = {column.title: column.effect for column in result.moved_columns}
    assert effects == pytest.approx(
        {"glucose": 100 * harm[1] / harm.sum(), "weight": 100 * harm[2] / harm.sum()}, abs=0.1
    )
    assert list(tmp_path.glob("results/*.columns.png"))
    assert Result.from_dict(result.to_dict()).moved_columns == result.moved_columns


def test_another_file_is_read_as_the_training_rows_were(run, evaluate):
    new, model = patients(80, 3), bench.load(run)
    predicted = np.array(model.classes)[model(model.encode(new.drop(columns="outcome"))).argmax(1)]
    result = evaluate(new)
    assert [kept == "1" for kept in result.outcomes["clean"]] == list(predicted == new.outcome)
    assert result.balanced and result.threat.fixed == ("age",) and result.threat.eps == 0.05
    assert result.mean_over_classes["clean"] == pytest.approx(100 * balanced_accuracy_score(new.outcome, predicted))
    assert result.mean_over_classes["clean"] > 65

    # Alone, these rows would have other ranges, one category and one class.
    some = ((new.sex == "male") & (new.outcome == "well")).to_numpy()
    part = evaluate(new[some].iloc[:, ::-1].assign(note="seen"))
    assert part.outcomes["best_known"] == "".join(np.array(list(result.outcomes["best_known"]))[some])


def test_the_divided_table_is_known_again_and_an_edited_one_is_refused(evaluate):
    table = patients(300, 0)
    assert evaluate(table.sample(frac=1, random_state=0).iloc[:, ::-1]).examples == 60
    with pytest.raises(UsageError, match=r"of the 299 test examples were among .* --test-split all"):
        evaluate(table[1:])
    assert "seen_in_training" in [flag.code for flag in evaluate(table[1:], test_split="all").flags]


def test_rows_that_the_initial_weights_saw_are_found_under_other_ranges(run, tmp_path):
    given = {"data": patients(300, 0)[:100], "label_column": "outcome", "epochs": 1, "eps": 0}
    result = bench.evaluate_checkpoint(bench.train(tmp_path, init=run, **given).folder, suite="verdict")
    assert "seen_in_training" in [flag.code for flag in result.flags]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.drop(columns="weight"), "no column 'weight', on which the model was trained"),
        (lambda table: table.drop(columns="outcome"), "no column 'outcome', which held the labels"),
        (lambda table: table.assign(sex="F"), "line 2, column 'sex': .* no category 'F'"),
        (lambda table: table.assign(outcome="cured"), "line 2, column 'outcome': .* no class 'cured'"),
    ],
)
def test_a_table_that_does_not_fit_the_model_is_refused(evaluate, change, message):
    with pytest.raises(UsageError, match=message):
        evaluate(change(patients(20, 3)))


def test_balanced_validation_gives_a_constant_answer_half(tmp_path):
    (tmp_path / "net.py").write_text(LINEAR)
    given = {"data": patients(100, 0), "label_column": "outcome", "arch": f"{tmp_path}/net.py:Net", "epochs": 1}
    plain, balanced = (
        bench.train(tmp_path / str(on), balanced=on, lr=1e-6, **given).history[0] for on in (False, True)
    )
    assert plain["val_clean"] > 60 and (balanced["val_clean"], balanced["val_robust"]) == (50, 50)


def test_training_moves_no_fixed_column(tmp_path):
    moves = []

    def loss(model, x, x_adv, y):
        moves.append((x_adv - x).abs().amax(0))
        return torch.nn.functional.cross_entropy(model(x_adv), y, reduction="none")

    table = {"data": patients(100, 0), "label_column": "outcome", "fixed": ["age"]}
    bench.train(tmp_path, method=loss, norm="linf", epochs=1, **table)
    assert moves[-1].tolist() == pytest.approx([0, 0.05, 0.05, 0, 0], abs=1e-6)
