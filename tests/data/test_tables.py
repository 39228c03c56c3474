import csv
import io
import pickle

import pytest
import torch
from PIL import Image

from bench.data.arrays import split_from_arrays
from bench.data.loading import load_dataset
from bench.data.settings import LabelSource
from bench.errors import UsageError

NAMES = ("café", "dog", "eel")


@pytest.fixture
def read(tmp_path, pictures):
    (tmp_path / "images").mkdir()
    for index, image in enumerate(pictures):
        Image.fromarray(image).save(tmp_path / "images" / f"{index:03}.png")

    def with_table(rows, columns="", encoding="utf-8", delimiter=",", need_train=False, **options):
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows(rows)
        (tmp_path / "t.csv").write_bytes(text.getvalue().encode(encoding))
        return load_dataset(
            str(tmp_path / "images"), labels=f"{tmp_path}/t.csv{columns}", need_train=need_train, **options
        )

    return with_table


def table(header=("file", "label"), row=lambda i: (f"{i:03}.png", i % 3)):
    return [*([header] if header else []), *map(row, range(12))]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (table(), {}),
        (table(None), {"delimiter": " "}),
        (table(), {"delimiter": "\t", "encoding": "utf-16"}),
        ([["Labels, by Ann"], [], *table(), [], ["Total", 12]], {"delimiter": ";", "encoding": "utf-8-sig"}),
        (table(("id", "kind"), lambda i: (i, f"{i % 3}.0")), {}),
        (table(("", "Path", "Class"), lambda i: (11 - i, rf"C:\set\images\{i:03}.PNG", f" {i % 3} ")), {}),
        (table(row=lambda i: (f"{i:03}", NAMES[i % 3].upper() if i > 8 else NAMES[i % 3])), {"encoding": "cp1252"}),
        (table(("Id", "TrueLabel", "TargetClass"), lambda i: (f"{i:03}", i % 3 + 1, 1)), {"first_label": 1}),
        (table(("file", "label", "class"), lambda i: (f"{i:03}.png", 0, i % 3)), {"columns": ":File,class"}),
        ([*table(), ("000.png", 0)], {}),
    ],
)
def test_a_table_reads_as_the_arrays_do_however_it_was_saved(read, pictures, labels, rows, options):
    data = read(rows, **options)
    assert data.classes == 3 and data.test.digest() == split_from_arrays(pictures, labels).digest()
    assert data.test.part(2).names() == ["000.png", "001.png"]


def test_a_workbook(read, tmp_path, labels):
    from openpyxl import Workbook

    book = Workbook()
    for row in table(row=lambda i: (i, NAMES[i % 3])):
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    data = load_dataset(str(tmp_path / "images"), labels=str(tmp_path / "t.xlsx"), need_train=False)
    assert (data.test.labels.tolist(), data.label_names()) == (labels.tolist(), list(NAMES))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (table(row=lambda i: (f"{i:03}", i % 3 + 1)), "--first-label"),
        (table(("file", "label", "class"), lambda i: (f"{i:03}", 0, 1)), "label, class"),
        (table(("file", "digit", "predicted_class"), lambda i: (f"{i:03}", 0, 1)), "digit, predicted_class"),
        (table(("file", "label", "site"), lambda i: (f"{i:03}", "", "Oslo")), "line 2: the label is missing"),
        (table(("file", "prediction")), "true labels: prediction"),
        (table(("file", "vehicle", "site"), lambda i: (f"{i:03}", ("bus", "train")[i % 2], "x")), "vehicle, site"),
        (table(("a", "b", "label"), lambda i: (i, 11 - i, 0)), "a, b"),
        ([*table(), ("003.png", 1)], "line 5.*line 14"),
        ([*table()[:-1], ("O11.png", 2)], r"line 13.*011\.png"),
        *[([*table()[:-1], ("011.png", cell)], "line 13") for cell in ("", "N/A", "1.5", "1,000", "-1", "two")],
        ([*table()[:-1], ("011.png", 10**30)], "holds the label"),
        (table(row=lambda i: (f"other{i}", "a")), "No column"),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(read, rows, cause):
    with pytest.raises(UsageError, match=cause):
        read(rows)


def test_a_runs_names_say_where_labels_start(read, labels):
    rows = table(row=lambda i: (f"{i:03}", i % 3 + 1))
    trained = read(rows, need_train=True, first_label=1)
    assert trained.test is None
    assert read(rows, class_names=trained.class_names).test.labels.tolist() == labels.tolist()


def test_a_column_divides_the_images_and_another_gives_targets(read):
    rows = table(("id", "set", "label", "aim"), lambda i: (i, "train" if i < 8 else "Val", i % 3 + 1, 50 + i))
    data = read(rows, first_label=1, target_column="aim")
    assert (len(data.train), data.test.labels.tolist()) == (8, [2, 0, 1, 2])
    assert data.test.select(torch.tensor([3, 0])).targets.tolist() == [60, 57]


def test_a_models_class_names_match_by_any_synonym(read):
    names = ["eel", "cat", "Dog, hound", "café"]
    rows = table(row=lambda i: (i, ("café", "hound", "Eel")[i % 3]))
    assert read(rows, class_names=names).test.labels.tolist() == [3, 2, 0] * 4


def divided(title, cells):
    return table(("file", "label", title), lambda i: (f"{i:03}.png", i % 3, cells[i]))


@pytest.mark.parametrize("title", ["split", "group"])
@pytest.mark.parametrize("odd", ["", "tset", "holdout"])
def test_an_odd_cell_of_the_split_column_is_asked_about(read, title, odd):
    rows = divided(title, ["train"] * 3 + [odd] + ["train"] * 4 + ["test"] * 4)
    with pytest.raises(UsageError, match=f"line 5: the split, in the column {title}"):
        read(rows)
    data = read(rows, test_split="test")
    assert (len(data.train), len(data.test)) == (7, 4)


@pytest.mark.parametrize(
    ("title", "train", "test"), [("Usage", "Training", "PublicTest"), ("is_valid", False, True), ("partition", 0, 2)]
)
def test_a_split_column_with_other_words_needs_the_test_split_named(read, title, train, test):
    rows = divided(title, [train] * 9 + [test] * 3)
    with pytest.raises(UsageError, match=f"{title}.*--test-split"):
        read(rows)
    data = read(rows, test_split=str(test), need_train=True)
    assert (len(data.train), data.test.names()) == (9, ["009.png", "010.png", "011.png"])


def test_a_third_split_is_left_out_and_named(read):
    data = read(divided("set", ["train"] * 6 + ["dev"] * 2 + ["Test"] * 4))
    assert (len(data.train), len(data.test)) == (6, 4) and "Left out: 'dev'" in data.notices[1]


def test_an_image_in_both_splits_is_refused(read):
    with pytest.raises(UsageError, match=r"001\.png is in the train split.*line 3.*line 14"):
        read([*divided("split", ["train"] * 8 + ["test"] * 4), ("001.png", 1, "test")])


def test_a_class_that_the_test_rows_spell_otherwise_is_asked_about(read):
    def rows(spelling):
        names = ["car", "cat", "bird"] * 3 + [spelling, "cat", "bird"]
        return table(("file", "label", "split"), lambda i: (f"{i:03}", names[i], "train" if i < 9 else "test"))

    assert read(rows("C-ar")).test.labels.tolist() == [1, 2, 0]
    with pytest.raises(UsageError, match="no class 'automobile'"):
        read(rows("automobile"))


def test_trains_as_a_class_are_no_split(read):
    data = read(table(("file", "vehicle"), lambda i: (f"{i:03}", ("bus", "train", "train")[i % 3])))
    assert data.test.labels.tolist() == [0, 1, 1] * 4


def test_sheets_are_splits_and_hidden_ones_do_not_count(read, tmp_path):
    from openpyxl import Workbook

    def read_sheets(hidden=(), test_split=None, **sheets):
        book = Workbook()
        book.active.append(["Notes", "on the data"])
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            sheet.sheet_state = "hidden" if title in hidden else "visible"
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "t.xlsx")
        labels = str(tmp_path / "t.xlsx")
        return load_dataset(str(tmp_path / "images"), labels=labels, test_split=test_split, need_train=False)

    header, *rows = table()
    long, short = [header, *rows[:9]], [header, *rows[9:]]
    data = read_sheets(Train=long, Test=short)
    assert (len(data.train), len(data.test)) == (9, 3)
    assert len(read_sheets(old=long, new=short, hidden=["old"]).test) == 3
    with pytest.raises(UsageError, match=r"'old', 'new'.*--test-split"):
        read_sheets(old=long, new=short)
    assert len(read_sheets(old=long, new=short, test_split="New").test) == 3


def test_images_that_share_a_name_are_told_apart_by_their_folders(tmp_path, pictures, labels):
    folders = [f"{'train' if i < 6 else 'test' if i < 9 else 'test_ood'}/case{i}" for i in range(12)]
    for folder, image in zip(folders, pictures, strict=True):
        (tmp_path / folder).mkdir(parents=True)
        Image.fromarray(image).save(tmp_path / folder / "image.png")
    (tmp_path / "t.csv").write_text("image,label\n" + "".join(f"case{i}/image.png,{i % 3}\n" for i in range(12)))
    data = load_dataset(str(tmp_path), labels=str(tmp_path / "t.csv"))
    assert data.test.digest() == split_from_arrays(pictures[6:9], labels[6:9]).digest()


@pytest.mark.parametrize(
    ("text", "file", "columns"),
    [
        ("t.csv", "t.csv", None),
        ("t.csv:file, class/name", "t.csv", ("file", "class/name")),
        (r"C:\sets\a,b", r"C:\sets\a,b", None),
        (r"C:\sets\t.xlsx:1,2", r"C:\sets\t.xlsx", ("1", "2")),
        ("12:30/cats,dogs.csv", "12:30/cats,dogs.csv", None),
    ],
)
def test_the_value_of_labels_is_a_file_and_perhaps_two_columns(text, file, columns):
    source = pickle.loads(pickle.dumps(LabelSource(text)))
    assert (source, source.file, source.columns) == (text, file, columns)
    assert source.with_file("other.csv").columns == columns
