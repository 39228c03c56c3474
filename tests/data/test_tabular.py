"""Reading a table with one example a row."""

import numpy as np
import pandas as pd
import pytest
import torch

from bench.data.loading import load_dataset
from bench.errors import UsageError


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "patient_id": range(100, 150),
            "age": random.integers(20, 80, 50),
            "sex": random.choice(["female", "male"], 50),
            "income": random.integers(900, 90_000, 50) + 0.5,
            "outcome": ["ill"] * 10 + ["well"] * 40,
        }
    )


@pytest.fixture
def read(tmp_path):
    def read(table, **keywords):
        (tmp_path / "t.csv").write_text(table if isinstance(table, str) else table.to_csv(index=False))
        return load_dataset(str(tmp_path / "t.csv"), **{"label_column": "outcome"} | keywords)

    return read


def with_cell(frame, column, value):
    """Change line 5 of the file."""
    changed = frame.astype(object)
    changed.loc[3, column] = value
    return changed


def test_rows_are_pandas_dummies_scaled_by_the_training_range(read, frame):
    data = read(frame, fixed=["Age"])
    dummies = pd.get_dummies(frame[["age", "sex", "income"]]).astype(float)
    train, test = (dummies.iloc[np.array(split.lines) - 2] for split in (data.train, data.test))
    assert data.test.examples.numpy() == pytest.approx(((test - train.min()) / (train.max() - train.min())).values)
    assert data.table.inputs == ["age", "income", "sex=female", "sex=male"]
    assert data.table.mask == (0, 1, 0, 0)
    assert data.label_names() == ["ill", "well"]
    assert data.test.labels.bincount().tolist() == [2, 8]
    assert "a fixed fifth of each class" in " ".join(data.notices)


def test_every_way_of_saving_gives_the_same_examples(read, frame, tmp_path):
    expected = read(frame).test.digest()
    frame.to_excel(tmp_path / "t.xlsx", index=False, startrow=2)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_csv(tmp_path / "german.csv", sep=";", decimal=",", encoding="utf-16")
    for name in ("t.xlsx", "t.parquet", "german.csv"):
        assert load_dataset(str(tmp_path / name), label_column="outcome").test.digest() == expected, name
    dollars = frame.assign(income=frame.income.map("${:,.2f}".format))
    with_notes = "Patients of 2024\n\n" + dollars.to_csv(index=False) + "\nSource: our clinic\n"
    for table in (with_notes, with_cell(frame, "outcome", "Ill."), with_cell(frame, "sex", frame.sex[3].upper())):
        assert read(table).test.digest() == expected
    assert read(frame.assign(age=12 * frame.age)).test.digest() != expected


def test_the_test_rows_do_not_depend_on_any_order_and_have_no_copy_in_training(read, frame):
    def incomes(split):
        return sorted(split.rows[:, split.encoding.inputs.index("income")].tolist())

    shuffled = frame.sample(frac=1, random_state=0).iloc[:, ::-1]
    assert incomes(read(shuffled).test) == incomes(read(frame).test)
    data = read(pd.concat([frame, frame[::2]]))
    assert not set(incomes(data.test)) & set(incomes(data.train))


def test_a_stated_split_is_kept_and_only_its_training_rows_give_the_range(read, frame, tmp_path):
    frame.loc[0, "age"] = 200
    is_test = frame.index % 2 == 0
    by_column = read(frame.assign(split=np.where(is_test, "test", "train")))
    (folder := tmp_path / "parts").mkdir()
    frame[~is_test].to_csv(folder / "train.csv", index=False)
    frame[is_test].iloc[:, ::-1].to_csv(folder / "test.csv", index=False)
    assert load_dataset(str(folder), label_column="outcome").test.digest() == by_column.test.digest()
    ages = frame.age[~is_test]
    assert float(by_column.test.examples[0, 0]) == pytest.approx((200 - ages.min()) / (ages.max() - ages.min()))


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("income", "", "the value is missing"),
        ("income", "n/a", "the value is missing"),
        ("sex", "", "the value is missing"),
        ("income", "about 30", "'about 30' is no number"),
        ("income", "12,5", "'12,5' has a decimal comma"),
        ("age", "1,234", "'1,234' could mean 1.2340 or 1234"),
        ("outcome", "", "the label is missing"),
        ("outcome", "NA", "'NA' is no label"),
        ("outcome", "il", "no other row has the class 'il'"),
    ],
)
def test_a_doubtful_cell_is_named(read, frame, column, value, message):
    with pytest.raises(UsageError, match=f"t.csv, line 5, column '{column}': {message}"):
        read(with_cell(frame, column, value))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"label_column": None}, "not clear which column .* --label-column 'outcome'"),
        ({"label_column": "outcom"}, "Did you mean '?outcome"),
        ({"label_column": "patient_id"}, "holds no classes"),
        ({"fixed": ["height"]}, "no column 'height'"),
        ({"value_range": (-1, 1)}, "--range is for a file of arrays"),
    ],
)
def test_a_mistaken_flag_is_refused(read, frame, keywords, message):
    with pytest.raises(UsageError, match=message):
        read(frame, **keywords)


def test_a_copy_of_the_labels_is_refused_until_it_is_left_out(read, frame):
    frame["code"] = (frame.outcome == "ill").astype(int)
    with pytest.raises(UsageError, match=r"'code' .* repeats the labels"):
        read(frame)
    assert "code" not in read(frame, ignore=["code"]).table.columns


def test_numbered_classes(read, frame):
    assert read(frame.assign(outcome=[10, 2, -1, 2, 2] * 10)).class_names == {"-1": 0, "2": 1, "10": 2}
    # A model that was trained elsewhere has an output for a class that this table lacks.
    assert read(frame.assign(outcome=[0, 2] * 25), need_train=False).class_names == {"0": 0, "2": 2}
    with pytest.raises(UsageError, match="--first-label"):
        read(frame.assign(outcome=[1, 2] * 25), need_train=False)


def test_arrays_in_a_stated_range_keep_their_values(npz):
    x = np.random.default_rng(0).uniform(-1, 1, (6, 64)).astype(np.float32)
    file = npz(x_train=x, y_train=np.arange(6) % 2)
    assert torch.equal(load_dataset(file, value_range=(-1, 1)).train.inputs(torch.arange(6)), torch.from_numpy(x))
    with pytest.raises(UsageError, match=r"outside --range -0.5,1"):
        load_dataset(file, value_range=(-0.5, 1))
    with pytest.raises(UsageError, match=r"normalisation goes in --normalize.* --range"):
        load_dataset(file)
