"""Small marks that tell whether an array or a long container has changed."""

import zlib
from contextlib import suppress
from itertools import combinations, islice
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import torch
from torch import Tensor

from tracker._shared.digests import Digest, sample_of
from tracker._state import values
from tracker._state.values import Kind

#: An array up to this size is always read whole.
SMALL_BYTES = 2**14
_SAMPLED_NUMBERS, _SAMPLED_ITEMS = 1024, 8
_MOST_INSIDE, _SMALL_ITEM_BYTES = 100, 2**10
#: With fewer different values than this, two draws may hold the same ones by chance.
_ENOUGH_DIFFERENT = 16


class Mark(NamedTuple):
    version: int
    #: A checksum of the numbers or, if it is not ``whole``, of a sample of them.
    checksum: int
    whole: bool


def mark_of(array: Any, *, whole: bool) -> Mark:
    version = values.version_of(array)
    if not values.is_dense(array):
        return Mark(version, 0, whole)
    if not whole:
        ends = [array[0], array[-1]] if array.ndim > 1 else []
        head = array.flat[:_SAMPLED_NUMBERS] if isinstance(array, np.ndarray) else array[:0]
        samples = [sample_of(each, _SAMPLED_NUMBERS) for each in (array, head, *ends)]
    checksum = zlib.crc32(repr((tuple(array.shape), array.dtype)).encode())
    for each in [array] if whole else samples:
        checksum = google_crc32c.extend(checksum, bytes_of(each))
    return Mark(version, checksum, whole)


def bytes_of(array: Any) -> Any:
    if isinstance(array, Tensor):
        flat = array.detach().resolve_conj().reshape(-1).contiguous().cpu()
        return flat.view(torch.uint8).numpy() if len(flat) else b""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest_of_items(container: Any) -> str:
    """Digests a few items of a long container. A list's are spread over its length."""
    if isinstance(container, list | tuple):
        items = container[:: max(1, len(container) // _SAMPLED_ITEMS)]
    else:
        ordered = container.values() if isinstance(container, dict) else container
        items = [] if isinstance(container, set | frozenset) else [*islice(ordered, _SAMPLED_ITEMS)]
    return Digest(items, sampled=True).hex()


def inside_items(container: Any, most: int) -> list[Any] | None:
    """Lists all that a long container's items hold, if they can change and have so few parts."""
    if len(container) > most:
        return None
    parts, seen, can_change = values.items_of(container), set(), False
    if all(values.kind_of_class(cls) is Kind.PLAIN for cls in set(map(type, parts))):
        return None
    for at, part in enumerate(parts):
        if (kind := values.kind_of(part)) is Kind.PLAIN:
            continue
        is_new, parts[at] = id(part) not in seen, None
        seen.add(id(part))
        can_change = can_change or not isinstance(part, tuple)
        if kind is Kind.ARRAY:
            is_read = isinstance(part, np.ndarray) and values.is_dense(part)
            is_read = is_read and part.nbytes <= _SMALL_ITEM_BYTES
            parts[at] = zlib.crc32(part.tobytes()) if is_read else values.version_of(part)
        elif is_new and kind in (Kind.CONTAINER, Kind.OBJECT):
            inner = part if kind is Kind.CONTAINER else values.attributes_of(part)
            if len(parts) + len(inner) > most:
                return None
            parts[at] = len(inner)
            parts += values.items_of(inner)
    return parts if can_change else None


def digest_of_inside(value: Any) -> str:
    """Digests the arrays and generators near the top of a library's object, such as a simulator."""
    found, waiting = Digest(sampled=True), [value]
    for part in islice(waiting, _MOST_INSIDE):
        kind = values.kind_of(part)
        if kind in (Kind.ARRAY, Kind.GENERATOR):
            found.add(part if kind is Kind.ARRAY else values.state_of(part))
        elif kind is Kind.CONTAINER:
            waiting += islice(part.values() if isinstance(part, dict) else part, _SAMPLED_ITEMS)
        elif kind is Kind.FOREIGN:
            inside = values.attributes_of(part).values()
            waiting += (each for each in inside if not values.is_plain(each))
    return found.hex()


class Total(NamedTuple):
    """A sum over a value's items that does not depend on their order."""

    #: Items can move only between values of the same group.
    group: str
    sum: int
    different: int


def total_of(value: Any) -> Total | None:
    if isinstance(value, list | tuple):
        if value and all(type(item) is int for item in value[:: 1 + len(value) // 100]):
            with suppress(OverflowError, TypeError, ValueError):
                return total_of(np.array(value, np.int64))
        if not (value and values.is_plain(value[0])):
            return None
        total = sum(zlib.crc32(ascii(item).encode()) for item in value)
        return Total("items", total, len({*map(ascii, value[:100])}))
    if not (values.is_dense(value) and value.ndim and value.itemsize in (1, 2, 4, 8)):
        return None
    bits, total = np.frombuffer(bytes_of(value), f"u{value.itemsize}"), 0
    for first in range(0, len(bits), 2**16):
        words = bits[first : first + 2**16].astype(np.uint64) * np.uint64(0x2545F4914F6CDD1D)
        total += int((words ^ words >> np.uint64(29)).sum())
    group = f"{value.itemsize} bytes by {tuple(value.shape[1:])}"
    return Total(group, total, len(np.unique(bits[:: 1 + len(bits) // 1000])))


def dealt_differently(totals: dict[str, tuple[Total, Total]]) -> list[str]:
    """Names the values that hold other items than before, while together they hold the same."""
    moved = [name for name, (then, now) in totals.items() if then.sum != now.sum][:30]
    for names in (*combinations(moved, 2), *combinations(moved, 3), moved):
        pairs = [totals[name] for name in names]
        if (
            len({each.group for pair in pairs for each in pair}) == 1
            and sum(now.sum - then.sum for then, now in pairs) % 2**64 == 0
            and sum(now.different for _, now in pairs) >= _ENOUGH_DIFFERENT
        ):
            return list(names)
    return []
