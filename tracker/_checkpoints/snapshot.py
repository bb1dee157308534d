"""Copying tensors to host memory quickly: the only part of a save that holds the loop."""

import mmap
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

_Shape = tuple[torch.Size, torch.dtype, bool]
_LARGE = 2**20
_MADV_WIPEONFORK = 18


class Snapshot:
    """Keeps its buffers from save to save: filling fresh memory costs several times the copy."""

    def __init__(self) -> None:
        self._free: dict[_Shape, list[torch.Tensor]] = {}
        self._used: dict[_Shape, list[torch.Tensor]] = defaultdict(list)
        self._copies: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}
        self._devices: set[torch.device] = set()
        self._events: list[torch.cuda.Event] = []
        self._reserving: threading.Thread | None = None

    def reserve(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gets buffers ready on a thread, so that the first save is as quick as the others."""
        if self._reserving and self._reserving.is_alive():
            return
        large = {_identity(t): t for t in tensors if _is_plain(t) and t.nbytes >= _LARGE}
        # Pinning on another thread could spoil a CUDA graph capture, so that waits for the save.
        wanted = Counter((t.shape, t.dtype, False) for t in large.values() if not t.is_cuda)
        wanted -= Counter({shape: len(buffers) for shape, buffers in self._used.items()})

        def allocate() -> None:
            with suppress(OSError):  # if memory is short, the save says so
                for shape in wanted.elements():
                    self._used[shape].append(_allocate(*shape, touch=True))

        if wanted:
            self._reserving = threading.Thread(target=allocate, name="tracker-reserve", daemon=True)
            self._reserving.start()

    def begin(self) -> None:
        """The previous snapshot must have been written: its buffers are about to be reused."""
        if self._reserving:
            self._reserving.join()
        self._free, self._used = self._used, defaultdict(list)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        if not _is_plain(tensor):
            return tensor.to("cpu", copy=True)
        # Tied weights stay tied. The source is held so that its address cannot be handed out again.
        identity = _identity(tensor)
        if identity not in self._copies:
            shape = (tensor.shape, tensor.dtype, tensor.is_cuda)
            spare = self._free.get(shape)
            buffer = spare.pop() if spare else _allocate(*shape)
            self._used[shape].append(buffer)
            self._copies[identity] = (tensor, buffer.copy_(tensor, non_blocking=tensor.is_cuda))
            if tensor.is_cuda:
                self._devices.add(tensor.device)
        return self._copies[identity][1]

    def end(self) -> None:
        # The copies are queued ahead of the next step's kernels, so only the writer has to wait.
        self._events = [torch.cuda.current_stream(d).record_event() for d in self._devices]
        self._free, self._copies, self._devices = {}, {}, set()

    def wait(self) -> None:
        """Returns once the copies from devices have arrived."""
        for event in self._events:
            event.synchronize()


def _is_plain(tensor: torch.Tensor) -> bool:
    dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return dense and not tensor.is_quantized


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
