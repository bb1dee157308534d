"""Digests that are computed where a tensor lies, and read back only when they are asked for.

They are for telling an accident, and are no protection against someone who wants a collision.
"""

import hashlib
import random
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tracker._shared.models import is_dtensor

_WORDS_AT_ONCE = 2**18
_SAMPLED_NUMBERS, _SAMPLED_ITEMS = 256, 1024


class Digest:
    """A digest of tensors, arrays, numbers and text, in containers and dataclasses.

    Any other object has no form that is the same in every process, and is left out. Of a sharded
    tensor it has this rank's part. With ``sampled`` it reads only a few numbers of each array.
    """

    def __init__(self, *values: Any, sampled: bool = False) -> None:
        #: Each is a checksum, still on its device or not, or a plain value.
        self._parts: list[Any] = []
        self._sampled = sampled
        for value in values:
            self.add(value)

    @classmethod
    def of_generators(cls) -> dict[str, Self]:
        """Digests each global random generator. A GPU's keeps its state on the host."""
        legacy: Any = np.random.get_state()
        states = {"python": hash(random.getstate()[1]), "numpy": legacy[1:]}
        states["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            states["cuda"] = torch.cuda.get_rng_state()
        return {name: cls(state) for name, state in states.items()}

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, value: Any) -> None:
        """Adds a value as it is now, without waiting for its device."""
        if isinstance(value, Digest):
            self._parts += value._parts
            return
        for leaf in islice(_leaves(value), _SAMPLED_ITEMS if self._sampled else None):
            if isinstance(leaf, Tensor):
                self._parts += self._checksums(leaf)
            elif isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind != "O":
                numbers = sample_of(leaf, _SAMPLED_NUMBERS) if self._sampled else leaf
                self._parts.append(hashlib.sha256(numbers.tobytes()).hexdigest())
            elif isinstance(leaf, int | float | str | bytes):
                self._parts.append(leaf)

    def hex(self, size: int = 6) -> str:
        """Returns that many bytes as digits. This waits for the device."""
        plain = [int(part) if isinstance(part, Tensor) else part for part in self._parts]
        return hashlib.blake2b(ascii(plain).encode(), digest_size=size).hexdigest()

    def _checksums(self, tensor: Any) -> list[Any]:
        """Sums the tensor's 32-bit words, each times an odd 64-bit number that goes by its place.

        The words are half as wide as the sum, so that no bit of them is lost to an overflow.
        """
        if not is_readable(tensor := local_part(tensor)):
            return [str(tensor.layout)]
        parts: list[Any] = [tuple(tensor.shape)]
        if not tensor.numel():
            return parts
        tensor = sample_of(tensor, _SAMPLED_NUMBERS) if self._sampled else tensor
        data = tensor.resolve_conj().contiguous().view(-1).view(torch.uint8)
        if len(data) % 4 or data.storage_offset() % 4:
            data = torch.cat([data, data.new_zeros(-len(data) % 4)])
        words = data.view(torch.int32)
        return parts + (_sums_on_host(words) if words.is_cpu else _sums_on_device(words))


def _sums_on_host(words: Tensor) -> list[Any]:
    """NumPy gives the same sums as a device, and is quicker here than torch."""
    array = words.numpy()
    pieces = (array[at : at + _WORDS_AT_ONCE] for at in range(0, len(array), _WORDS_AT_ONCE))
    return [int(each.dot(_multipliers()[: len(each)])) for each in pieces]


def _sums_on_device(words: Tensor) -> list[Any]:
    multipliers = _multipliers_on(words.device)
    return [(each * multipliers[: len(each)]).sum() for each in words.split(_WORDS_AT_ONCE)]


def local_part(tensor: Any) -> Any:
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()


def is_readable(tensor: Tensor) -> bool:
    odd = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout == torch.strided and not odd


def sample_of(array: Any, most: int) -> Any:
    """Returns about that many numbers, spread over the array, whatever its strides are."""
    size = array.numel() if isinstance(array, Tensor) else array.size
    stride = 1 if size <= most else size // most | 1
    if not isinstance(array, Tensor):
        return np.asarray(array).flat[::stride]
    if array.is_contiguous():
        return array.detach().view(-1)[::stride]
    return array.detach().take(_places(size, stride, array.device))


@lru_cache(256)
def _places(size: int, stride: int, device: torch.device) -> Tensor:
    return torch.arange(0, size, stride, device=device)


def _leaves(value: Any, depth: int = 8) -> Iterator[Any]:
    fields = getattr(value, "__dict__", None) if hasattr(value, "__dataclass_fields__") else value
    if depth and isinstance(fields, Mapping | list | tuple | deque):
        for item in fields.values() if isinstance(fields, Mapping) else fields:
            yield from _leaves(item, depth - 1)
    else:
        yield value


def _scrambled(places: Any) -> Any:
    """It uses only operators, so that NumPy and every device give the same numbers."""
    places = places * 0x2545F4914F6CDD1D
    return (places ^ places >> 29) * 0x5851F42D4C957F2D | 1


@cache
def _multipliers() -> Any:
    return _scrambled(np.arange(1, _WORDS_AT_ONCE + 1, dtype=np.int64))


@cache
def _multipliers_on(device: torch.device) -> Tensor:
    multipliers: Tensor = _scrambled(torch.arange(1, _WORDS_AT_ONCE + 1, device=device))
    return multipliers
