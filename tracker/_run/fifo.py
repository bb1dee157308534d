"""One bounded queue for whatever is logged while device values are on their way."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from tracker._run.device import TorchTransport, Transfer, Transport
from tracker._shared.text import describe, warn

_Item = TypeVar("_Item")

BATCH = 32
LIMIT = 4096
_LINGER_SECONDS = 0.2


@dataclass
class _Batch:
    opened: float
    snapshots: list[Any] = field(default_factory=list)
    transfer: Transfer | None = None
    rows: list[list[float] | None] | None = None


class Fifo(Generic[_Item]):
    """Items leave in the order they came, each with the values of its tensors."""

    def __init__(self) -> None:
        self.transport: Transport | None = None
        self.entries: deque[tuple[_Item, _Batch | None, int]] = deque()
        self._open: _Batch | None = None
        self._warned = False

    def put(self, item: _Item, tensors: Sequence[Any] = ()) -> None:
        if not tensors:
            self.entries.append((item, None, 0))
            return
        self.transport = self.transport or TorchTransport()
        snapshot = self.transport.snapshot(tensors)
        batch = self._open = self._open or _Batch(time.monotonic())
        self.entries.append((item, batch, len(batch.snapshots)))
        batch.snapshots.append(snapshot)

    def take(self, *, wait: bool) -> Iterator[tuple[_Item, list[float] | None]]:
        """What has arrived, or with ``wait`` everything. The values are None if the device failed."""
        while self.entries:
            must = wait or len(self.entries) > LIMIT
            if (batch := self._open) and (must or self._is_due(batch)):
                self._open = None
                self._send(batch)
            item, batch, row = self.entries[0]
            if batch is not None and batch.rows is None and not self._collect(batch, must):
                return
            self.entries.popleft()
            yield item, batch.rows[row] if batch and batch.rows else []

    def _is_due(self, batch: _Batch) -> bool:
        return len(batch.snapshots) >= BATCH or time.monotonic() - batch.opened >= _LINGER_SECONDS

    def _send(self, batch: _Batch) -> None:
        assert self.transport is not None
        try:
            batch.transfer = self.transport.send(batch.snapshots)
        except Exception as error:
            self._lose(batch, error)

    def _collect(self, batch: _Batch, wait: bool) -> bool:
        try:
            if batch.transfer is None or not (wait or batch.transfer.ready()):
                return False
            batch.rows = list(batch.transfer.result())
        except Exception as error:
            self._lose(batch, error)
        return True

    def _lose(self, batch: _Batch, error: Exception) -> None:
        batch.rows = [None] * len(batch.snapshots)
        if not self._warned:
            self._warned = True
            warn(f"could not read logged values from the device: {describe(error)}")
