"""Bringing one-element tensors to the host without waiting for the device."""

import ctypes
import threading
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple, Protocol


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


#: Only tensors that agree in these are stacked. Across dtypes that would round: a count in float16
#: stops at 65504.
_kind_of = attrgetter("device", "dtype", "ndim")


class _Stack(NamedTuple):
    tensor: Any
    kind: tuple[Any, ...]
    #: The CUDA stream that made it, if any.
    stream: Any
    #: Of its values in the call.
    places: Sequence[int]


class _Part(NamedTuple):
    """Stacks of one kind, on their way to the host in one piece."""

    host: Any
    event: Any
    #: For each stack: its snapshot's index, and its places there.
    slots: list[tuple[int, Sequence[int]]]


class TorchTransport:
    """One kernel a call, as a rule, and one copy into pinned memory a batch."""

    def __init__(self) -> None:
        import torch

        self._torch = torch
        self._relaxed = threading.local()

    def snapshot(self, tensors: Sequence[Any]) -> list[_Stack]:
        kinds = list(map(_kind_of, tensors))
        if kinds.count(kinds[0]) == len(kinds):
            return [self._stack(tensors, kinds[0], range(len(kinds)))]
        groups: dict[tuple[Any, ...], list[int]] = {}
        for place, kind in enumerate(kinds):
            groups.setdefault(kind, []).append(place)
        return [self._stack([tensors[i] for i in at], kind, at) for kind, at in groups.items()]

    def _stack(
        self, tensors: Sequence[Any], kind: tuple[Any, ...], places: Sequence[int]
    ) -> _Stack:
        torch = self._torch
        with torch.no_grad():
            stacked = torch.stack(tensors)
        stream = torch.cuda.current_stream(kind[0]) if stacked.is_cuda else None
        return _Stack(stacked, kind, stream, places)

    def send(self, snapshots: Sequence[list[_Stack]]) -> Transfer:
        torch = self._torch
        groups: dict[tuple[Any, Any], list[tuple[int, _Stack]]] = {}
        for row, stacks in enumerate(snapshots):
            for stack in stacks:
                key = (stack.kind, stack.stream.cuda_stream if stack.stream else None)
                groups.setdefault(key, []).append((row, stack))
        parts = []
        for members in groups.values():
            stream = members[0][1].stream
            sources = [stack.tensor for _, stack in members]
            slots = [(row, stack.places) for row, stack in members]
            if stream is None:  # other accelerators: one blocking read a batch
                parts.append(_Part(torch.cat(sources).cpu(), None, slots))
                continue
            self.tolerate_capture()
            with torch.cuda.stream(stream):
                joined = torch.cat(sources)
                host = torch.empty_like(joined, device="cpu", pin_memory=True)
                host.copy_(joined, non_blocking=True)
                parts.append(_Part(host, stream.record_event(), slots))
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
    def __init__(self, transport: TorchTransport, parts: list[_Part], rows: int) -> None:
        self._transport = transport
        self._parts = parts
        self._rows = rows

    def ready(self) -> bool:
        events = [part.event for part in self._parts if part.event is not None]
        if events:
            self._transport.tolerate_capture()
        return all(event.query() for event in events)

    def result(self) -> list[list[float]]:
        rows: list[dict[int, float]] = [{} for _ in range(self._rows)]
        for host, event, slots in self._parts:
            if event is not None:
                event.synchronize()
            values = iter(host.flatten().double().tolist())
            for row, places in slots:
                rows[row].update(zip(places, values, strict=False))
        return [list(map(row.__getitem__, range(len(row)))) for row in rows]
