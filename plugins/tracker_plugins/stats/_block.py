"""One block of the Stats file, while its events are still coming."""

import math
from dataclasses import dataclass, field

from tracker.events import Metrics, PassEnd
from tracker.plugin import printable

_WIDEST_ALIGNED_NAME = 40


@dataclass
class Mean:
    """A weighted mean, and the latest of the values behind it."""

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
    """An epoch or, outside epochs, all up to a step at which passes ended."""

    #: 0 outside an epoch, and in one until a pass has told its number.
    epoch: int = 0
    step: int = 0
    seconds: float = 0.0
    #: By ``<phase>/<name>``: the means over all training passes, and of the latest other ones.
    passes: dict[str, Mean] = field(default_factory=dict)
    #: The logged values that no pass accounts for.
    logged: dict[str, Mean] = field(default_factory=dict)
    #: A pass outside any epoch has ended, so a later step belongs to the next block.
    complete: bool = False

    def add_metrics(self, event: Metrics) -> None:
        for name, value in event.values.items():
            if name not in self.logged:
                self.logged[name] = Mean()
            self.logged[name].add(value, event.n)

    def add_pass(self, event: PassEnd) -> None:
        training = event.phase == "train"
        for name, value in event.means.items():
            key = f"{event.phase}/{name}"
            self.logged.pop(key, None)
            if training:
                self.logged.pop(name, None)
            if not training or key not in self.passes:
                self.passes[key] = Mean()
            self.passes[key].add(value, event.weights.get(name, 1.0))

    def text(self, title: str, total_seconds: float) -> str:
        rows = [("time", f"{self.seconds:.3f} s"), ("total time", f"{total_seconds:.3f} s")]
        means = [*self.passes.items(), *self.logged.items()]
        means.sort(key=lambda pair: not pair[0].startswith("train/"))
        rows += [(printable(name), str(mean)) for name, mean in means]
        width = min(max(len(name) for name, _ in rows), _WIDEST_ALIGNED_NAME)
        return f"{title}\n" + "".join(f"  {name:{width}}  {value}\n" for name, value in rows) + "\n"
