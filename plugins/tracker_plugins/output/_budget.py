"""Keeps the output within its size: the first lines as they come, and the last ones at the end."""

from collections import deque
from collections.abc import Callable

from tracker.events import Output
from tracker_plugins.output.printing import Stream

_NOTICE = "[tracker: the output passed max_bytes; only its last lines follow, when the run ends]\n"
_LONGEST_TAIL = 2**16


class Budget:
    """Owns the count of bytes that are left, and the latest lines once there are none."""

    def __init__(self, max_bytes: int, mask: Callable[[str], str]) -> None:
        self._mask = mask
        self._tail_size = min(max_bytes // 4, _LONGEST_TAIL)
        self._left = max_bytes - self._tail_size - len(_NOTICE)
        self._tail: deque[tuple[Stream, bytes]] | None = None
        self._held = 0

    def spend(self, stream: Stream, lines: str) -> list[Output]:
        """Returns the events to record now."""
        if not lines:
            return []
        if self._tail is not None:
            self._hold(stream, lines.encode(errors="backslashreplace"))
            return []
        data = lines.encode(errors="backslashreplace")
        # Masking is slow, so it is spared the lines that cannot fit.
        cut = data.rfind(b"\n", 0, self._left) + 1
        masked, rest = self._mask(data[:cut].decode()).encode(), data[cut:]
        cut = masked.rfind(b"\n", 0, self._left) + 1
        kept, rest = masked[:cut], masked[cut:] + rest
        self._left -= len(kept)
        ready = [Output(stream=stream, text=kept.decode())] if kept else []
        if rest:
            self._tail = deque()
            self._hold(stream, rest)
            ready.append(Output(stream="stderr", text=_NOTICE))
        return ready

    def _hold(self, stream: Stream, data: bytes) -> None:
        assert self._tail is not None
        self._tail.append((stream, _last_lines(data, self._tail_size)))
        self._held += len(self._tail[-1][1])
        while self._held - len(self._tail[0][1]) >= self._tail_size:
            self._held -= len(self._tail.popleft()[1])

    def finish(self) -> list[Output]:
        ready, room = deque[Output](), self._tail_size
        for stream, data in reversed([(s, self._mask(d.decode())) for s, d in self._tail or ()]):
            if kept := _last_lines(data.encode(), room):
                ready.appendleft(Output(stream=stream, text=kept.decode()))
                room -= len(kept)
        return list(ready)


def _last_lines(data: bytes, size: int) -> bytes:
    return data if len(data) <= size else data[-size - 1 :].partition(b"\n")[2]
