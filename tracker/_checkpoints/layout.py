"""Giving a saved tensor the layout of the object that it is loaded into.

Either side may be sharded or plain, and the number of ranks may have changed. Each rank reads only
the part that it will hold, and no rank talks to another.
"""

from typing import Any

import torch
from torch.distributed import tensor as distributed
from torch.distributed.tensor import DTensor, Replicate, Shard

from tracker._checkpoints.codec import StoredTensor
from tracker._shared.models import part_in, region_of


def fit_tensor(saved: Any, current: object = None, parameter: object = None) -> Any:
    """Returns ``saved`` as a tensor in the right layout, given that one side is sharded.

    ``current`` is what the object holds in that place now. If that is sharded it is filled in place,
    so that loading needs no second copy. State that an optimizer has yet to make, and a gradient,
    is laid out like its ``parameter``.
    """
    stored = isinstance(saved, StoredTensor)
    if isinstance(current, DTensor):
        if current.shape != saved.shape:
            raise ValueError(f"a tensor had shape {list(saved.shape)}, not {list(current.shape)}")
        target: torch.Tensor = current
    elif isinstance(parameter, DTensor) and (stored or saved.ndim):
        target = _empty_beside(saved, parameter)
    elif stored:
        target = torch.empty(saved.shape, dtype=saved.dtype, device="cpu")
    else:
        return saved
    with torch.no_grad():
        if stored:
            saved.read_into(target)
        else:
            _copy_own_part(saved, target)
    return target


def _empty_beside(saved: Any, parameter: DTensor) -> torch.Tensor:
    if saved.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=saved.dtype)
    mesh, dims = parameter.device_mesh, getattr(saved, "sharded_dims", [])
    dims = dims if len(dims) == mesh.ndim else [None] * mesh.ndim
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return distributed.empty(
        saved.shape, dtype=saved.dtype, device_mesh=mesh, placements=placements
    )


def _copy_own_part(full: torch.Tensor, target: Any) -> None:
    local = target.to_local()
    if local.numel():
        local.copy_(part_in(full, region_of(target)))
