"""The workloads of the training benchmarks, on random data. Each is a classifier."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Workload(NamedTuple):
    model: nn.Module
    inputs: Tensor
    targets: Tensor
    batch_size: int


class Batches:
    """Shuffled batches cut straight from the tensors, as ``fit`` cuts a ``TensorDataset``.

    A ``DataLoader`` would slow the other loops down, for a reason that is not tracking.
    """

    def __init__(self, workload: Workload) -> None:
        _, self._inputs, self._targets, self._size = workload

    def __len__(self) -> int:
        return len(self._targets) // self._size

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = torch.randperm(len(self._targets), device=self._targets.device)
        for rows in order.split(self._size):
            yield self._inputs.index_select(0, rows), self._targets.index_select(0, rows)


def _mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def _convolution(before: int, after: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class _Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            _convolution(before, after, 3, stride), nn.ReLU(), _convolution(after, after, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else _convolution(before, after, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.body(x) + self.shortcut(x))


def resnet18(width: int = 64) -> nn.Module:
    layers = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for after in (width, 2 * width, 4 * width, 8 * width):
        layers += [_Residual(width, after), _Residual(after, after)]
        width = after
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


class _Transformer(nn.Module):
    def __init__(self, width: int, heads: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(1000, width)
        self.places = nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(
            width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(self.tokens(x) + self.places).mean(1))
        return logits


class _Recipe(NamedTuple):
    model: Callable[[], nn.Module]
    sample: tuple[int, ...]
    batch_size: int


#: At full size, and at toy size.
_RECIPES = {
    "wide MLP": (
        _Recipe(lambda: _mlp(256, 480, 480, 10), (256,), 128),
        _Recipe(lambda: _mlp(8, 8, 10), (8,), 2),
    ),
    "small MLP": (
        _Recipe(lambda: _mlp(784, 256, 256, 10), (784,), 64),
        _Recipe(lambda: _mlp(8, 8, 10), (8,), 2),
    ),
    "ResNet-18": (
        _Recipe(resnet18, (3, 224, 224), 64),
        _Recipe(lambda: resnet18(2), (3, 16, 16), 2),
    ),
    "12-layer transformer": (
        _Recipe(lambda: _Transformer(768, 12, 256), (256,), 16),
        _Recipe(lambda: _Transformer(4, 1, 2), (2,), 2),
    ),
}


def workload(name: str, batches: int, *, toy: bool, device: str = "cpu") -> Workload:
    torch.manual_seed(0)
    build, sample, batch_size = _RECIPES[name][toy]
    model, shape = build().to(device), (batches * batch_size, *sample)
    if isinstance(model, _Transformer):
        inputs = torch.randint(1000, shape, device=device)
    else:
        inputs = torch.randn(shape, device=device)
    return Workload(model, inputs, torch.randint(10, shape[:1], device=device), batch_size)
