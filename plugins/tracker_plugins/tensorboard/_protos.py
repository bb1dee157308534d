"""TensorBoard's protobuf messages, built from the schemas that tensorboardX ships.

Importing any part of tensorboardX imports torch, which costs the follower seconds and hundreds of
megabytes. So the schemas are read as data, into a pool that nothing else in the process shares.
"""

import ast
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2

_SITE = Path(str(distribution("tensorboardX").locate_file("")))
_POOL = descriptor_pool.DescriptorPool()


@cache
def _load(schema: str) -> Any:
    """Adds a ``.proto`` file and those that it imports to the pool, and returns its descriptor."""
    serialized = struct_pb2.DESCRIPTOR.serialized_pb
    if schema != struct_pb2.DESCRIPTOR.name:
        # protoc embeds the compiled schema in the module that it generates, as one bytes literal.
        module = _SITE / schema.replace(".proto", "_pb2.py")
        values = (getattr(node, "value", None) for node in ast.walk(ast.parse(module.read_bytes())))
        serialized = max((value for value in values if isinstance(value, bytes)), key=len)
    for dependency in descriptor_pb2.FileDescriptorProto.FromString(serialized).dependency:
        _load(dependency)
    return _POOL.AddSerializedFile(serialized)


def _message(schema: str, name: str) -> Any:
    descriptor = _load(f"tensorboardX/proto/{schema}.proto").message_types_by_name[name]
    return message_factory.GetMessageClass(descriptor)


Record = _message("event", "Event")
HParams = _message("plugin_hparams", "HParamsPluginData")
GraphDef = _message("graph", "GraphDef")
Layout = _message("layout", "Layout")
DATA_TYPES = _load("tensorboardX/proto/types.proto").enum_types_by_name["DataType"].values_by_name
