"""Bringing one-element tensors to the host without waiting for their device.

A call's CUDA tensors are stacked, because the caller or a CUDA graph may overwrite them, and copied
into pinned memory that was filled with a marker. A value has arrived when its marker is gone. So
polling makes no CUDA call: any thread may do it, it cannot disturb a graph capture, and it still
works after a device-side assert has made every CUDA call fail.
"""

import time
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Protocol

#: The number of values that can be on their way at once.
RING_SIZE = 2**16
#: The bits of a NaN that no arithmetic produces.
_MARKER = 0x7FF5_7AC4_E12D_0001
_READ_DELAY_SECONDS = 0.2
# Tensors are stacked only if they agree in these. Stacking across types would round the values.
_kind_of = attrgetter("device", "dtype", "ndim")


class Copy(Protocol):
    """Values that are on their way to the host."""

    def ready(self) -> bool:
        """Whether ``result`` would return at once."""

    def result(self) -> list[float]:
        """Waits for the values if it must. It raises if the device failed before sending them."""


class Cuda:
    """All the CUDA calls that logging makes. Tests put a fake device in its place."""

    def holds(self, tensor: Any) -> bool:
        return bool(tensor.is_cuda)

    def allocate(self, size: int) -> Any:
        import torch

        with torch.inference_mode(False):  # or a call outside that mode could not write to it
            return torch.empty(size, dtype=torch.float64, device="cpu", pin_memory=True)

    def start_copy(self, source: Any, target: Any) -> Callable[[], None]:
        """Queues the copy on the current stream, and returns a function that waits for it."""
        import torch

        stream = torch.cuda.current_stream(source.device)
        target.copy_(source, non_blocking=True)
        return lambda: stream.record_event().synchronize()


class Transport:
    """Owns the pinned ring buffer. Copies take its slots in order, and are read in that order."""

    def __init__(self, cuda: Cuda) -> None:
        import torch

        self._torch, self._cuda = torch, cuda
        self._ring: Any = None
        self._bits: Any = None
        self._next_slot = 0
        self._last_blocking_read = 0.0

    def send(self, tensors: Sequence[Any]) -> Copy:
        """Takes the tensors' values as they are now. As a rule that is two kernels and one copy."""
        kinds = list(map(_kind_of, tensors))
        if kinds.count(kinds[0]) == len(kinds):
            return self._send_stack(tensors)
        groups: dict[object, list[int]] = {}
        for index, kind in enumerate(kinds):
            groups.setdefault(kind, []).append(index)
        return _Merged([(at, self._send_stack([tensors[i] for i in at])) for at in groups.values()])

    def _send_stack(self, tensors: Sequence[Any]) -> Copy:
        with self._torch.no_grad():
            stacked = self._torch.stack(list(tensors)).reshape(-1)
        size = len(tensors)
        if not self._cuda.holds(stacked) or size > RING_SIZE // 8:
            return _DelayedRead(stacked, self)
        if self._ring is None:
            self._ring = self._cuda.allocate(RING_SIZE)
            self._bits = self._ring.numpy().view("int64")
        first = self._next_slot if self._next_slot + size <= RING_SIZE else 0
        self._next_slot = end = first + size
        bits = self._bits[first:end]
        bits.fill(_MARKER)
        return _PinnedCopy(bits, self._cuda.start_copy(stacked.double(), self._ring[first:end]))

    def may_read(self, sent_at: float) -> bool:
        """Whether a blocking read of what was sent then is free, or has been put off long enough."""
        overdue = time.monotonic() - sent_at >= _READ_DELAY_SECONDS
        return overdue or sent_at <= self._last_blocking_read

    def read(self, tensor: Any, sent_at: float) -> list[float]:
        values = [float(value) for value in tensor.tolist()]
        if sent_at > self._last_blocking_read:
            self._last_blocking_read = time.monotonic()
        return values


class _PinnedCopy:
    def __init__(self, bits: Any, wait: Callable[[], None]) -> None:
        self._bits, self._wait = bits, wait

    def ready(self) -> bool:
        return _MARKER not in self._bits.tolist()

    def result(self) -> list[float]:
        if not self.ready():
            try:
                self._wait()
            except RuntimeError:
                if not self.ready():  # else the device failed in a later step
                    raise
        values: list[float] = self._bits.view("float64").tolist()
        return values


class _DelayedRead:
    """For other accelerators. A read blocks, so it is put off until one wait serves many calls."""

    def __init__(self, tensor: Any, transport: Transport) -> None:
        self._tensor, self._transport, self._sent_at = tensor, transport, time.monotonic()

    def ready(self) -> bool:
        return self._transport.may_read(self._sent_at)

    def result(self) -> list[float]:
        return self._transport.read(self._tensor, self._sent_at)


class _Merged:
    """Several copies, each with the indices that its values had in the call."""

    def __init__(self, parts: list[tuple[list[int], Copy]]) -> None:
        self._parts = parts

    def ready(self) -> bool:
        return all(copy.ready() for _, copy in self._parts)

    def result(self) -> list[float]:
        pairs = (pair for at, copy in self._parts for pair in zip(at, copy.result(), strict=True))
        return [value for _, value in sorted(pairs)]
