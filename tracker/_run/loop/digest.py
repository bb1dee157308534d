"""A quick checksum of a batch, or of any nested value, from a sample of its numbers."""

import sys
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

_MOST_LEAVES, _MOST_NUMBERS, _MOST_DEPTH = 64, 256, 4


def digest(value: Any, *, read_devices: bool = False) -> int:
    """It is the same in every process. Tensors on a device count only with ``read_devices``."""
    checksum = 0
    for leaf in islice(_leaves(value, _MOST_DEPTH), _MOST_LEAVES):
        checksum = zlib.crc32(_bytes_of(leaf, read_devices), checksum)
    return checksum


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if depth and isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        for item in islice(items, _MOST_LEAVES):
            yield from _leaves(item, depth - 1)
    else:
        yield value


def _bytes_of(leaf: Any, read_devices: bool) -> bytes:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and type(leaf) in (torch.Tensor, torch.nn.Parameter):
        readable = leaf.is_cpu or (read_devices and not leaf.is_meta)
        if not readable or leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized:
            return b""
        flat = leaf.detach().reshape(-1)
        return repr(flat[:: 1 + len(flat) // _MOST_NUMBERS].tolist()).encode()
    if numpy and isinstance(leaf, numpy.ndarray | numpy.generic) and leaf.dtype.kind != "O":
        return bytes(leaf.flat[:: 1 + leaf.size // _MOST_NUMBERS].tobytes())
    return ascii(leaf)[:1000].encode() if isinstance(leaf, int | float | str) else b""
