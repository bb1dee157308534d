"""Bringing one-element tensors to the host without waiting for the device."""

import ctypes
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol


class Transfer(Protocol):
    def ready(self) -> bool:
        """Whether ``result`` would return at once."""

    def result(self) -> list[list[float]]:
        """For each snapshot, its values in the order they were given."""


class Transport(Protocol):
    def snapshot(self, tensors: Sequence[Any]) -> Any:
        """Copies on the device, since the caller or a CUDA graph may overwrite the tensors."""

    def send(self, snapshots: Sequence[Any]) -> Transfer:
        """Starts one copy to the host for many snapshots."""


#: Tensors of one device and dtype, stacked; the stream that did it; their places in the call.
_Stack = tuple[Any, Any, Sequence[int]]


class TorchTransport:
    """One kernel a call, as a rule, and one copy into pinned memory a batch."""

    def __init__(self) -> None:
        import torch

        self._torch = torch
        self._relaxed = threading.local()

    def snapshot(self, tensors: Sequence[Any]) -> list[_Stack]:
        torch = self._torch
        # Stacking across dtypes would round: a count in float16 stops at 65504.
        groups: dict[tuple[Any, Any], list[int]] = {}
        for place, tensor in enumerate(tensors):
            groups.setdefault((tensor.device, tensor.dtype), []).append(place)
        stacks: list[_Stack] = []
        with torch.no_grad():
            for (device, _), places in groups.items():
                flat = [t.reshape(()) if t.ndim else t for t in map(tensors.__getitem__, places)]
                stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
                stacks.append((torch.stack(flat), stream, places))
        return stacks

    def send(self, snapshots: Sequence[list[_Stack]]) -> Transfer:
        torch = self._torch
        groups: dict[tuple[Any, Any, Any], list[tuple[Any, int, Sequence[int]]]] = {}
        for row, stacks in enumerate(snapshots):
            for stack, stream, places in stacks:
                key = (stack.device, stack.dtype, stream.cuda_stream if stream else None)
                groups.setdefault(key, []).append(((stack, stream), row, places))
        parts = []
        for members in groups.values():
            stream = members[0][0][1]
            sources = [stack for (stack, _), _, _ in members]
            slots = [(row, place) for _, row, places in members for place in places]
            if stream is None:  # other accelerators: one blocking read a batch
                parts.append((torch.cat(sources).cpu(), None, slots))
                continue
            self.tolerate_capture()
            with torch.cuda.stream(stream):
                joined = torch.cat(sources)
                host = torch.empty_like(joined, device="cpu", pin_memory=True)
                parts.append((host.copy_(joined, non_blocking=True), stream.record_event(), slots))
        return _Copies(self, parts, len(snapshots))

    def tolerate_capture(self) -> None:
        """Keeps our background thread's CUDA calls from spoiling a graph capture on another."""
        if threading.current_thread().name != BACKGROUND or hasattr(self._relaxed, "done"):
            return
        self._relaxed.done = True
        with suppress(OSError, AttributeError):
            relaxed = ctypes.c_int(2)
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(relaxed))


BACKGROUND = "tracker-housekeeping"


class _Copies:
    def __init__(
        self,
        transport: TorchTransport,
        parts: list[tuple[Any, Any, list[tuple[int, int]]]],
        rows: int,
    ) -> None:
        self._transport = transport
        self._parts = parts
        self._rows = rows

    def ready(self) -> bool:
        events = [event for _, event, _ in self._parts if event is not None]
        if events:
            self._transport.tolerate_capture()
        return all(event.query() for event in events)

    def result(self) -> list[list[float]]:
        rows: list[dict[int, float]] = [{} for _ in range(self._rows)]
        for host, event, slots in self._parts:
            if event is not None:
                event.synchronize()
            for (row, place), value in zip(slots, host.tolist(), strict=True):
                rows[row][place] = float(value)
        return [[row[place] for place in range(len(row))] for row in rows]
