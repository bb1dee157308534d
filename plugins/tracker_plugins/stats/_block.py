"""Accumulates the events of one block of the Stats file, and formats the block."""

import math
from dataclasses import dataclass, field

from tracker.events import ClientFailure, Costs, Metrics, PassEnd, RoundEnd
from tracker.plugin import printable

_WIDEST_ALIGNED_NAME = 40
_MAX_NAMED_FAILURES = 20
_LONGEST_FAILURE = 300


@dataclass
class Mean:
    """Holds a weighted mean, and the latest of the values behind it."""

    total: float = 0.0
    weight: float = 0.0
    count: int = 0
    last: float = math.nan

    def add(self, value: float, weight: float) -> None:
        if weight:
            self.total += value * weight
            self.weight += weight
        self.count += 1
        self.last = value

    def __str__(self) -> str:
        if self.count == 1 or not self.weight:
            return f"{self.last:.6g}"
        return f"{self.total / self.weight:.6g} (mean of {self.count}, last {self.last:.6g})"


@dataclass
class Block:
    """Holds the values of one epoch or, outside epochs, of the steps up to the end of a pass."""

    #: It is 0 outside an epoch, and also until a pass has given the epoch's number.
    epoch: int = 0
    step: int = 0
    seconds: float = 0.0
    #: Maps ``<phase>/<name>`` to the mean of all training passes, or of another phase's latest.
    passes: dict[str, Mean] = field(default_factory=dict)
    #: The logged values that no pass accounts for.
    logged: dict[str, Mean] = field(default_factory=dict)
    #: A pass outside any epoch has ended, so a later step belongs to the next block.
    complete: bool = False
    round: RoundEnd | None = None
    failures: list[str] = field(default_factory=list)

    def add_metrics(self, event: Metrics) -> None:
        for name, value in event.values.items():
            if name not in self.logged:
                self.logged[name] = Mean()
            self.logged[name].add(value, event.n)

    def add_pass(self, event: PassEnd) -> None:
        training = event.phase == "train"
        for name, value in event.means.items():
            key = f"{event.phase}/" + name.removeprefix(f"{event.phase}/")
            key += "_mean" if f"{key}_mean" in self.logged else ""
            self.logged.pop(key, None)
            if training:
                self.logged.pop(name, None)
            if not training or key not in self.passes:
                self.passes[key] = Mean()
            self.passes[key].add(value, event.weights.get(name, 1.0))

    def add_failure(self, event: ClientFailure) -> None:
        if len(self.failures) < _MAX_NAMED_FAILURES:
            self.failures.append(
                f"{event.client}: {event.kind}: {event.message}"[:_LONGEST_FAILURE]
            )

    def text(self, title: str, total_seconds: float) -> str:
        rows = _round_rows(self.round) if self.round else _time_rows(self.seconds, total_seconds)
        rows += [("failed client", printable(failure)) for failure in self.failures]
        means = [*self.passes.items(), *self.logged.items()]
        means.sort(key=lambda pair: not pair[0].startswith("train/"))
        rows += [(printable(name), str(mean)) for name, mean in means]
        width = min(max(len(name) for name, _ in rows), _WIDEST_ALIGNED_NAME)
        return f"{title}\n" + "".join(f"  {name:{width}}  {value}\n" for name, value in rows) + "\n"


def _time_rows(seconds: float, total_seconds: float) -> list[tuple[str, str]]:
    return [("time", f"{seconds:.3f} s"), ("total time", f"{total_seconds:.3f} s")]


def _round_rows(event: RoundEnd) -> list[tuple[str, str]]:
    # The round's own time is used rather than the epoch's, so that the rows add up.
    rows = _time_rows(event.costs.seconds, event.total.seconds)
    totals = _cost_breakdown(event.total)
    for name, seconds in _cost_breakdown(event.costs).items():
        rows.append((name, f"{seconds:.3f} s (all rounds {totals[name]:.3f} s)"))
    clients = f"{event.clients} averaged, {event.failed} failed, {event.examples} examples"
    return [*rows, ("clients", clients)]


def _cost_breakdown(costs: Costs) -> dict[str, float]:
    less_copy = costs.seconds - costs.copy_seconds
    return {
        "communication time": costs.communication_seconds,
        "data-copy time": costs.copy_seconds,
        "total - copy": less_copy,
        "total - copy - communication": less_copy - costs.communication_seconds,
    }
