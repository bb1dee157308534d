"""Copying tensors to host memory quickly, which is the only part of a save that holds the loop."""

import mmap
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from tracker._checkpoints.codec import pack, unsupported_sharding
from tracker._shared.models import is_dtensor

#: A buffer's size and type, and whether it is pinned.
_Shape = tuple[torch.Size, torch.dtype, bool]
_LARGE = 2**20
_MADV_WIPEONFORK = 18


class Snapshot:
    """Owns the host buffers. They serve every save, since filling fresh memory is much slower."""

    def __init__(self) -> None:
        self._buffers: dict[_Shape, list[torch.Tensor]] = defaultdict(list)
        self._events: list[torch.cuda.Event] = []
        self._reserving: threading.Thread | None = None

    def reserve(self, states: Mapping[str, Any]) -> None:
        """Allocates the buffers that a snapshot of such state would still need."""
        if self._reserving and self._reserving.is_alive():
            return
        tensors: list[torch.Tensor] = []
        for name, state in states.items():
            pack(state, tensors.append, name)
        distinct = {_identity(t): t for t in tensors if _is_plain(t)}.values()
        wanted = Counter(_shape(t) for t in distinct if t.is_cuda or t.nbytes >= _LARGE)
        wanted -= Counter({shape: len(buffers) for shape, buffers in self._buffers.items()})

        def allocate(pinned: bool) -> None:
            with suppress(OSError, RuntimeError):  # if memory is short, the save says so
                for shape in wanted.elements():
                    if shape[2] == pinned:
                        self._buffers[shape].append(_allocate(*shape, touch=True))

        allocate(pinned=True)  # on another thread, pinning could spoil a CUDA graph capture
        if wanted:
            thread = threading.Thread(None, allocate, "tracker-reserve", (False,), daemon=True)
            thread.start()
            self._reserving = thread

    def take(self, states: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a packed copy. The previous one must be on disk, as its buffers are reused."""
        if self._reserving:
            self._reserving.join()
        spare, self._buffers = self._buffers, defaultdict(list)
        # Tied weights stay tied. Each source is held so that its address cannot be used again.
        copies: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.detach()
            if is_dtensor(tensor):
                raise unsupported_sharding("a tensor that is saved")
            if not _is_plain(tensor):
                return tensor.to("cpu", copy=True)
            if (identity := _identity(tensor)) not in copies:
                shape = _shape(tensor)
                buffer = spare[shape].pop() if spare[shape] else _allocate(*shape)
                self._buffers[shape].append(buffer)
                copies[identity] = (tensor, buffer.copy_(tensor, non_blocking=tensor.is_cuda))
            return copies[identity][1]

        packed = {name: pack(state, copy, name) for name, state in states.items()}
        # The copies are queued ahead of the next step's kernels, so only the writer has to wait.
        devices = {source.device for source, _ in copies.values() if source.is_cuda}
        self._events = [torch.cuda.current_stream(device).record_event() for device in devices]
        return packed

    def wait(self) -> None:
        """Returns once the copies from devices have arrived."""
        for event in self._events:
            event.synchronize()


def _is_plain(tensor: torch.Tensor) -> bool:
    dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return dense and not tensor.is_quantized


def _shape(tensor: torch.Tensor) -> _Shape:
    return tensor.shape, tensor.dtype, tensor.is_cuda


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)


def _allocate(
    shape: torch.Size, dtype: torch.dtype, pinned: bool, *, touch: bool = False
) -> torch.Tensor:
    size = shape.numel() * dtype.itemsize
    with torch.inference_mode(False):  # or a later save outside that mode could not refill it
        if pinned or size < _LARGE:
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            # Shared with forked DataLoader workers, every page would be faulted in again.
            for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
                with suppress(OSError):
                    memory.madvise(advice)
        array = np.frombuffer(memory, np.uint8)
        if touch:
            array.fill(0)
        return torch.from_numpy(array).view(dtype).view(shape)
