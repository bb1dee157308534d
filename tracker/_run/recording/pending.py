"""A bounded queue for whatever is recorded while device values are on their way."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from tracker._run.recording.device import RING_SIZE, Copy, Cuda, Transport
from tracker._shared.text import describe, warn

_Item = TypeVar("_Item")

MOST_ITEMS = 4096
# Half of the ring stays free, so that the next call cannot overwrite a value that is still unread.
_MOST_VALUES = RING_SIZE // 2


class PendingQueue(Generic[_Item]):
    """Owns the waiting items. They leave in the order they came, each with its tensors' values."""

    def __init__(self, cuda: Cuda) -> None:
        self.items: deque[tuple[_Item, Copy | None, int]] = deque()
        self._cuda = cuda
        self._transport: Transport | None = None
        self._values = 0
        self._warned = False

    def put(self, item: _Item, tensors: Sequence[Any] = ()) -> None:
        copy = None
        if tensors:
            self._transport = self._transport or Transport(self._cuda)
            copy = self._transport.send(tensors)
        self.items.append((item, copy, len(tensors)))
        self._values += len(tensors)

    def take(self, *, wait: bool) -> Iterator[tuple[_Item, list[float] | None]]:
        """Yields what has arrived, or with ``wait`` all. The values are None if the device failed."""
        while self.items:
            item, copy, size = self.items[0]
            full = len(self.items) > MOST_ITEMS or self._values > _MOST_VALUES
            if copy and not (wait or full or copy.ready()):
                return
            values = self._read(copy) if copy else []
            self.items.popleft()
            self._values -= size
            yield item, values

    def _read(self, copy: Copy) -> list[float] | None:
        try:
            return copy.result()
        except Exception as error:
            if not self._warned:
                self._warned = True
                warn(f"could not read logged values from the device: {describe(error)}")
            return None
