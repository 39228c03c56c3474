"""The settings that say how data is read. Training and evaluation share them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bench.settings import choice, setting, text, whole

GROUP = "data"
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet")


class LabelSource(str):
    """The value of `--labels`: FILE, or FILE:IMAGE_COLUMN,LABEL_COLUMN.

    It is also the text that the user typed, so it is stored and compared like any other setting.
    """

    file: str
    columns: tuple[str, str] | None  # the titles or numbers of the image column and the label column

    def __new__(cls, value: str) -> Self:
        self = super().__new__(cls, value)
        self.file, self.columns = str(value), None
        file, colon, columns = value.rpartition(":")
        is_drive_letter = len(file) == 1 and columns.startswith(("/", "\\"))
        if not colon or is_drive_letter or value.lower().endswith(_TABLE_SUFFIXES):
            return self
        image, comma, label = columns.partition(",")
        if comma:
            self.file, self.columns = file, (image.strip(), label.strip())
        elif file.lower().endswith(_TABLE_SUFFIXES):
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


@dataclass(frozen=True)
class DataSettings:
    data_dir: str | None = setting(
        None, text, "where torchvision's data sets are kept", GROUP, path=True, affects="nothing"
    )
    image_size: int | None = setting(None, whole(1), "resize a folder's images to this many pixels a side", GROUP)
    labels: LabelSource | None = setting(  # noqa: RUF009
        None, _label_source, "a table of a folder's labels: FILE, or FILE:IMAGE_COLUMN,LABEL_COLUMN", GROUP, path=True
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
