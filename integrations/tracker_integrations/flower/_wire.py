"""Converts messages to and from Flower records. Tensors are raw bytes, so nothing is unpickled."""

import math
from typing import Annotated, TypeVar

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from tracker.training.federated._messages import Refusal, Reply, Request, Weights
from tracker.training.federated._weights import layout_of

_Header = TypeVar("_Header")

REQUESTS: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="type")])
REPLIES: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="type")])

_LONGEST_HEADER = 16 * 2**20
_RAW = "tracker.raw"
_TYPES = {
    name: getattr(torch, name)
    for name in (
        *("float64", "float32", "float16", "bfloat16"),
        *("int64", "int32", "int16", "int8", "uint8", "bool"),
    )
}


def pack(header: BaseModel, tensors: Weights) -> RecordDict:
    arrays = {
        name: Array(
            kind, shape, _RAW, tensors[name].reshape(-1).view(torch.uint8).numpy().tobytes()
        )
        for name, (shape, kind) in layout_of(tensors).items()
    }
    return RecordDict(
        {"header": ConfigRecord({"json": header.model_dump_json()}), "tensors": ArrayRecord(arrays)}
    )


def unpack(content: RecordDict, headers: TypeAdapter[_Header]) -> tuple[_Header, Weights]:
    text = content.config_records.get("header", ConfigRecord()).get("json")
    if not isinstance(text, str) or len(text) > _LONGEST_HEADER:
        raise Refusal("error", "its message has no header, or one over 16 MiB")
    try:
        header = headers.validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise Refusal("error", f"its message is malformed at {place!r}: {first['msg']}") from None
    arrays = content.array_records.get("tensors", ArrayRecord())
    return header, {name: _tensor(name, array) for name, array in arrays.items()}


def _tensor(name: str, array: Array) -> torch.Tensor:
    """Decodes a tensor. It takes no more memory than its bytes, whatever shape is claimed."""
    kind, shape = _TYPES.get(array.dtype), array.shape
    if kind is None or array.stype != _RAW:
        raise Refusal("shape", f"its {name!r} is of an unknown type")
    sane = len(shape) <= 64 and all(type(side) is int and 0 <= side < 2**48 for side in shape)
    if not sane or math.prod(shape) * kind.itemsize != len(array.data):
        raise Refusal("shape", f"the shape of its {name!r} does not match its bytes")
    try:
        if not array.data:
            return torch.empty(shape, dtype=kind)
    except RuntimeError:
        raise Refusal("shape", f"the shape of its {name!r} is impossible") from None
    if kind == torch.bool:  # a byte above 1 would count for more than true
        return torch.frombuffer(bytearray(array.data), dtype=torch.uint8).view(shape) != 0
    return torch.frombuffer(bytearray(array.data), dtype=kind).view(shape)
