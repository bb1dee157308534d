"""Copying tensors to host memory quickly: the only part of a save that holds the loop."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

_Shape = tuple[torch.Size, torch.dtype, bool]


class Snapshot:
    """Keeps its buffers from save to save: filling fresh memory costs several times the copy."""

    def __init__(self) -> None:
        self._free: dict[_Shape, list[torch.Tensor]] = {}
        self._used: dict[_Shape, list[torch.Tensor]] = defaultdict(list)
        self._copies: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}
        self._devices: set[torch.device] = set()
        self._events: list[torch.cuda.Event] = []

    def begin(self) -> None:
        """The previous snapshot must have been written: its buffers are about to be reused."""
        self._free, self._used = self._used, defaultdict(list)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        if (
            type(tensor) is not torch.Tensor
            or tensor.layout != torch.strided
            or tensor.is_quantized
        ):
            return tensor.to("cpu", copy=True)
        # Tied weights stay tied. The source is held so that its address cannot be handed out again.
        identity = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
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


def _allocate(shape: torch.Size, dtype: torch.dtype, pinned: bool) -> torch.Tensor:
    size = shape.numel() * dtype.itemsize
    if pinned or size < 4 * 2**20:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)
    # NumPy asks for huge pages, which makes the first copy into a large buffer faster.
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)
