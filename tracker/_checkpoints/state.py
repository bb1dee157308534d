"""Getting state out of attached objects and putting it back, however a model is wrapped."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from tracker._checkpoints.codec import (
    StoredTensor,
    TreePath,
    map_leaves,
    unpack,
    unsupported_sharding,
)
from tracker._shared.models import is_dtensor, plain_keys, unwrap
from tracker._shared.text import describe
from tracker.errors import CheckpointError


def _renamed(state: Any, names: dict[str, str]) -> Any:
    if all(old == new for old, new in names.items()):
        return state
    result: Any = OrderedDict((names.get(key, key), value) for key, value in state.items())
    result._metadata = getattr(state, "_metadata", {})
    return result


def state_of(name: str, source: Any) -> Any:
    if not isinstance(source, nn.Module):
        return source.state_dict()
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in source.modules()):
        raise unsupported_sharding(name)
    module = unwrap(source)
    state = module.state_dict()
    return _renamed(state, dict(zip(state, plain_keys(module, list(state)), strict=True)))


def is_sharded(item: Any, state: Any) -> bool:
    """Whether an object holds DTensors, or is an optimizer that will after its first step."""
    found: list[bool] = []
    if "torch.distributed.tensor" in sys.modules:
        map_leaves([state, _parameters(item)], lambda _, leaf: found.append(is_dtensor(leaf)))
    return any(found)


def restore(name: str, target: Any, packed: Any) -> None:
    try:
        if isinstance(target, nn.Module):
            module = unwrap(target)
            current = module.state_dict()
            names = dict(zip(plain_keys(module, current), current, strict=True))
            module.load_state_dict(laid_out(_renamed(unpack(packed), names), lambda: current))
        else:
            # Optimizers keep the tensors they are given, and this state may be applied again.
            state = unpack(packed, clone=True)
            if not isinstance(target, DataLoader):  # asking one for its state would start it
                state = laid_out(state, target.state_dict, _parameters(target))
            target.load_state_dict(state)
            for parameter in _parameters(target):
                moments = target.state.get(parameter, {})
                moments.update({key: _strided_like(parameter, v) for key, v in moments.items()})
    except Exception as error:
        raise CheckpointError(
            f"the checkpoint does not fit {name!r} ({describe(error)}); "
            "build it as it was built before, or use a new folder"
        ) from error


def laid_out(state: Any, current: Callable[[], Any] = dict, parameters: Sequence[Any] = ()) -> Any:
    """Reads the sharded tensors of a state, and shards or joins each like its place in ``current``."""
    if "torch.distributed.tensor" not in sys.modules:
        return state  # neither this process nor the checkpoint has a sharded tensor
    now = cache(current)

    def fit(path: TreePath, saved: Any) -> Any:
        if not isinstance(saved, StoredTensor | Tensor):
            return saved
        index = path[1] if len(path) > 2 and path[0] == "state" else None
        known = isinstance(index, int) and index < len(parameters)
        places = _at(now(), path), parameters[index or 0] if known else None
        if isinstance(saved, Tensor) and not any(map(is_dtensor, places)):
            return saved
        from tracker._checkpoints.layout import fit_tensor

        return fit_tensor(saved, *places)

    return map_leaves(state, fit)


def gradient_for(parameter: Any, saved: Any) -> Any:
    """Lays a saved gradient out like its parameter, as is done for an optimizer's state."""
    state = laid_out({"state": [{"grad": saved}]}, parameters=[parameter])
    return _strided_like(parameter, state["state"][0]["grad"].to(parameter.device))


def _strided_like(parameter: Any, value: Any) -> Any:
    """A snapshot is contiguous, but fused optimizers need the strides of a channels_last weight."""
    plain = type(value) is Tensor and value.layout == parameter.layout == torch.strided
    if not plain or value.shape != parameter.shape or value.stride() == parameter.stride():
        return value
    return torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


def _at(state: Any, path: TreePath) -> Any:
    try:
        return reduce(getitem, path, state)
    except (LookupError, TypeError):
        return None


def _parameters(item: Any) -> list[Any]:
    groups = item.param_groups if isinstance(item, torch.optim.Optimizer) else ()
    return [parameter for group in groups for parameter in group["params"]]
