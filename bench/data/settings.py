"""The settings that say how data is read. Training and evaluation share them."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bench.data.file_names import TABLE_SUFFIXES
from bench.settings import choice, setting, switch, text, whole
from bench.threats.limits import range_ends, range_text

GROUP = "data"


class LabelSource(str):
    """The value of `--labels`: FILE, or FILE:IMAGE_COLUMN,LABEL_COLUMN.

    It is also the text that the user typed, so it is stored and compared like any other setting.
    """

    file: str
    columns: tuple[str, str] | None  # Each of the two is a title or a number.

    def __new__(cls, value: str) -> Self:
        self = super().__new__(cls, value)
        self.file, self.columns = str(value), None
        file, colon, columns = value.rpartition(":")
        is_drive_letter = len(file) == 1 and columns.startswith(("/", "\\"))
        if not colon or is_drive_letter or value.lower().endswith(TABLE_SUFFIXES):
            return self
        image, comma, label = columns.partition(",")
        if comma:
            self.file, self.columns = file, (image.strip(), label.strip())
        elif file.lower().endswith(TABLE_SUFFIXES):
            raise ValueError(f"Name both columns: --labels {file}:IMAGE_COLUMN,LABEL_COLUMN.")
        return self

    @property
    def path(self) -> Path:
        return Path(self.file).expanduser()

    def with_file(self, file: Path | str) -> "LabelSource":
        """Return the same columns of the table at another place."""
        return LabelSource(str(file) + self.removeprefix(self.file))


def _label_source(value: Any) -> LabelSource:
    return LabelSource(text(value))


class ColumnNames(str):
    """The value of `--fixed` or `--ignore`: NAME,NAME or none. It is sorted, since the order means nothing."""

    __slots__ = ()

    @property
    def names(self) -> list[str]:
        return [] if self == "none" else next(csv.reader([self]))


def _column_names(value: Any) -> ColumnNames:
    """A title that holds a comma is put in double quotes, as in a CSV file."""
    given = value if isinstance(value, list | tuple) else next(csv.reader([str(value)], skipinitialspace=True), [])
    names = sorted({str(name).strip() for name in given} - {""})
    quoted = ('"' + name.replace('"', '""') + '"' if "," in name or '"' in name else name for name in names)
    return ColumnNames(",".join(quoted) or "none")


def _column_name(value: Any) -> str:
    return text(str(value)).strip()


@dataclass(frozen=True)
class DataSettings:
    data_dir: str | None = setting(
        None, text, "where torchvision's data sets are kept", GROUP, path=True, affects="nothing"
    )
    image_size: int | None = setting(None, whole(1), "resize a folder's images to this many pixels a side", GROUP)
    labels: LabelSource | None = setting(  # noqa: RUF009
        None, _label_source, "a table of a folder's labels: FILE, or FILE:IMAGE_COLUMN,LABEL_COLUMN", GROUP, path=True
    )
    label_column: str | None = setting(
        None, _column_name, "the column of a table that holds the labels (label, class or target)", GROUP
    )
    fixed: ColumnNames | None = setting(  # noqa: RUF009
        None, _column_names, "a table's columns that no attack may change, as in age,sex", GROUP
    )
    ignore: ColumnNames | None = setting(  # noqa: RUF009
        None, _column_names, "a table's columns that the model does not get", GROUP
    )
    range: str | None = setting(None, range_text, "LOW,HIGH: the range of arrays that are no pixels in [0, 1]", GROUP)
    balanced: bool = setting(
        False, switch, "select, rank and decide by the mean accuracy over classes", GROUP, affects="scope"
    )
    test_split: str | None = setting(
        None, text, "the split or sheet that holds the test data, such as test_ood (test, or else val)", GROUP
    )
    first_label: int | None = setting(None, whole(0), "the number that the data gives its first class: 0 or 1", GROUP)
    class_order: str | None = setting(
        None,
        choice("numeric", "sorted", "listed", imagefolder="sorted"),
        "how class names become labels: numeric, sorted as ImageFolder does, or listed as in the data (as in training)",
        GROUP,
    )
    layout: str | None = setting(
        None,
        choice("channels-first", "channels-last", "stored", nchw="channels-first", nhwc="channels-last"),
        "how the network takes inputs: channels-first, channels-last, or stored for the array's own axes (by trial)",
        GROUP,
    )

    @property
    def value_range(self) -> tuple[float, float] | None:
        return range_ends(self.range) if self.range else None

    def reading(self) -> dict[str, Any]:
        """Return the keywords of `load_dataset` that follow from these settings alone."""
        return {
            "image_size": (3, self.image_size, self.image_size) if self.image_size else None,
            "labels": self.labels,
            "test_split": self.test_split,
            "first_label": self.first_label,
            "value_range": self.value_range,
            "label_column": self.label_column,
            "fixed": self.fixed.names if self.fixed else None,
            "ignore": self.ignore.names if self.ignore else None,
        }
