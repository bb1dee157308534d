"""Decides what becomes of a name that two libraries log.

It belongs to the first, since each library counts steps its own way. What another one logs is left
out for as long as it only repeats those values, and is otherwise the curve ``LIBRARY/NAME``.
"""

import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

Point = tuple[int | None, Any]

#: One library may be this many values behind the other, as W&B is until it commits a row.
_RECENT = 8
_MOST_REPEATS = 10_000


class _Second:
    """Owns the points that a second library has logged under a name, while they are left out."""

    def __init__(self) -> None:
        #: These are kept because two different curves may begin alike.
        self.repeats: deque[Point] = deque(maxlen=_MOST_REPEATS)
        #: The first library may be about to log this value.
        self.unmatched: list[Point] = []
        self.differs = False


class Names:
    def __init__(self, write: Callable[[dict[str, Any], int | None], None]) -> None:
        self._write = write
        self._owners: dict[str, tuple[str, deque[Any], dict[str, _Second]]] = {}
        self._lock = threading.RLock()

    def own(self, library: str, values: dict[str, Any], step: int | None) -> dict[str, Any]:
        """Returns the values whose names are the library's own, and sees to the others."""
        own = values
        for name, value in values.items():
            if (entry := self._owners.get(name)) is None:
                entry = self._owners.setdefault(name, (library, deque(maxlen=_RECENT), {}))
            owner, recent, seconds = entry
            kept = value if type(value) is float else _number(value)
            if owner != library:
                own = {key: each for key, each in own.items() if key != name}
                self._from_second(library, name, (step, kept))
                continue
            recent.append(kept)
            if seconds:
                with self._lock:
                    for second in seconds.values():
                        if second.unmatched and _same(second.unmatched[0][1], kept):
                            second.repeats.append(second.unmatched.pop())
        return own

    def _from_second(self, library: str, name: str, point: Point) -> None:
        with self._lock:
            _, recent, seconds = self._owners[name]
            second = seconds.get(library) or seconds.setdefault(library, _Second())
            if second.differs or second.unmatched:
                second.unmatched.append(point)
                self._separate(f"{library}/{name}", second)
            elif any(_same(point[1], value) for value in reversed(recent.copy())):
                second.repeats.append(point)
            else:
                second.unmatched.append(point)

    def _separate(self, name: str, second: _Second) -> None:
        points = [*second.repeats, *second.unmatched]
        second.differs, second.unmatched = True, []
        second.repeats.clear()
        for step, value in points:
            self._write({name: value}, step)

    def flush(self) -> None:
        with self._lock:
            for name, (_, _, seconds) in list(self._owners.items()):
                for library, second in seconds.items():
                    if second.unmatched:
                        self._separate(f"{library}/{name}", second)


def _number(value: Any) -> Any:
    """A value on a device stays there, since only a comparison needs to wait for it."""
    if not getattr(value, "is_cpu", True):
        return value.detach()
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return value  # the run says what is wrong with it


def _same(one: Any, other: Any) -> bool:
    try:
        one, other = float(one), float(other)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return False
    # One library may have been given the value in single precision.
    return math.isclose(one, other, rel_tol=1e-7) or (math.isnan(one) and math.isnan(other))
