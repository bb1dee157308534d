"""Takes a model's tensors out for sending, checks received ones, and loads them."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from tracker.training._blocks import within
from tracker.training.federated._messages import Layout, Refusal, Weights


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and saved buffers uncopied: tied ones once, and complex ones as pairs."""
    saved = model.state_dict(keep_vars=True)
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in saved]
    return {
        name: torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
        for name, tensor in [*model.named_parameters(), *buffers]
    }


def fixed_names(model: nn.Module, frozen_blocks: Sequence[str]) -> list[str]:
    """Names what is not averaged: frozen tensors, and buffers with infinities, which are masks."""
    return [name for name, each in model.named_parameters() if not each.requires_grad] + [
        name
        for name, each in model.named_buffers()
        if within(name, frozen_blocks) or each.isinf().any()
    ]


def copy_of(model: nn.Module, but: Collection[str] = ()) -> dict[str, Tensor]:
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors_of(model).items()
        if name not in but
    }


def load(model: nn.Module, weights: Weights) -> None:
    own = tensors_of(model)
    for name, value in weights.items():
        if value.is_floating_point() and not own[name].is_floating_point():
            # Without the first rounding, noise in the last bits would decide a tie such as 1.5.
            value = value.double().mul(2**16).round().div(2**16).round()
        own[name].copy_(value)


def size_of(weights: Weights) -> int:
    return sum(tensor.nbytes for tensor in weights.values())


def layout_of(weights: Weights) -> Layout:
    return {
        name: (tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        for name, tensor in weights.items()
    }


def check_layout(theirs: Layout, expected: Layout) -> None:
    """Refuses a client's tensors unless they are exactly the expected ones."""
    for name, (shape, kind) in expected.items():
        if name not in theirs:
            raise Refusal("shape", f"its model has no {name!r}")
        if theirs[name] != (shape, kind):
            found = f"{theirs[name][1]} {list(theirs[name][0])}"
            raise Refusal("shape", f"its {name!r} is {found}, not {kind} {list(shape)}")
    for name in theirs:
        if name not in expected:
            raise Refusal("shape", f"its model has {name!r}, which the global model lacks")


def max_magnitude(name: str, tensor: Tensor) -> float:
    """Returns the largest magnitude in a tensor, and refuses NaN and infinity."""
    if tensor.numel() == 0:
        return 0.0
    least, most = map(float, torch.aminmax(tensor))
    if not (math.isfinite(least) and math.isfinite(most)):
        raise Refusal("non_finite", f"its {name!r} holds NaN or infinity")
    return max(-least, most)
