"""Augmentation of whole batches on the training device, and the built-in kind."""

import math
from itertools import chain
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from tracker.errors import UsageError

_Share = Annotated[float, Field(ge=0, lt=1)]
_AUGMENT = "_tracker_augment"


def add_augmentation(model: nn.Module, augment: Any) -> None:
    """Adds the augmentation as a forward hook, so that it works with any step function and loop."""
    vars(model)[_AUGMENT] = augment  # bypasses Module's setattr, to stay out of the state dict
    model.register_forward_pre_hook(_augment_input)


def augmentation_of(model: nn.Module) -> Any:
    return vars(model).get(_AUGMENT)


def _augment_input(model: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if not model.training or not inputs:
        return inputs
    augment = vars(model)[_AUGMENT]
    if isinstance(augment, nn.Module) and isinstance(inputs[0], Tensor):
        # The model's own `to` does not reach it.
        held = next(chain(augment.buffers(), augment.parameters()), inputs[0])
        if held.device != inputs[0].device:
            augment.to(inputs[0].device)
    return (augment(inputs[0]), *inputs[1:])


class Jitter(nn.Module):
    """Changes each picture by its own random amount, up to each limit in either direction."""

    def __init__(
        self,
        *,
        flip: bool = False,
        shift: _Share = 0.1,
        rotate: Annotated[float, Field(ge=0, le=180)] = 0.0,
        zoom: _Share = 0.0,
        brightness: _Share = 0.0,
        contrast: _Share = 0.0,
    ) -> None:
        super().__init__()
        self.flip, self.shift, self.rotate, self.zoom = flip, shift, rotate, zoom
        self.brightness, self.contrast = brightness, contrast

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or not images.is_floating_point():
            raise UsageError(
                f"augment takes pictures of floats, but an example has the shape "
                f"{tuple(images.shape[1:])} and the type {images.dtype}; remove augment"
            )

        def drawn(limit: float) -> Tensor:
            return torch.empty(len(images), device=images.device).uniform_(-limit, limit)

        def each(values: Tensor) -> Tensor:
            return values.view(-1, 1, 1, 1)

        if self.flip:
            images = torch.where(each(drawn(1) < 0), images.flip(-1), images)
        if self.shift or self.rotate or self.zoom:
            angle, scale = drawn(math.radians(self.rotate)), 1 + drawn(self.zoom)
            cos, sin = angle.cos() / scale, angle.sin() / scale
            # The grid runs from -1 to 1 on both axes, whatever their lengths.
            aspect, reach = images.shape[2] / images.shape[3], 2 * self.shift
            matrix = [cos, -sin * aspect, drawn(reach), sin / aspect, cos, drawn(reach)]
            # Half precision is too coarse for pixel coordinates.
            with torch.autocast(images.device.type, enabled=False):
                theta = torch.stack(matrix, dim=1).view(-1, 2, 3)
                grid = nn.functional.affine_grid(theta, list(images.shape), align_corners=False)
                moved = nn.functional.grid_sample(images.float(), grid, "bilinear", "border", False)
            images = moved.to(images.dtype)
        if self.contrast:
            mean = images.mean((1, 2, 3), keepdim=True)
            images = mean + (images - mean) * each(1 + drawn(self.contrast)).to(images.dtype)
        if self.brightness:
            images = images * each(1 + drawn(self.brightness)).to(images.dtype)
        return images
