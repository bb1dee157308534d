"""Chooses a device, moves batches to it, and seeds the random generators."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from tracker.data._seeding import seed_host
from tracker.errors import UsageError
from tracker.training._recipe import Recipe

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(recipe: Recipe, model: nn.Module, world_size: int = 1) -> torch.device:
    """Chooses the device and makes it current, so that checkpoints save its random generator."""
    automatic = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(automatic if recipe.device == "auto" else recipe.device)
    except RuntimeError:
        raise UsageError(f"device is {recipe.device!r}; use auto, cpu, cuda or mps") from None
    if device.type != "cuda":
        return device
    if world_size > 1 and device.index is None and "LOCAL_RANK" in os.environ:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"{device} is needed and this machine has {torch.cuda.device_count()} CUDA devices; "
            "start no more ranks than that, or set device to cpu"
        )
    if device.index is None:
        placed = (each.device for each in model.parameters() if each.is_cuda)
        device = next(placed, torch.device("cuda", torch.cuda.current_device()))
    torch.cuda.set_device(device)
    return device


def to_device(batch: Any, device: torch.device) -> Any:
    """Starts copying a batch to the device, and does not wait for the copy."""
    if type(batch) is list:
        return [to_device(item, device) for item in batch]
    if isinstance(batch, Tensor):
        if batch.device == device:
            return batch
        if device.type == "cuda" and batch.is_cpu and batch.layout == torch.strided:
            return batch.pin_memory().to(device, non_blocking=True)
        return batch.to(device)
    if hasattr(batch, "to"):  # such as a PackedSequence, of which a part stays on the host
        return batch.to(device)
    if isinstance(batch, list | tuple):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        return {key: to_device(item, device) for key, item in batch.items()}
    return batch


def autocast(recipe: Recipe, device: torch.device) -> AbstractContextManager[Any]:
    if recipe.precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, _HALVES[recipe.precision])


def seed_all(*keys: int) -> None:
    """Seeds the global generators of the host and the devices. Other keys give unrelated draws."""
    torch.manual_seed(seed_host(*keys))
