"""The names of architectures. Nothing here imports torch, so the command line refuses a mistyped one at once."""

import re

from bench.errors import ModelError
from bench.wording import did_you_mean

# Each of these is a function in `small_networks.py`.
SMALL_NETWORKS = ("small-cnn", "patch-cnn", "fc-a", "fc-b", "cnn-a", "cnn-b")
RESNET_BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3)}
TABLE_NETWORK = "mlp"
RAPID_CNN = re.compile(r"rapid-cnn(?:-([1-9]\d*))?")
PREACT_RESNET = re.compile(r"preact-resnet18(-nobn)?(-rawskip)?")
WIDE_RESNET = re.compile(r"wrn-(\d+)-(\d+)")


def check_architecture(arch: str) -> None:
    """Refuse a name that is not built in. Only a library or the user's file knows its own names, so those pass."""
    name = arch.strip().lower()
    base = name.removesuffix("-silu")
    is_small = name in (*SMALL_NETWORKS, TABLE_NETWORK) or RAPID_CNN.fullmatch(name)
    is_residual = base in RESNET_BLOCKS or PREACT_RESNET.fullmatch(base) or WIDE_RESNET.fullmatch(base)
    if not (is_small or is_residual or ":" in name or name.endswith(".py")):
        raise unknown_architecture(name)


def unknown_architecture(name: str) -> ModelError:
    depth_and_width = re.search(r"(\d+)\D(\d+)", name)
    wide = f"wrn-{depth_and_width[1]}-{depth_and_width[2]}" if depth_and_width else "wrn-28-10"
    residual = ["preact-resnet18", *RESNET_BLOCKS, wide]
    hint = did_you_mean(
        name, [*residual, *(f"{other}-silu" for other in residual), *SMALL_NETWORKS, "rapid-cnn", "mlp"]
    )
    others = ["timm:NAME", "hf:NAME", "torchvision:NAME", "FILE.py:callable"]
    known = ", ".join(["preact-resnet18", *RESNET_BLOCKS, "wrn-D-K", *SMALL_NETWORKS, "rapid-cnn", "mlp", *others])
    return ModelError(f"Unknown architecture '{name}'.{hint} The choices are {known} and module:callable.")
