"""Gathers what the page shows of one run, in two parts so that its curves need not wait."""

from collections import defaultdict
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

from tracker import events
from tracker._log.columns import Columns
from tracker._log.history import History
from tracker._log.reader import Damage
from tracker._record.output import with_last_output
from tracker._record.summary import OVER_RANKS, Summary
from tracker._report.artifacts import Artifacts
from tracker._report.attachments import Attachments
from tracker._report.branches import abandoned
from tracker._report.commands import run_argument
from tracker._report.curves import Clock, Curve, Points
from tracker._report.federation import Federation
from tracker._report.overview import rank
from tracker._report.parts import Limits, Part
from tracker._report.passes import Passes
from tracker._report.plain import evenly_spaced, line, paragraph
from tracker._report.ranks import Ranks
from tracker._report.story import Story
from tracker._report.timeline import Timeline
from tracker._shared.config import flatten
from tracker._view.configs import setting


def _read(columns: Columns, name: str) -> Points:
    return *columns.axes(name), columns.array(name, "values")


class _Scan:
    """Holds what only a search of the whole log finds, which takes seconds for a long one."""

    def __init__(self, history: History, story: Story) -> None:
        self.epochs: dict[int, int] = {}
        self.readings: defaultdict[str, list[tuple[int, float, float]]] = defaultdict(list)
        #: The machine that each reading came from last.
        self.hosts: dict[str, str] = {}
        self.attachments = Attachments(history.dir)
        self.artifacts, self.federation = Artifacts(), Federation()
        self.passes, self.ranks = Passes(), Ranks()
        self.branches = abandoned(history, story.by_attempt)
        number, host = None, ""
        for event in with_last_output(history, history.events(metrics=False)):
            self.passes.apply(event)
            match event:
                case events.Start():
                    chapter, host = story.by_attempt.get(event.attempt), event.host
                    number = chapter.number if chapter else None
                case events.EpochEnd():
                    self.epochs[event.step] = event.epoch
                case events.PassEnd(phase="train") | events.Extremes():
                    self.ranks.apply(event)
                case events.SystemSample():
                    for name, value in event.values.items():
                        self.readings[name].append((event.step, event.time, value))
                        self.hosts[name] = event.host or host
                case events.ClientResult() | events.ClientFailure() | events.RoundEnd():
                    self.federation.apply(event)
                case events.Artifact() | events.Input():
                    self.artifacts.apply(event)
                case _:
                    self.attachments.apply(event, number)


def _family(name: str) -> str:
    return name.rpartition("/")[0] if OVER_RANKS.fullmatch(name) else ""


class RunData:
    """Holds a snapshot of one run. Reading it may raise ``TrackerError`` or ``OSError``."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self._history = history = History(summary.dir, Damage(quiet=True))
        columns = Columns(history)
        # The story reads the log again, which a run that has had no trouble is spared for now.
        is_plain = len(history.attempts) == 1 and summary.status in ("finished", "running")
        self._timeline = Timeline([] if is_plain else self._story.chapters, history, columns)
        self._curves = {
            name: Curve(columns.count(name), partial(_read, columns, name))
            for name in columns.names
        }
        self.points = sum(curve.count for curve in self._curves.values())
        starts = {n: attempt.start.time for n, attempt in history.attempts.items() if attempt.start}
        self.clock = Clock([(at, columns.latest.get(n, at)) for n, at in starts.items()])

    def details(self, limits: Limits) -> Part:
        """Returns the metrics, config and events, which come from the cached columns."""
        part = Part()
        goal = self.summary.goal.name if self.summary.goal else ""
        folder = f"{self.summary.dir}/"
        names = sorted(self._curves, key=lambda name: rank(name, goal))
        config = part.first(
            [*flatten(self.summary.config).items()], limits.config_keys, "config keys"
        )
        part.data = {
            "metrics": [
                {
                    "name": line(name),
                    "rank": rank(name, goal),
                    "id": part.add_curve(self._curves[name], "metric", name, family=_family(name)),
                }
                for name in part.first(names, limits.metrics, "metrics")
            ],
            "config": {
                line(key): paragraph(setting(value), limits.config_characters)
                for key, value in config
            },
            "moments": self._moments(part, limits),
            "problems": [
                paragraph(text.replace(folder, ""), 600) for text in self._timeline.problems
            ],
            "omissions": part.omissions,
        }
        return part

    def extras(self, limits: Limits) -> Part:
        """Returns all the rest."""
        part, scan = Part(), self._scan
        chapters = part.first(self._story.chapters[::-1], limits.events_of_a_kind, "attempts")
        part.data = {
            "argument": run_argument(self.summary.dir),
            "chapters": [asdict(chapter) for chapter in reversed(chapters)],
            "goodput": vars(self._story.goodput) | {"share": self._story.goodput.share},
            "system": [
                {
                    "name": line(name),
                    "rank": 0,
                    "host": line(scan.hosts[name]),
                    "id": part.add_curve(Curve.of(scan.readings[name]), "system", name),
                }
                for name in part.first(list(scan.readings), limits.readings, "system readings")
            ],
            "epochs": self._epoch_ends(limits.epochs),
            "passes": [
                *part.first(scan.passes.ended, limits.passes, "passes over the data"),
                *scan.passes.open(),
            ],
            "branches": self._branches(part, limits),
            "ranks": scan.ranks.describe(part, limits),
            **scan.artifacts.describe(part, limits),
            "albums": scan.attachments.describe(part, limits),
            "federation": scan.federation.describe(part, limits) if scan.federation else None,
            "problems": [],
            "omissions": part.omissions,
        }
        return part

    @cached_property
    def _story(self) -> Story:
        return Story(self.summary, self._history)

    @cached_property
    def _scan(self) -> _Scan:
        return _Scan(self._history, self._story)

    def _epoch_ends(self, limit: int) -> dict[str, list[float]]:
        """Returns steps and the epochs done at each, between which the page interpolates."""
        ends: list[tuple[float, float]] = sorted(self._scan.epochs.items())
        if not ends and "epoch" in self._curves:  # as Lightning and Transformers log it
            steps, _, values = self._curves["epoch"].points
            chosen = evenly_spaced(range(len(steps)), limit)
            ends = sorted(
                dict(zip(steps[chosen].tolist(), values[chosen].tolist(), strict=True)).items()
            )
        elif ends and ends[0][0] > 0 and (len(ends) == 1 or ends[0][1] == 1):
            ends.insert(0, (0, 0))
        ends = evenly_spaced(ends, limit)
        return {"steps": [step for step, _ in ends], "numbers": [epoch for _, epoch in ends]}

    def _moments(self, part: Part, limits: Limits) -> list[dict[str, Any]]:
        chosen, by_kind = [], self._timeline.by_kind
        for kind in part.first(list(by_kind), limits.kinds, "kinds of event"):
            chosen += evenly_spaced(by_kind[kind], limits.events_of_a_kind)
            if by_kind[kind][0].mark != "deleted":
                part.count(limits.events_of_a_kind, len(by_kind[kind]), f"{kind} events")
        chosen.sort(key=lambda each: each.time)
        return [vars(each) | {"elapsed": self.clock.at(each.time)} for each in chosen]

    def _branches(self, part: Part, limits: Limits) -> list[dict[str, Any]]:
        goal, branches = self.summary.goal.name if self.summary.goal else "", self._scan.branches
        keys = sorted(branches, key=lambda key: (rank(key[1], goal), -key[0]))
        return [
            {
                "name": line(name),
                "rank": rank(name, goal),
                "id": part.add_curve(branches[attempt, name], "branch", attempt, name),
                "attempt": self._story.by_attempt[attempt].number,
            }
            for attempt, name in part.first(keys, limits.branches, "abandoned curves")
        ]
