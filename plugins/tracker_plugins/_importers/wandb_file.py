"""Reads a ``.wandb`` file: a short header, and then protobuf records in LevelDB's log format."""

import struct
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from tracker.errors import UsageError

_MAGIC, _BLOCK = b":W&B\xe1\xbe\x00", 2**15
_HEAD = struct.Struct("<IHB")
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4
#: The fields that are read, each with its number and type. A star marks a repeated one.
_MESSAGES = {
    "Record": "history=2:Items summary=3:Items config=5:Items artifact=8:Artifact metric=12:Metric "
    "run=17:Run exit=18:Exit",
    "Items": "items=1:Item*",
    "Item": "key=1:string nested_key=2:string* value_json=16:string",
    "Artifact": "type=4:string name=5:string",
    "Metric": "name=1:string summary=7:Extremes goal=8:int32",
    "Extremes": "min=1:bool max=2:bool",
    "Run": "id=1:string entity=2:string project=3:string config=4:Items group=6:string "
    "job_type=7:string name=8:string notes=9:string tags=10:string* sweep=12:string start=17:Time",
    "Time": "seconds=1:int64 nanos=2:int32",
    "Exit": "code=1:int32",
}


@cache
def _record_class() -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(name="wandb.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = schema.message_type.add(name=name)
        for text in fields.split():
            field, number, kind = text.rstrip("*").replace("=", ":").split(":")
            added = message.field.add(name=field, number=int(number))
            added.label = kinds.LABEL_REPEATED if text.endswith("*") else kinds.LABEL_OPTIONAL
            if kind in _MESSAGES:
                added.type, added.type_name = kinds.TYPE_MESSAGE, kind
            else:
                added.type = getattr(kinds, f"TYPE_{kind.upper()}")
    (pool := descriptor_pool.DescriptorPool()).Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Record"))


def read_records(path: Path, problems: list[str]) -> Iterator[Any]:
    """Yields the records that are whole, and notes where any are not."""
    pieces: list[bytes] = []
    for kind, data in _fragments(path, problems):
        if kind in (_WHOLE, _FIRST):
            pieces = [data]
        elif kind in (_MIDDLE, _LAST) and pieces:
            pieces.append(data)
        else:
            pieces = []
        if pieces and kind in (_WHOLE, _LAST):
            try:
                yield _record_class().FromString(b"".join(pieces))
            except DecodeError:
                problems.append(f"{path} has a record that is not W&B's, which is left out")
            pieces = []


def _fragments(path: Path, problems: list[str]) -> Iterator[tuple[int, bytes]]:
    """Damage loses the rest of its block, and comes as a fragment of no kind."""
    try:
        with path.open("rb") as file:
            block, at = file.read(_BLOCK), len(_MAGIC)
            if not block.startswith(_MAGIC):
                cause = "is not a .wandb file that this release can read" if block else "is empty"
                raise UsageError(f"{path} {cause}; check the file")
            while block:
                while at + _HEAD.size <= len(block) and any(block[at : at + _HEAD.size]):
                    checksum, size, kind = _HEAD.unpack_from(block, at)
                    data = block[at + _HEAD.size : at + _HEAD.size + size]
                    if zlib.crc32(bytes([kind]) + data) != checksum:
                        cause = "cut short" if len(data) < size < _BLOCK - at else "damaged"
                        place = file.tell() - len(block) + at
                        problems.append(f"{path} is {cause} at byte {place:,}; the rest is read")
                        yield 0, b""
                        break
                    yield kind, data
                    at += _HEAD.size + size
                block, at = file.read(_BLOCK), 0
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None
