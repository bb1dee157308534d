"""Shards a model over the ranks with FSDP2, in place of copying it with DDP."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tracker._shared.models import is_dtensor, unwrap
from tracker.errors import UsageError
from tracker.training._distributed import is_sparse
from tracker.training._recipe import Recipe


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))


@torch.no_grad()
def local(tensors: Iterable[Any]) -> list[Tensor]:
    """Returns this rank's part of each tensor, for an operation on single elements."""
    return [each.to_local() if is_dtensor(each) else each for each in tensors]


def check_sharding(model: nn.Module, recipe: Recipe, own_optimizer: bool) -> None:
    """Refuses what could not work on several ranks."""
    if is_sharded(model):
        if not recipe.shard:
            raise UsageError("the model is sharded already; give Recipe(shard=True)")
        if early := [name for name in ("ema", "freeze", "transfer") if getattr(recipe, name)]:
            raise UsageError(
                f"{early[0]} must be set up before a model is sharded; give fit the plain model"
            )
    elif not recipe.shard:
        return
    elif own_optimizer:
        raise UsageError(
            "shard replaces the parameters that your optimizer holds; give a function of "
            "(parameters, lr=) as the recipe's optimizer, or call fully_shard before making it"
        )
    if unwrap(model) is not model:
        raise UsageError("shard needs the model without a wrapper; compile each block in place")
    if any(map(is_sparse, model.modules())):
        raise UsageError("shard cannot take sparse gradients; give the embeddings sparse=False")
    if scalars := [name for name, each in model.named_parameters() if not each.ndim]:
        raise UsageError(f"shard cannot cut the scalar {scalars[0]!r}; give it the shape (1,)")


@torch.no_grad()
def share_weights(model: nn.Module, device: torch.device) -> None:
    """Gives all ranks rank 0's weights, one at a time, since the device may not hold them all."""
    for each in (*model.parameters(), *model.buffers()):
        dist.broadcast(sent := each.detach().to(device).contiguous(), 0)
        each.copy_(sent)


def shard(model: nn.Module, device: torch.device) -> None:
    """Shards each block and then the rest, and moves the shards to the device."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    uses = _uses(model)
    # A weight that is tied to one outside its block has to be gathered with that one.
    blocks = [each for each in _blocks(model) if _uses(each).items() <= uses.items()]
    for each in (*blocks, model):
        # Left whole after an evaluation, the root's weights would not be the ones that are updated.
        fully_shard(each, mesh=mesh, reshard_after_forward=True)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the outermost items of lists that have weights and are made of layers themselves."""
    for child in module.children():
        listed = isinstance(module, nn.ModuleList | nn.Sequential)
        callable_ = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if listed and callable_ and _uses(child) and list(child.children()):
            yield child
        else:
            yield from _blocks(child)
