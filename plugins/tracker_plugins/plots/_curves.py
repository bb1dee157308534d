"""Gathers the data of the pictures from events. It stays small however long the run is."""

import math
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from tracker import plugin
from tracker.events import (
    Checkpoint,
    ClientFailure,
    ClientResult,
    Config,
    Event,
    Goal,
    Metrics,
)

MAX_SCORES = 3
MAX_POINTS = 1000
_MAX_CLIENT_POINTS = 200
_MAX_CLIENTS = 100
_MAX_NAMES = 16
_PHASES = ("train", "valid")

Point = tuple[int, float]


class _State(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings", defer_build=True, extra="forbid")


class Series(_State):
    """Holds a line's points, and thins them to half whenever there are too many."""

    points: list[Point] = []

    def add(self, step: int, value: float, most: int) -> None:
        self.points.append((step, value))
        if len(self.points) > most:
            import numpy as np

            steps, values = np.array(self.points, dtype=np.float64).T
            self.points = [self.points[i] for i in plugin.thin(values, most // 2, steps)]


class Client(_State):
    """Holds one federated client's loss curve and its totals over the run."""

    loss: Series = Series()
    rounds: int = 0
    failures: int = 0
    examples: int = 0
    compute_seconds: float = 0.0
    copy_seconds: float = 0.0
    communication_seconds: float = 0.0


class Panel(NamedTuple):
    title: str
    lines: dict[str, list[Point]]


class Curves(_State):
    """Holds everything that the pictures show. It is the sink's saved state."""

    #: The scores that were asked for, if any were.
    wanted: list[str] | None = None
    goal: str = "valid/loss"
    classes: int | None = None
    series: dict[str, Series] = {}
    clients: dict[str, Client] = {}
    undrawn: bool = False

    def add(self, event: Event) -> None:
        if isinstance(event, Metrics):
            for name, value in event.values.items():
                if name in self.series or self._start_series_if_wanted(name):
                    self.series[name].add(event.step, value, MAX_POINTS)
                    self.undrawn |= name != "loss" or "train/loss" not in self.series
        elif isinstance(event, Config):
            classes = event.values.get("classes")
            count = len(classes) if isinstance(classes, list) else classes
            self.classes = count if isinstance(count, int) and count > 1 else None
        elif isinstance(event, Goal):
            self.goal = event.name
        elif isinstance(event, ClientResult | ClientFailure):
            self._add_client(event)
        elif isinstance(event, Checkpoint):
            self.undrawn = True

    def _start_series_if_wanted(self, name: str) -> bool:
        asked = map(_base, ["loss", self.goal, *(self.wanted or ())])
        if _base(name) in asked or (self.wanted is None and self._may_be_a_score(name)):
            self.series[name] = Series()
        return name in self.series

    def _may_be_a_score(self, name: str) -> bool:
        """Limits the names kept for each phase, but always keeps one that validation has too."""
        phase, _, base = name.partition("/")
        if phase not in _PHASES or not base:
            return False
        taken = sum(known.startswith(f"{phase}/") for known in self.series)
        return taken < _MAX_NAMES or f"valid/{base}" in self.series

    def _add_client(self, event: ClientResult | ClientFailure) -> None:
        if event.client not in self.clients:
            if len(self.clients) >= _MAX_CLIENTS:
                return
            self.clients[event.client] = Client()
        client, self.undrawn = self.clients[event.client], True
        if isinstance(event, ClientFailure):
            client.failures += 1
            return
        if "loss" in event.values:
            client.loss.add(event.step, event.values["loss"], _MAX_CLIENT_POINTS)
        client.rounds += 1
        client.examples = event.examples
        client.compute_seconds += event.costs.compute_seconds
        client.copy_seconds += event.costs.copy_seconds
        client.communication_seconds += event.costs.communication_seconds

    def panels(self, *, perplexity: bool) -> list[Panel]:
        validated = [name for name in self.series if name.startswith("valid/")]
        trained = [name for name in self.series if name.startswith("train/")]
        candidates = [self.goal, *(validated or trained)] if self.wanted is None else self.wanted
        scores = [self._panel(base) for base in dict.fromkeys(map(_base, candidates))]
        scores = [panel for panel in scores if panel.lines and panel.title != "loss"]
        loss = self._panel("loss")
        panels = [loss, *scores[:MAX_SCORES]]
        if perplexity and all(panel.title != "perplexity" for panel in panels):
            lines = {
                name.removesuffix("loss") + "perplexity": [(step, _exp(v)) for step, v in points]
                for name, points in loss.lines.items()
            }
            panels.append(Panel("perplexity", lines))
        return [panel for panel in panels if panel.lines]

    def _panel(self, base: str) -> Panel:
        # The values of single steps stand in until a pass has given their mean.
        training = f"train/{base}" if f"train/{base}" in self.series else base
        names = (training, f"valid/{base}")
        return Panel(
            base, {name: self.series[name].points for name in names if name in self.series}
        )


def _base(name: str) -> str:
    phase, _, base = name.partition("/")
    return base if phase in _PHASES and base else name


def _exp(value: float) -> float:
    try:
        return math.exp(value)
    except OverflowError:
        return math.inf
