"""How data is read: the settings that training and evaluation share."""

from dataclasses import dataclass

from bench.settings import setting, text, whole

GROUP = "data"


@dataclass(frozen=True)
class DataSettings:
    data_dir: str | None = setting(None, text, "where torchvision's data sets are kept", GROUP)
    image_size: int | None = setting(None, whole(1), "resize a folder's images to this many pixels a side", GROUP)
