"""The residual networks of the CIFAR literature, under the key names that published checkpoints use."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from torch import Tensor, nn

Activation = Callable[[], nn.Module]


def _conv(before: int, after: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)


def _stage(block: Callable[[int, int, int], nn.Module], before: int, after: int, stride: int, count: int) -> nn.Module:
    return nn.Sequential(block(before, after, stride), *(block(after, after, 1) for _ in range(count - 1)))


def _projection(before: int, after: int, stride: int) -> nn.Module:
    if stride == 1 and before == after:
        return nn.Identity()
    return nn.Sequential(_conv(before, after, 1, stride), nn.BatchNorm2d(after))


class BasicBlock(nn.Module):
    def __init__(self, before: int, after: int, stride: int, activation: Activation) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(before, after, 3, stride), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = _conv(after, after, 3), nn.BatchNorm2d(after)
        self.shortcut = _projection(before, after, stride)
        self.act = activation()

    def forward(self, x: Tensor) -> Tensor:
        out = self.act(self.bn1(self.conv1(x)))
        merged: Tensor = self.act(self.bn2(self.conv2(out)) + self.shortcut(x))
        return merged


class Bottleneck(nn.Module):
    def __init__(self, before: int, after: int, stride: int, activation: Activation) -> None:
        super().__init__()
        inner = after // 4
        self.conv1, self.bn1 = _conv(before, inner, 1), nn.BatchNorm2d(inner)
        self.conv2, self.bn2 = _conv(inner, inner, 3, stride), nn.BatchNorm2d(inner)
        self.conv3, self.bn3 = _conv(inner, after, 1), nn.BatchNorm2d(after)
        self.shortcut = _projection(before, after, stride)
        self.act = activation()

    def forward(self, x: Tensor) -> Tensor:
        out = self.act(self.bn1(self.conv1(x)))
        out = self.act(self.bn2(self.conv2(out)))
        merged: Tensor = self.act(self.bn3(self.conv3(out)) + self.shortcut(x))
        return merged


class ResNet(nn.Module):
    """The network of He et al. 2016, with a 3×3 stem and no max-pool."""

    def __init__(
        self, channels: int, classes: int, activation: Activation, counts: Sequence[int], bottleneck: bool
    ) -> None:
        super().__init__()
        width = 256 if bottleneck else 64

        def block(before: int, after: int, stride: int) -> nn.Module:
            return (Bottleneck if bottleneck else BasicBlock)(before, after, stride, activation)

        self.conv1, self.bn1, self.act = _conv(channels, 64, 3), nn.BatchNorm2d(64), activation()
        self.layer1 = _stage(block, 64, width, 1, counts[0])
        self.layer2 = _stage(block, width, 2 * width, 2, counts[1])
        self.layer3 = _stage(block, 2 * width, 4 * width, 2, counts[2])
        self.layer4 = _stage(block, 4 * width, 8 * width, 2, counts[3])
        self.linear = nn.Linear(8 * width, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.act(self.bn1(self.conv1(x)))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        logits: Tensor = self.linear(x.mean((2, 3)))
        return logits


class PreActBlock(nn.Module):
    def __init__(self, before: int, after: int, stride: int, activation: Activation, raw_skip: bool) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(before), _conv(before, after, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(after), _conv(after, after, 3)
        self.shortcut = nn.Sequential(_conv(before, after, 1, stride)) if before != after else None
        self.act, self.raw_skip = activation(), raw_skip

    def forward(self, x: Tensor) -> Tensor:
        activated = self.act(self.bn1(x))
        out: Tensor = self.conv2(self.act(self.bn2(self.conv1(activated))))
        if self.shortcut is not None:
            x = self.shortcut(x if self.raw_skip else activated)
        return out + x


class PreActResNet18(nn.Module):
    """The network of Rice et al. 2020. Other code drops the last BatchNorm, or projects the block's raw input."""

    def __init__(self, channels: int, classes: int, activation: Activation, last_bn: bool, raw_skip: bool) -> None:
        super().__init__()

        def block(before: int, after: int, stride: int) -> nn.Module:
            return PreActBlock(before, after, stride, activation, raw_skip)

        self.conv1 = _conv(channels, 64, 3)
        self.layer1 = _stage(block, 64, 64, 1, 2)
        self.layer2 = _stage(block, 64, 128, 2, 2)
        self.layer3 = _stage(block, 128, 256, 2, 2)
        self.layer4 = _stage(block, 256, 512, 2, 2)
        self.bn, self.act = nn.BatchNorm2d(512) if last_bn else None, activation()
        self.linear = nn.Linear(512, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer4(self.layer3(self.layer2(self.layer1(self.conv1(x)))))
        if self.bn is not None:
            x = self.act(self.bn(x))
        logits: Tensor = self.linear(x.mean((2, 3)))
        return logits


class WideBlock(nn.Module):
    def __init__(self, before: int, after: int, stride: int, activation: Activation) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(before), _conv(before, after, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(after), _conv(after, after, 3)
        self.convShortcut = _conv(before, after, 1, stride) if before != after else None
        self.act = activation()

    def forward(self, x: Tensor) -> Tensor:
        activated = self.act(self.bn1(x))
        out: Tensor = self.conv2(self.act(self.bn2(self.conv1(activated))))
        if self.convShortcut is not None:
            x = self.convShortcut(activated)
        return out + x


class WideResNet(nn.Module):
    """The network of Zagoruyko and Komodakis 2016."""

    def __init__(self, channels: int, classes: int, activation: Activation, depth: int, widen: int) -> None:
        super().__init__()

        def block(before: int, after: int, stride: int) -> nn.Module:
            return WideBlock(before, after, stride, activation)

        def group(before: int, after: int, stride: int) -> nn.Module:
            return nn.Sequential(OrderedDict(layer=_stage(block, before, after, stride, (depth - 4) // 6)))

        self.conv1 = _conv(channels, 16, 3)
        self.block1 = group(16, 16 * widen, 1)
        self.block2 = group(16 * widen, 32 * widen, 2)
        self.block3 = group(32 * widen, 64 * widen, 2)
        self.bn1, self.act = nn.BatchNorm2d(64 * widen), activation()
        self.fc = nn.Linear(64 * widen, classes)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        nn.init.zeros_(self.fc.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        logits: Tensor = self.fc(self.act(self.bn1(x)).mean((2, 3)))
        return logits
