"""Networks, written once over the few operations that each contender then supplies."""

import dataclasses
from typing import Literal, Protocol, TypeVar

Tensor = TypeVar("Tensor")

EPSILON = 1e-5
MOMENTUM = 0.9
NORM_GROUPS = 8


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A convolution, a norm and an activation, each optional.

    A convolution is padded by `window // 2`, or not at all if transposed. Without a norm it has a
    bias.
    """

    channels: int
    window: int | None = 1
    stride: int = 1
    groups: int = 1
    transposed: bool = False
    norm: Literal["batch", "instance", "group"] | None = "batch"
    activation: Literal["relu", "relu6", "hard_swish", "silu"] | None = "relu"

    @property
    def padding(self) -> int:
        return 0 if self.transposed or self.window is None else self.window // 2


class Operations(Protocol[Tensor]):
    """Parameters are used in the order of the calls, a projection's before its unit's."""

    def unit(
        self,
        x: Tensor,
        unit: Recipe,
        shortcut: Tensor | None = None,
        projection: Recipe | None = None,
    ) -> Tensor:
        """`activation(norm(conv(x)) + projection(shortcut))`."""

    def max_pool(self, x: Tensor, window: int, stride: int, padding: int) -> Tensor: ...

    def squeeze_excite(self, x: Tensor, squeeze: Recipe, gate: str) -> Tensor:
        """Scales each channel by `gate` of two 1×1 layers on the mean over space."""

    def concatenate(self, first: Tensor, second: Tensor) -> Tensor: ...

    def classify(self, x: Tensor, classes: int) -> Tensor:
        """The mean over space, then a dense layer."""


def resnet50(ops: Operations[Tensor], x: Tensor) -> Tensor:
    """ResNet-50 v1.5, which strides in its 3×3 layers."""
    x = ops.max_pool(ops.unit(x, Recipe(64, 7, 2)), 3, 2, 1)
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        x = bottleneck(ops, x, width, stride, projects=True)
        for _ in range(blocks - 1):
            x = bottleneck(ops, x, width)
    return ops.classify(x, 1000)


def bottleneck(
    ops: Operations[Tensor], x: Tensor, width: int, stride: int = 1, projects: bool = False
) -> Tensor:
    y = ops.unit(ops.unit(x, Recipe(width)), Recipe(width, 3, stride))
    projection = Recipe(4 * width, 1, stride, activation=None) if projects else None
    return ops.unit(y, Recipe(4 * width), x, projection)


def miniature(ops: Operations[Tensor], x: Tensor) -> Tensor:
    """A few layers, with any number of spatial axes. It is for trying a command."""
    x = ops.max_pool(ops.unit(x, Recipe(16, 3)), 2, 2, 0)
    return ops.classify(ops.unit(ops.unit(x, Recipe(16)), Recipe(16, 3), x), 10)


# Expansion, channels, blocks, and the first block's stride.
_MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def mobilenet_v2(ops: Operations[Tensor], x: Tensor) -> Tensor:
    channels = 32
    x = ops.unit(x, Recipe(channels, 3, 2, activation="relu6"))
    for expansion, out_channels, blocks, stride in _MOBILENET_STAGES:
        for block in range(blocks):
            hidden = channels * expansion
            y = x if expansion == 1 else ops.unit(x, Recipe(hidden, activation="relu6"))
            y = ops.unit(y, Recipe(hidden, 3, 1 if block else stride, hidden, activation="relu6"))
            x = ops.unit(y, Recipe(out_channels, activation=None), x if block else None)
            channels = out_channels
    return ops.classify(ops.unit(x, Recipe(1280, activation="relu6")), 1000)


# MobileNetV3-Large's blocks: window, hidden channels, channels, stride, and squeezed channels.
_MOBILENET_V3_BLOCKS = (
    *((3, 16, 16, 1, 0), (3, 64, 24, 2, 0), (3, 72, 24, 1, 0), (5, 72, 40, 2, 24)),
    *((5, 120, 40, 1, 32), (5, 120, 40, 1, 32), (3, 240, 80, 2, 0), (3, 200, 80, 1, 0)),
    *((3, 184, 80, 1, 0), (3, 184, 80, 1, 0), (3, 480, 112, 1, 120), (3, 672, 112, 1, 168)),
    *((5, 672, 160, 2, 168), (5, 960, 160, 1, 240), (5, 960, 160, 1, 240)),
)
_MOBILENET_V3_RELU_BLOCKS = 6
# EfficientNet-B0's stages: window, expansion, channels, blocks, and the first block's stride.
_EFFICIENTNET_STAGES = (
    *((3, 1, 16, 1, 1), (3, 6, 24, 2, 2), (5, 6, 40, 2, 2), (3, 6, 80, 3, 2)),
    *((5, 6, 112, 3, 1), (5, 6, 192, 4, 2), (3, 6, 320, 1, 1)),
)


def mobilenet_v3(ops: Operations[Tensor], x: Tensor) -> Tensor:
    """The large one, with one dense layer as its head."""
    channels = 16
    x = ops.unit(x, Recipe(channels, 3, 2, activation="hard_swish"))
    for index, (window, hidden, out_channels, stride, squeezed) in enumerate(_MOBILENET_V3_BLOCKS):
        expand = Recipe(
            hidden, activation="relu" if index < _MOBILENET_V3_RELU_BLOCKS else "hard_swish"
        )
        y = x if hidden == channels else ops.unit(x, expand)
        y = ops.unit(y, dataclasses.replace(expand, window=window, stride=stride, groups=hidden))
        if squeezed:
            y = ops.squeeze_excite(y, Recipe(squeezed, norm=None), "hard_sigmoid")
        has_shortcut = stride == 1 and channels == out_channels
        x = ops.unit(y, Recipe(out_channels, activation=None), x if has_shortcut else None)
        channels = out_channels
    return ops.classify(ops.unit(x, Recipe(960, activation="hard_swish")), 1000)


def efficientnet_b0(ops: Operations[Tensor], x: Tensor) -> Tensor:
    channels = 32
    x = ops.unit(x, Recipe(channels, 3, 2, activation="silu"))
    for window, expansion, out_channels, blocks, stride in _EFFICIENTNET_STAGES:
        for block in range(blocks):
            hidden = channels * expansion
            y = x if expansion == 1 else ops.unit(x, Recipe(hidden, activation="silu"))
            y = ops.unit(
                y, Recipe(hidden, window, 1 if block else stride, hidden, activation="silu")
            )
            y = ops.squeeze_excite(
                y, Recipe(channels // 4, norm=None, activation="silu"), "sigmoid"
            )
            x = ops.unit(y, Recipe(out_channels, activation=None), x if block else None)
            channels = out_channels
    return ops.classify(ops.unit(x, Recipe(1280, activation="silu")), 1000)


def unet3d(ops: Operations[Tensor], x: Tensor) -> Tensor:
    """Three levels of 32, 64 and 128 channels, with instance norm, labelling three classes."""

    def twice(x: Tensor, channels: int) -> Tensor:
        unit = Recipe(channels, 3, norm="instance")
        return ops.unit(ops.unit(x, unit), unit)

    skips = []
    for channels in (32, 64):
        skips.append(twice(x, channels))
        x = ops.max_pool(skips[-1], 2, 2, 0)
    x = twice(x, 128)
    for channels in (64, 32):
        x = ops.unit(x, Recipe(channels, 2, 2, transposed=True, norm=None, activation=None))
        x = twice(ops.concatenate(skips.pop(), x), channels)
    return ops.unit(x, Recipe(3, norm=None, activation=None))
