"""Copying live state into a form that ``torch.load(weights_only=True)`` accepts, and back.

``torch.save`` takes anything, so without this a NumPy scalar in a scheduler would only fail on the
day of the resume.
"""

import argparse
import datetime
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from copy import copy as shallow_copy
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from tracker.errors import CheckpointError

#: The keys and indices that lead to a value in a nested state.
TreePath = tuple[Any, ...]

_TAG = "__tracker_type__"
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
#: Empty bytes are pickled in a way that ``weights_only`` refuses, so bytes need a closer look.
_PLAIN_SET = frozenset(_PLAIN) - {bytes}
#: An array up to this size is stored as bytes, since each tensor is a member of the zip file.
_INLINE_BYTES = 2**12
_DECODERS: dict[str, Callable[..., Any]] = {
    "ndarray": lambda data, dtype, shape: _array(data, dtype, shape).copy(),
    "numpy": lambda data, dtype, shape: _array(data, dtype, shape)[()],
    "bytes": bytes,
    "path": Path,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "timedelta": datetime.timedelta,
    "namespace": lambda values: argparse.Namespace(**values),
    "deque": deque,
    "frozenset": frozenset,
    "range": range,
}


def _array(data: torch.Tensor | bytes | None, dtype: str, shape: list[int]) -> Any:
    if data is None or not np.dtype(dtype).itemsize:
        return np.zeros(shape, dtype)
    memory = data if isinstance(data, bytes) else data.numpy().data
    return np.frombuffer(memory, np.dtype(dtype)).reshape(shape)


def tagged(kind: str, *arguments: Any) -> dict[str, Any]:
    return {_TAG: kind, "arguments": list(arguments)}


@dataclass(frozen=True)
class StoredTensor:
    """A sharded tensor of a checkpoint that has been opened. Its values are still on disk."""

    read_into: Callable[[torch.Tensor], None]
    shape: torch.Size
    dtype: torch.dtype
    #: For each dimension of the device mesh, the tensor's dimension that it split, or None.
    sharded_dims: list[int | None]


def tag_of(value: object) -> str | None:
    return value.get(_TAG) if isinstance(value, dict) else None


def map_leaves(
    value: Any,
    function: Callable[[TreePath, Any], Any],
    path: TreePath = (),
    *,
    into_tags: bool = False,
) -> Any:
    """Copies nested dicts, lists and tuples, with ``function(path, leaf)`` for everything else."""
    if isinstance(value, dict) and (into_tags or _TAG not in value):
        result = shallow_copy(value)  # which keeps its class, and a state dict's versions
        for key, item in value.items():
            result[key] = map_leaves(item, function, (*path, key), into_tags=into_tags)
        return result
    if type(value) in (list, tuple):
        if _PLAIN_SET.issuperset(map(type, value)):
            return value[:]
        items = (
            map_leaves(v, function, (*path, i), into_tags=into_tags) for i, v in enumerate(value)
        )
        return type(value)(items)
    return function(path, value)


def pack(value: Any, copy: Callable[[torch.Tensor], object], where: str) -> Any:
    """Copies ``value``, with ``copy(tensor)`` for each tensor. Errors call the value ``where``."""

    def items(values: Any) -> list[Any]:
        if _PLAIN_SET.issuperset(map(type, values)):
            return list(values)
        return [pack(item, copy, f"{where}[{index}]") for index, item in enumerate(values)]

    if type(value) in _PLAIN_SET or type(value) is StoredTensor:
        return value
    if isinstance(value, torch.Tensor):
        if type(value).__name__ == "ShardedTensor":
            raise unsupported_sharding(where)
        return copy(value)
    if isinstance(value, Mapping):
        kind = type(value) if type(value) in (OrderedDict, Counter) else dict
        result: Any = kind()
        for key, item in value.items():
            plain_key = key.item() if isinstance(key, np.generic) else pack(key, copy, where)
            if isinstance(plain_key, dict):
                raise _unsupported(key, f"a key of {where}")
            result[plain_key] = pack(item, copy, f"{where}[{key!r}]")
        if kind is OrderedDict and hasattr(value, "_metadata"):
            result._metadata = pack(value._metadata, copy, where)  # modules' state versions
        return result
    match value:
        case bytes():
            return bytes(value) or tagged("bytes")
        case list():
            return items(value)
        case tuple():
            return tuple(items(value))
        case set() if all(type(item) in _PLAIN and item != b"" for item in value):
            return set(value)
        case np.ndarray() | np.generic() if value.dtype.kind in "biufcSUMm":
            data: object
            if value.nbytes <= _INLINE_BYTES:
                data = value.tobytes() or None
            else:
                flat = np.require(np.asarray(value), requirements=["C", "W"]).reshape(-1)
                data = copy(torch.from_numpy(flat.view(np.uint8)))
            name = "ndarray" if isinstance(value, np.ndarray) else "numpy"
            return tagged(name, data, value.dtype.str, list(value.shape))
        case PurePath():
            return tagged("path", str(value))
        case datetime.datetime():
            return tagged("datetime", value.isoformat())
        case datetime.date():
            return tagged("date", value.isoformat())
        case datetime.timedelta():
            return tagged("timedelta", value.days, value.seconds, value.microseconds)
        case argparse.Namespace():
            return tagged("namespace", pack(vars(value), copy, where))
        case deque():
            return tagged("deque", items(value), value.maxlen)
        case frozenset():
            return tagged("frozenset", items(value))
        case range():
            return tagged("range", value.start, value.stop, value.step)
    raise _unsupported(value, where)


def pack_copy(value: Any, where: str) -> Any:
    """Packs a value, with a copy on the CPU of each tensor in it."""
    return pack(value, lambda tensor: tensor.detach().to("cpu", copy=True), where)


def unpack(value: Any, *, clone: bool = False) -> Any:
    """Undoes ``pack``. With ``clone``, the result shares no tensor with ``value``."""
    if isinstance(value, torch.Tensor):
        return value.clone() if clone else value
    if isinstance(value, dict):
        if _TAG in value:
            return _DECODERS[value[_TAG]](*unpack(value["arguments"], clone=clone))
        result = type(value)({key: unpack(item, clone=clone) for key, item in value.items()})
        if hasattr(value, "_metadata"):
            result._metadata = value._metadata  # type: ignore[attr-defined]
        return result
    if type(value) in (list, tuple, set):
        if _PLAIN_SET.issuperset(map(type, value)):
            return type(value)(value)
        return type(value)(unpack(item, clone=clone) for item in value)
    return value


def unsupported_sharding(where: str) -> CheckpointError:
    return CheckpointError(
        f"{where} is sharded in a way that checkpoints do not support; shard the model with "
        "torch.distributed.fsdp.fully_shard, attach it, and keep DTensors in plain dicts and lists"
    )


def _unsupported(value: object, where: str) -> CheckpointError:
    return CheckpointError(
        f"{where} is a {type(value).__name__}, which could not be loaded without unpickling; "
        "have state_dict give tensors, numbers, text, lists and dicts"
    )
