"""The process group, and DistributedDataParallel set up so that a resume is exact."""

import atexit
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tracker.training._recipe import Recipe

_Value = TypeVar("_Value")


def join_group(device: torch.device) -> None:
    """Makes the default process group, unless the script has."""
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave_group)


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def gathered(value: _Value, world_size: int) -> list[_Value]:
    """Returns every rank's value, on every rank."""
    values = [value] * world_size
    if world_size > 1:
        dist.all_gather_object(values, value)
    return values


def share_buffers(model: nn.Module) -> None:
    """Gives all ranks rank 0's running statistics, which are the ones in checkpoints."""
    for buffer in model.buffers():
        dist.broadcast(contiguous := buffer.contiguous(), 0)  # NCCL takes no other kind
        if contiguous is not buffer:
            buffer.copy_(contiguous)


class _Step(nn.Module):
    """Lets DDP wrap the step function, which may then call the unwrapped model in any way."""

    def __init__(self, model: nn.Module, step: Callable[[Any], Any]) -> None:
        super().__init__()
        self.model = model
        self.step = step

    def forward(self, batch: Any) -> Any:
        return self.step(batch)


def parallel(
    model: nn.Module, step: Callable[[Any], Any], recipe: Recipe
) -> DistributedDataParallel:
    """Wraps ``step`` to average gradients over the ranks, and gives all ranks rank 0's weights."""
    wrapped = _Step(model, step)
    # DDP regroups its buckets after its first backward pass. From three ranks on, that changes the
    # order of the sums, so a resumed run's first step would round differently. Spend that pass now,
    # or where it would need sparse gradients, search for unused parameters: that fixes the buckets.
    sparse = any(map(is_sparse, model.modules()))
    search = recipe.find_unused_parameters or (sparse and dist.get_world_size() > 2)
    ddp = DistributedDataParallel(wrapped, find_unused_parameters=search)
    if not search and not sparse:
        wrapped.step = lambda _: sum(p.sum() for p in model.parameters() if p.requires_grad)
        ddp(None).backward()
        model.zero_grad()
        wrapped.step = step
    return ddp


def is_sparse(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
