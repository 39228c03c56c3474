"""What is known about a model before the data is read."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn

from bench.models.image_format import ImageFormat
from bench.models.normalization import Normalization
from bench.records.run import Card

Images = Callable[[], Tensor]  # It gives a few of the data's images, if they are wanted.


@dataclass(frozen=True)
class ModelSource:
    """A model that is not built yet.

    Opening takes two steps, because the images' size depends on the model, and the network on the data.
    """

    name: str
    load: Callable[[tuple[int, ...], int, Images | None], tuple[nn.Module, str]] = field(repr=False)
    card: Card | None = None
    normalization: Normalization | None = None  # None means unknown, and NONE that it needs none.
    image_format: ImageFormat | None = None
    norm: str | None = None  # A zoo model was trained against this norm.
    notices: list[str] = field(default_factory=list)  # Building may add more.
    code_sha256: str | None = None  # This hashes the user's code, or the program, that defines the network.
    class_names: list[str] | None = None  # They are in the order of the labels.
    arch_was_named: bool = False  # The user gave --arch for a checkpoint that names its network itself.
    trained: bool = True
    expects_unit_range: bool = False  # It is one of our architectures with fresh weights, made for inputs in [0, 1].
    pretrained: bool = False  # Its weights come from timm or from Hugging Face's hub.
    has_head: bool = True  # A backbone alone can be fine-tuned, but not evaluated.

    def __post_init__(self) -> None:
        # The name becomes that of a folder.
        object.__setattr__(self, "name", re.sub(r"[^\w.+-]+", "-", self.name).strip(".-") or "model")

    def build(self, shape: tuple[int, ...], classes: int, images: Images | None = None) -> tuple[nn.Module, str]:
        """Return the bare network in fp32, in the modes that its code gave it, and its architecture's name."""
        network, arch = self.load(tuple(shape), classes, images)
        if self.normalization:
            self.normalization.check_fits(shape)
        return network.float(), arch
