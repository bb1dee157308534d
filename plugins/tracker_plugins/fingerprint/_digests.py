"""Digests that are computed where a tensor lies, and read back only at a boundary.

They are for telling an accident, and are no protection against someone who wants a collision.
"""

import hashlib
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tracker._shared.models import (
    block_of,
    is_data,
    is_dtensor,
    layers_of_wrapping,
    without_compile_prefix,
)

_WORDS_AT_ONCE = 2**18
#: Up to this many bytes on the CPU, NumPy is quicker than a call of torch's.
_SMALL_BYTES = 2**16
#: Each is a checksum, still on its device or not, or text that describes a value.
Parts = list[Any]


class StepDigests:
    """Owns the parts of one step's digests."""

    def __init__(self) -> None:
        self._batch: Parts = []
        self._rng: dict[str, str] = {}
        #: By attached name and block. A model's parameters are kept apart from its buffers.
        self._weights: dict[tuple[str, str], Parts] = defaultdict(list)
        self._state: dict[tuple[str, str], Parts] = defaultdict(list)
        self._sharded: set[tuple[str, str]] = set()
        self._wrapped: list[str] = []

    def add_batch(self, batch: Any) -> None:
        self._batch += _parts(batch)

    def add_state(self, attached: Mapping[str, Any], depth: int) -> None:
        self._rng = _generators()
        owners: dict[int, str] = {}
        for name, item in attached.items():
            if isinstance(item, nn.Module):
                owners |= self._add_model(name, item, depth)
        for name, item in attached.items():
            if isinstance(item, torch.optim.Optimizer):
                for group in item.param_groups:
                    self._add((name, "settings"), {k: v for k, v in group.items() if k != "params"})
                    for each in group["params"]:
                        self._add((name, owners.get(id(each), "")), item.state.get(each, {}))
            # A loader's state is the data's, and a scaler's can be had only by waiting for the device.
            elif not (is_data(item) or isinstance(item, nn.Module | torch.GradScaler)):
                self._add((name, ""), item.state_dict())

    def _add_model(self, name: str, item: nn.Module, depth: int) -> dict[int, str]:
        *wrappers, model = layers_of_wrapping(item)
        if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in wrappers):
            self._wrapped.append(name)
        modules, owners = dict(model.named_modules()), {}
        for key, tensor in (*model.named_parameters(), *model.named_buffers()):
            block = without_compile_prefix(f"{block_of(key, modules, depth)}.").rstrip(".")
            owners[id(tensor)] = block
            if not nn.parameter.is_lazy(tensor):
                parts = self._add((name, block), tensor)
                self._weights[name, block] += parts if isinstance(tensor, nn.Parameter) else []
        return owners

    def _add(self, key: tuple[str, str], value: Any) -> Parts:
        self._sharded.update([key] if any(map(is_dtensor, _leaves(value))) else [])
        self._state[key] += (parts := _parts(value))
        return parts

    def read(self) -> dict[str, Any]:
        """Returns plain data. This waits for the device."""

        def by_name(digests: Mapping[tuple[str, str], Parts]) -> dict[str, dict[str, str]]:
            found: dict[str, dict[str, str]] = {}
            for (name, block), parts in digests.items():
                found.setdefault(name, {})[block] = combined(parts)
            return found

        replicated = {k: v for k, v in self._weights.items() if k not in self._sharded}
        return {
            "batch": combined(self._batch) if self._batch else "",
            "rng": self._rng,
            "state": by_name(self._state),
            "weights": by_name(replicated),
            "sharded": sorted(self._sharded),
            "wrapped": self._wrapped,
        }


def combined(parts: Parts) -> str:
    plain = [int(part) if isinstance(part, Tensor) else part for part in parts]
    return hashlib.blake2b(ascii(plain).encode(), digest_size=6).hexdigest()


def _generators() -> dict[str, str]:
    """A GPU's generator keeps its state on the host, so this does not wait."""
    legacy: Any = np.random.get_state()
    states = {"python": [hash(random.getstate()[1])], "numpy": _parts(legacy[1:])}
    states["torch"] = _parts(torch.get_rng_state())
    if torch.cuda.is_initialized():
        states["cuda"] = _parts(torch.cuda.get_rng_state())
    return {name: combined(parts) for name, parts in states.items()}


def _leaves(value: Any, depth: int = 8) -> Iterator[Any]:
    fields = getattr(value, "__dict__", None) if hasattr(value, "__dataclass_fields__") else value
    if depth and isinstance(fields, Mapping | list | tuple):
        for item in fields.values() if isinstance(fields, Mapping) else fields:
            yield from _leaves(item, depth - 1)
    else:
        yield value


def _parts(value: Any) -> Parts:
    """An object of any other type has no form that is the same in every process, and is left out."""
    parts: Parts = []
    for leaf in _leaves(value):
        if isinstance(leaf, Tensor):
            parts += _checksums(leaf)
        elif isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind != "O":
            parts.append(hashlib.sha256(leaf.tobytes()).hexdigest())
        elif isinstance(leaf, int | float | str | bytes):
            parts.append(leaf)
    return parts


def _checksums(tensor: Any) -> Parts:
    """Sums the tensor's 64-bit words, each times an odd number that depends on its place."""
    tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return [str(tensor.layout)]
    parts: Parts = [tuple(tensor.shape)]
    data = tensor.resolve_conj().contiguous().view(-1).view(torch.uint8) if tensor.numel() else None
    if data is None:
        return parts
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    if data.is_cpu and len(data) <= _SMALL_BYTES:
        small = data.numpy().view(np.int64)
        return [*parts, int((small ^ small >> 32).dot(_multipliers()[: len(small)]))]
    for words in data.view(torch.int64).split(_WORDS_AT_ONCE):
        mixed = (words >> 32).bitwise_xor_(words)
        parts.append(mixed.mul_(_multipliers_on(words.device)[: len(words)]).sum())
    return parts


def _scrambled(places: Any) -> Any:
    """It uses only operators, so that NumPy and every device give the same numbers."""
    places = places * 0x2545F4914F6CDD1D
    return (places ^ places >> 29) * 0x5851F42D4C957F2D | 1


@cache
def _multipliers() -> Any:
    return _scrambled(np.arange(1, _SMALL_BYTES // 8 + 1, dtype=np.int64))


@cache
def _multipliers_on(device: torch.device) -> Tensor:
    multipliers: Tensor = _scrambled(torch.arange(1, _WORDS_AT_ONCE + 1, device=device))
    return multipliers
