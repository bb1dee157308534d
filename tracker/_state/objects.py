"""Getting state out of attached objects and putting it back, into the tensors that exist."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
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
from tracker._state import values
from tracker._state.decoding import Decoder, as_plain, device_for
from tracker._state.encoding import Encoder, Link
from tracker.errors import CheckpointError, UsageError

#: The state of an object with no ``state_dict`` is a table under this key, itself the first entry.
TABLE = "__tracker_table__"
#: An optimizer's state has under this key the parameters that no attached model holds, by index.
LOOSE = "parameters"
#: In a layout, this marks a tensor that the object has kept since it was attached.
KEPT = "kept"
#: For each tensor in an object's state, by its path as text: ``KEPT``, or its device's type.
Layout = Mapping[str, str]


def state_of(name: str, source: Any, links: Container[Link] = ()) -> Any:
    """``links`` tell which parts of an object with no ``state_dict`` it had when it was attached."""
    if isinstance(source, nn.Module):
        if any(type(module).__name__ == "FullyShardedDataParallel" for module in source.modules()):
            raise unsupported_sharding(name)
        module = unwrap(source)
        state = module.state_dict()
        return _renamed(state, dict(zip(state, plain_keys(module, list(state)), strict=True)))
    if _is_zero(source):
        # Its own method needs all ranks' state gathered on one. This gives only this rank's share.
        moments = enumerate(map(source.optim.state.get, parameters_of(source)))
        own = {index: each for index, each in moments if each is not None}
        return Optimizer.state_dict(source) | {"state": own}
    if values.has_state_dict(source):
        return source.state_dict()
    encoder = Encoder(links)
    if encoder.node(source) != ["entry", 0] or isinstance(source, tuple | frozenset):
        raise UsageError(
            f"cannot attach {name!r}: a {type(source).__name__} cannot be restored in place; leave "
            "it in a variable, or wrap it in a class that has state_dict and load_state_dict"
        )
    if "DTensor" in encoder.left_out:
        raise unsupported_sharding(name)
    return {TABLE: encoder.table}


def readable(state: Any) -> Any:
    """Turns an unpacked state into plain data. An object becomes the dict of its attributes."""
    return as_plain(state[TABLE], ["entry", 0]) if _is_table(state) else state


def _is_zero(item: Any) -> bool:
    return any(cls.__name__ == "ZeroRedundancyOptimizer" for cls in type(item).__mro__)


def _is_table(state: Any) -> bool:
    return isinstance(state, dict) and TABLE in state


def _renamed(state: Any, names: dict[str, str]) -> Any:
    if all(old == new for old, new in names.items()):
        return state
    result: Any = OrderedDict((names.get(key, key), value) for key, value in state.items())
    result._metadata = getattr(state, "_metadata", {})
    return result


def parameters_of(item: Any) -> list[Any]:
    groups = item.param_groups if isinstance(item, Optimizer) else ()
    return [parameter for group in groups for parameter in group["params"]]


def is_sharded(item: Any, state: Any) -> bool:
    """Whether an object holds DTensors, or is an optimizer that will after its first step."""
    return any(map(is_dtensor, values.leaves([state, parameters_of(item)])))


def tensors_by_path(item: Any, state: Any) -> dict[str, Tensor]:
    """Lists what an object's own ``load_state_dict`` will be given. torch's find their places."""
    found: dict[str, Tensor] = {}
    if not isinstance(item, nn.Module | Optimizer) and not _is_table(state):
        map_leaves(state, lambda path, leaf: found.setdefault(repr(path), leaf))
    return {path: leaf for path, leaf in found.items() if isinstance(leaf, Tensor)}


def restore(name: str, target: Any, packed: Any, layout: Layout | None = None) -> None:
    try:
        state = unpack(packed)
        if isinstance(target, nn.Module):
            _restore_module(unwrap(target), state)
        elif _is_table(state):
            (decoder := Decoder(state[TABLE])).fill(0, target)
            decoder.advance_iterators()
        elif DataLoader in type(target).__mro__:  # asking one for its state would start it
            target.load_state_dict(unpack(packed, clone=True))
        else:
            with _keeping_tensors(values.instances_in(target, Optimizer)):
                _restore_other(name, target, state, layout or {})
            if _is_zero(target):
                target.state.clear()  # loading leaves a second copy here, which nothing uses
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"the checkpoint does not fit {name!r} ({describe(error)}); "
            "build it as it was built before, or use a new folder"
        ) from error


def _restore_module(module: nn.Module, state: Any) -> None:
    current = module.state_dict()
    state = _renamed(state, dict(zip(plain_keys(module, current), current, strict=True)))
    state = laid_out(state, lambda: current)
    modules = dict(module.named_modules(remove_duplicate=False))
    for key, saved in state.items():
        path, _, last = key.rpartition(".")
        if type(saved) is Tensor and (owner := modules.get(path)):
            _shape_buffer(owner, last, saved, next(iter(current.values()), None))
    module.load_state_dict(state)


def _shape_buffer(owner: nn.Module, name: str, saved: Tensor, neighbour: Any) -> None:
    """Makes room for a buffer that was left for the first batch to shape."""
    buffer = owner._buffers.get(name)
    if name in owner._buffers and (buffer is None or _is_placeholder(buffer, saved)):
        device = device_for("cpu", neighbour if buffer is None else buffer)
        owner._buffers[name] = torch.empty_like(saved, device=device)


def _is_placeholder(buffer: Tensor, saved: Tensor) -> bool:
    return not nn.parameter.is_lazy(buffer) and buffer.shape != saved.shape


def _restore_other(name: str, target: Any, state: Any, layout: Layout) -> None:
    current, parameters = cache(lambda: state_of(name, target)), parameters_of(target)
    loose = state.pop(LOOSE, {}) if parameters else {}

    def copy(path: TreePath, saved: Any) -> Any:
        """It is always a copy, since an object may keep what it is given."""
        if not isinstance(saved, Tensor) or is_dtensor(saved):
            return saved
        if parameters:
            return saved.clone()
        how = layout.get(repr(path), "cpu")
        return saved.to(device_for(how, _at(current(), path)), copy=True)

    state = map_leaves(laid_out(state, current, parameters), copy)
    before = tensors_by_path(target, current()) if KEPT in layout.values() else {}
    target.load_state_dict(state)
    for index, saved in loose.items():
        values.fill_array(parameters[index], saved)
    if before:
        _hand_back(target, state, {p: t for p, t in before.items() if layout.get(p) == KEPT})


def _hand_back(target: Any, state: Any, kept: Mapping[str, Tensor]) -> None:
    """An object that has taken the given tensors in place of its own gets its own back, filled."""
    given, now = tensors_by_path(target, state), tensors_by_path(target, target.state_dict())
    replaced = {
        path: own
        for path, own in kept.items()
        if _is_like(own, given.get(path)) and now.get(path) is given[path] is not own
    }
    for path, own in replaced.items():
        values.fill_array(own, given[path])
    if replaced:
        target.load_state_dict(map_leaves(state, lambda path, leaf: replaced.get(repr(path), leaf)))


def _is_like(now: Any, saved: Any) -> bool:
    both = isinstance(now, Tensor) and isinstance(saved, Tensor) and now.layout == saved.layout
    return both and (now.shape, now.dtype) == (saved.shape, saved.dtype) and not now.is_meta


@contextmanager
def _keeping_tensors(optimizers: Sequence[Any]) -> Iterator[None]:
    """``load_state_dict`` replaces an optimizer's tensors and groups. This puts the old ones back.

    A CUDA graph may have captured the tensors, and the script may hold a group in a variable.
    """
    optimizers = [each for each in optimizers if "param_groups" in vars(each)]
    before = [(each.param_groups, each.state, dict(each.state)) for each in optimizers]
    yield
    for optimizer, (groups, state, moments) in zip(optimizers, before, strict=True):
        pairs = zip(groups, optimizer.param_groups, strict=False)
        groups[:] = [_refill(old, new) for old, new in pairs]
        loaded = {key: each for key, each in optimizer.state.items() if each is not None}
        state.clear()
        for key, each in loaded.items():
            if isinstance(key, Tensor) and isinstance(each, dict):
                strided = {name: _strided_like(key, value) for name, value in each.items()}
                each = _refill(moments.get(key, {}), strided)
            state[key] = each
        optimizer.param_groups, optimizer.state = groups, state


def _refill(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    kept = {key: old[key] for key in new if _is_like(old.get(key), new[key])}
    for key, tensor in kept.items():
        values.fill_array(tensor, new[key])
    items = new | kept
    old.clear()
    old.update(items)
    return old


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
    return _strided_like(parameter, state["state"][0]["grad"].to(parameter.device, copy=True))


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
