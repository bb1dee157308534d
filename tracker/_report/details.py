"""Gathers everything that the page shows of one run, within limits on its size."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeVar

from tracker import events
from tracker._checkpoints.index import best_of, read_index
from tracker._log.columns import Columns
from tracker._log.history import History
from tracker._log.reader import Damage
from tracker._record.goodput import measure
from tracker._record.summary import Summary
from tracker._report.curves import Clock, Curve, Points
from tracker._report.federation import Federation
from tracker._report.overview import rank
from tracker._report.plain import digest, evenly_spaced, line, settings
from tracker._report.timeline import TimelineEntry, timeline_entry
from tracker._shared.config import flatten
from tracker.errors import TrackerError

_Item = TypeVar("_Item")
_PICTURES_PER_STEP = 8


@dataclass(frozen=True)
class Limits:
    """Sets how many items of each kind the page gets for one run."""

    metrics: int = 5000
    readings: int = 100
    client_lines: int = 30
    config_keys: int = 2000
    epochs: int = 2000
    events_of_a_kind: int = 200
    kinds: int = 40
    clients: int = 1000
    image_names: int = 200
    image_steps: int = 1000

    def fewer_curves(self) -> Self:
        most = self.metrics * 3 // 4
        readings, lines = min(self.readings, most // 3), min(self.client_lines, most // 8)
        return replace(self, metrics=most, readings=readings, client_lines=lines)

    def less_text(self) -> Self:
        halved = ("config_keys", "epochs", "events_of_a_kind", "clients")
        return replace(self, **{name: getattr(self, name) // 2 for name in halved})


@dataclass
class Details:
    """Holds one run's data for the page, the curves that it refers to by key, and what was left out."""

    data: dict[str, Any] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    omissions: list[str] = field(default_factory=list)

    def add_curve(self, curve: Curve, *names: str) -> str:
        """Adds a curve under a key made from its names, which stays the same as a live run grows."""
        self.curves[key := digest(repr(names))] = curve
        return key

    def first(self, items: Sequence[_Item], limit: int, what: str) -> Sequence[_Item]:
        self.count(limit, len(items), what)
        return items[:limit]

    def count(self, limit: int, total: int, what: str) -> None:
        if total > limit:
            self.omissions.append(f"{limit:,} of {total:,} {what} are shown.")


class RunData:
    """Holds a snapshot of one run. Reading it may raise ``TrackerError`` or ``OSError``."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self._history = history = History(summary.dir, Damage(quiet=True))
        self._columns = Columns(history)
        self._problems: list[str] = []
        self._epochs: dict[int, int] = {}
        self._timeline: defaultdict[str, list[TimelineEntry]] = defaultdict(list)
        self._readings: defaultdict[str, list[tuple[int, float, float]]] = defaultdict(list)
        self._images: dict[str, dict[int, list[events.Image]]] = {}
        self._federation = Federation()
        self._goodput, _ = measure(history)
        self._read_events()
        starts = {n: attempt.start.time for n, attempt in history.attempts.items() if attempt.start}
        self.clock = Clock([(at, self._columns.latest.get(n, at)) for n, at in starts.items()])

    @property
    def points(self) -> int:
        return sum(map(self._columns.count, self._columns.names))

    def _read_events(self) -> None:
        try:
            checkpoints = self._history.surviving(read_index(self._history))
        except TrackerError as error:
            checkpoints = []
            self._problems.append(str(error))
        on_disk, best = {each.path for each in checkpoints}, best_of(checkpoints)
        for event in self._history.events(metrics=False):
            match event:
                case events.EpochEnd():
                    self._epochs[event.step] = event.epoch
                case events.SystemSample():
                    for name, value in event.values.items():
                        self._readings[name].append((event.step, event.time, value))
                case events.Image():
                    self._images.setdefault(event.name, {}).setdefault(event.step, []).append(event)
                case events.ClientResult() | events.ClientFailure() | events.RoundEnd():
                    self._federation.apply(event)
            if found := timeline_entry(event, on_disk, best.path if best else ""):
                self._timeline["pruned" if found.mark == "pruned" else found.kind].append(found)

    def details(self, limits: Limits) -> Details:
        details = Details()
        goal = self.summary.goal.name if self.summary.goal else ""
        folder = f"{self.summary.dir}/"
        names = sorted(self._columns.names, key=lambda name: rank(name, goal))
        readings = details.first(list(self._readings), limits.readings, "system readings")
        config = list(flatten(self.summary.config).items())
        details.data = {
            "metrics": [
                {
                    "name": line(name),
                    "rank": rank(name, goal),
                    "id": details.add_curve(self._curve(name), "metric", name),
                }
                for name in details.first(names, limits.metrics, "metrics")
            ],
            "system": [
                {
                    "name": line(name),
                    "id": details.add_curve(Curve.of(self._readings[name]), "system", name),
                }
                for name in readings
            ],
            "config": settings(details.first(config, limits.config_keys, "config keys")),
            "epochs": self._epoch_ends(limits.epochs),
            "goodput": vars(self._goodput) | {"share": self._goodput.share},
            "moments": self._chosen_entries(details, limits),
            "images": self._galleries(details, limits),
            "federation": self._clients(details, limits),
            "problems": [line(text.replace(folder, ""), 600) for text in self._problems],
            "omissions": details.omissions,
        }
        return details

    def _curve(self, name: str) -> Curve:
        return Curve(self._columns.count(name), partial(self._read, name))

    def _read(self, name: str) -> Points:
        array = self._columns.array
        return array(name, "steps"), array(name, "times"), array(name, "values")

    def _epoch_ends(self, limit: int) -> dict[str, list[float]]:
        """Returns steps and the epochs done at each, between which the page interpolates."""
        ends: list[tuple[float, float]] = sorted(self._epochs.items())
        if not ends and "epoch" in self._columns:  # as Lightning and Transformers log it
            steps, _, values = self._read("epoch")
            chosen = evenly_spaced(range(len(steps)), limit)
            ends = sorted(
                dict(zip(steps[chosen].tolist(), values[chosen].tolist(), strict=True)).items()
            )
        elif ends and ends[0][0] > 0 and (len(ends) == 1 or ends[0][1] == 1):
            ends.insert(0, (0, 0))
        ends = evenly_spaced(ends, limit)
        return {"steps": [step for step, _ in ends], "numbers": [epoch for _, epoch in ends]}

    def _chosen_entries(self, details: Details, limits: Limits) -> list[dict[str, Any]]:
        chosen: list[TimelineEntry] = []
        for kind in details.first(list(self._timeline), limits.kinds, "kinds of event"):
            chosen += evenly_spaced(self._timeline[kind], limits.events_of_a_kind)
            if kind != "pruned":
                details.count(limits.events_of_a_kind, len(self._timeline[kind]), f"{kind} events")
        chosen.sort(key=lambda each: each.time)
        return [asdict(each) | {"time": self.clock.at(each.time)} for each in chosen]

    def _galleries(self, details: Details, limits: Limits) -> list[dict[str, Any]]:
        galleries = []
        shown = 0
        for name, by_step in list(self._images.items())[: limits.image_names]:
            frames = [
                {"step": step, "path": image.path, "width": image.width}
                for step in evenly_spaced(sorted(by_step), limits.image_steps)
                for image in by_step[step][-_PICTURES_PER_STEP:]
            ]
            shown += len(frames)
            galleries.append({"name": line(name), "frames": frames})
        total = sum(len(images) for by_step in self._images.values() for images in by_step.values())
        details.count(shown, total, "images")
        return galleries

    def _clients(self, details: Details, limits: Limits) -> dict[str, Any] | None:
        if not self._federation:
            return None
        details.count(limits.clients, len(self._federation.clients), "clients")
        details.count(limits.client_lines, len(self._federation.clients), "clients' curves")
        return self._federation.describe(details.add_curve, limits.clients, limits.client_lines)
