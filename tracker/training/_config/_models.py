"""The built-in models. Each function's keyword arguments are its options in a config.

Their top-level modules have short names, since those are the blocks to freeze, transfer and watch.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from tracker.errors import UsageError

_Count = Annotated[int, Field(ge=1)]
_Widths = Annotated[tuple[_Count, ...], Field(min_length=1)]
_Dropout = Annotated[float, Field(ge=0, lt=1)]
#: Pictures are halved only while they are larger than this.
_SMALLEST_SIDE = 4


def linear(*, input_shape: Sequence[int], classes: _Count) -> nn.Module:
    return mlp(input_shape=input_shape, classes=classes, hidden=())


def mlp(
    *,
    input_shape: Sequence[int],
    classes: _Count,
    hidden: tuple[_Count, ...] = (128,),
    dropout: _Dropout = 0.0,
) -> nn.Module:
    blocks: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    inputs = math.prod(input_shape)
    for number, width in enumerate(hidden, start=1):
        layers = nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(dropout)
        blocks[f"hidden{number}"], inputs = nn.Sequential(*layers), width
    blocks["head"] = nn.Linear(inputs, classes)
    return nn.Sequential(blocks)


def cnn(
    *,
    input_shape: Sequence[int],
    classes: _Count,
    channels: _Widths = (32, 64),
    dropout: _Dropout = 0.0,
    batch_norm: bool = True,
) -> nn.Module:
    inputs, *sides = _picture(input_shape)
    blocks: OrderedDict[str, nn.Module] = OrderedDict()
    for number, width in enumerate(channels, start=1):
        block = nn.Sequential(*_convolution(inputs, width, norm=batch_norm), nn.ReLU())
        if min(sides) > _SMALLEST_SIDE:
            block.append(nn.MaxPool2d(2))
            sides = [side // 2 for side in sides]
        blocks[f"conv{number}"], inputs = block, width
    # Not adaptive pooling, whose gradient on a GPU is not deterministic.
    tall, wide = (max(1, side // _SMALLEST_SIDE) for side in sides)
    features = inputs * (sides[0] // tall) * (sides[1] // wide)
    blocks["pool"] = nn.Sequential(nn.AvgPool2d((tall, wide)), nn.Flatten(), nn.Dropout(dropout))
    blocks["head"] = nn.Linear(features, classes)
    return nn.Sequential(blocks)


def resnet(
    *,
    input_shape: Sequence[int],
    classes: _Count,
    channels: _Widths = (64, 128, 256, 512),
    depth: _Count = 2,
    dropout: _Dropout = 0.0,
) -> nn.Module:
    """With the defaults, the stages of ResNet-18."""
    inputs, *sides = _picture(input_shape)

    def halved_above(limit: int) -> int:
        stride = 2 if min(sides) > limit else 1
        sides[:] = [-(-side // stride) for side in sides]
        return stride

    stem = nn.Sequential(*_convolution(inputs, channels[0], halved_above(32)), nn.ReLU())
    if halved_above(64) == 2:
        stem.append(nn.MaxPool2d(3, stride=2, padding=1))
    blocks: OrderedDict[str, nn.Module] = OrderedDict(stem=stem)
    inputs = channels[0]
    for number, width in enumerate(channels, start=1):
        first = Residual(inputs, width, halved_above(_SMALLEST_SIDE) if number > 1 else 1)
        rest = (Residual(width, width, 1) for _ in range(depth - 1))
        blocks[f"stage{number}"], inputs = nn.Sequential(first, *rest), width
    pool = nn.AvgPool2d((sides[0], sides[1]))
    blocks["pool"] = nn.Sequential(pool, nn.Flatten(), nn.Dropout(dropout))
    blocks["head"] = nn.Linear(inputs, classes)
    return nn.Sequential(blocks)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_convolution(inputs, outputs, stride), nn.ReLU(), *_convolution(outputs, outputs)
        )
        same = inputs == outputs and stride == 1
        self.shortcut = nn.Sequential(*([] if same else _convolution(inputs, outputs, stride, 1)))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.relu(self.body(x) + self.shortcut(x))


def _convolution(
    inputs: int, outputs: int, stride: int = 1, kernel: int = 3, *, norm: bool = True
) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=not norm)
    return [layer, nn.BatchNorm2d(outputs)] if norm else [layer]


def _picture(shape: Sequence[int]) -> Sequence[int]:
    if len(shape) != 3:
        raise UsageError(
            f"this model takes pictures (channels, height, width), but an example has the shape "
            f"{tuple(shape)}; use mlp or linear"
        )
    return shape
