"""What every reader of image files shares: the options it is given, and the last step to a `Dataset`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench.data.classes import Labelling, LabelRules
from bench.data.images import ImageSplit, Resizer, shared_shape
from bench.data.split import Dataset, usual_augmentation
from bench.data.split_names import SplitRequest
from bench.models.image_format import ImageFormat


@dataclass(frozen=True)
class ImageOptions:
    """How the user and the model want a set of images read."""

    rules: LabelRules = field(default_factory=LabelRules)
    request: SplitRequest = field(default_factory=SplitRequest)
    image_format: ImageFormat | None = None  # Without one, the images must share a size.
    channels: int | None = None  # The model's training data had this many.
    columns: tuple[str, str] | None = None  # The user has named these as the images and the labels.
    target_column: str | None = None


def image_dataset(
    source: Path, splits: Mapping[str, ImageSplit], labelling: Labelling, options: ImageOptions, notices: Sequence[str]
) -> Dataset:
    """Give the "train" and "test" splits their shape, and make a data set of them."""
    if options.image_format:
        shape, resize = options.image_format.size, Resizer(options.image_format)
    else:
        shape, resize = shared_shape(splits.values()), None
        shape = (3, *shape[1:]) if options.channels == 3 else shape
    ready = {part: replace(split, shape=shape, resize=resize) for part, split in splits.items()}
    return Dataset(
        source.resolve().name if source.is_dir() else source.stem,
        labelling.classes,
        ready.get("train"),
        ready.get("test"),
        usual_augmentation(shape),
        class_names=labelling.labels,
        class_order=labelling.order,
        notices=(*notices, *labelling.notices),
    )
