"""Smooths logged values. Logging only appends to a list, and the sums are made in bulk later."""

import math
from collections import deque
from collections.abc import Mapping
from itertools import chain
from operator import itemgetter, mul
from typing import Any

from tracker_plugins._formulas import source
from tracker_plugins.console._options import ConsoleOptions

#: This many names are shown, and also those that the options name.
MAX_METERS = 16
_MAX_WAITING = 1500


class Meter:
    """Owns the latest values of one name, and the weighted sum of all its values."""

    def __init__(self, window: int) -> None:
        self.window: deque[float] = deque(maxlen=window)
        self.total = 0.0
        self.count = 0.0

    def extend(self, values: list[float], weights: list[float] | float) -> None:
        """Adds values, with a weight for each or one weight for all."""
        self.window.extend(values[-(self.window.maxlen or 0) :])
        if isinstance(weights, list):
            self.total += sum(map(mul if all(weights) else _weighted, values, weights))
            self.count += sum(weights)
        else:
            self.total += _weighted(sum(values), weights)
            self.count += weights * len(values)

    @property
    def global_avg(self) -> float:
        return self.total / self.count if self.count else math.nan

    def statistics(self) -> dict[str, float]:
        # NaN cannot be sorted, and must not be hidden.
        ordered = [math.nan] if any(map(math.isnan, self.window)) else sorted(self.window)
        return {
            "value": self.window[-1],
            "median": ordered[(len(ordered) - 1) // 2],
            "avg": sum(self.window) / len(self.window),
            "max": ordered[-1],
            "global_avg": self.global_avg,
            "total": self.total,
            "count": self.count,
        }


def _weighted(value: float, weight: float) -> float:
    return value * weight if weight else 0.0  # the mean of an empty batch is NaN


class Meters:
    """Owns the meters of one pass, and the logged rows that are not yet added to them."""

    def __init__(self, options: ConsoleOptions) -> None:
        self._options = options
        self._meters: dict[str, Meter] = {}
        self._wanted = wanted_names(options)
        # Plain dicts and floats rather than events, which would keep the garbage collector busy.
        self._rows: list[Mapping[str, float]] = []
        self._weights: list[float] = []
        self._waiting = 0
        self._interval_loss = Meter(1)

    def add(self, values: Mapping[str, float], weight: float) -> None:
        self._rows.append(values)
        self._weights.append(weight)
        self._waiting += len(values) + 1
        if self._waiting > _MAX_WAITING:
            self._aggregate()

    def read(self) -> Mapping[str, Meter]:
        self._aggregate()
        return self._meters

    def end_interval(self) -> float | None:
        """Returns the total loss since the previous call, if any was logged."""
        self._aggregate()
        meter, self._interval_loss = self._interval_loss, Meter(1)
        return meter.total if meter.window else None

    def state(self) -> dict[str, Any]:
        return {name: [list(m.window), m.total, m.count] for name, m in self.read().items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, (window, total, count) in state.items():
            if meter := self._meter(name):
                meter.window.extend(window)
                meter.total, meter.count = total, count

    def _meter(self, name: str) -> Meter | None:
        if name not in self._meters and (len(self._meters) < MAX_METERS or name in self._wanted):
            own = self._options.meters.get(name)
            self._meters[name] = Meter((own and own.window) or self._options.window)
        return self._meters.get(name)

    def _aggregate(self) -> None:
        if not self._rows:
            return
        known = len(self._meters)
        same_weight = self._weights.count(self._weights[0]) == len(self._weights)
        weights = self._weights[0] if same_weight else self._weights
        aggregated = sum(self._aggregate_name(name, weights) for name in self._meters)
        if aggregated + len(self._rows) < self._waiting:  # some values have no meter yet
            for name in dict.fromkeys(chain.from_iterable(self._rows)):
                self._meter(name)
            for name in list(self._meters)[known:]:
                self._aggregate_name(name, weights)
        self._rows, self._weights, self._waiting = [], [], 0

    def _aggregate_name(self, name: str, weights: list[float] | float) -> int:
        """Adds one name's waiting values to its meter, and returns how many there were."""
        rows = self._rows
        try:
            values = list(map(itemgetter(name), rows))
        except KeyError:
            values = [row[name] for row in rows if name in row]
            if isinstance(weights, list):
                weights = [n for row, n in zip(rows, weights, strict=True) if name in row]
        self._meters[name].extend(values, weights)
        if name == "loss":
            self._interval_loss.extend(values, weights)
        return len(values)


def wanted_names(options: ConsoleOptions) -> set[str]:
    """Returns the metrics that are shown however many others there are."""
    names = {"loss", source(options.perplexity), source(options.psnr), *options.meters}
    return {name for name in names if name}
