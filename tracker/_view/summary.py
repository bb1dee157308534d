"""One run in brief: what a table of runs shows."""

from pathlib import Path
from typing import Any

from tracker._log.facts import read_facts
from tracker._log.history import History
from tracker._log.liveness import is_open
from tracker._log.reader import Damage
from tracker.errors import TrackerError
from tracker.events import EpochEnd, Metrics, Mode, Model, Parent, PassEnd, Status


class Stat(Model):
    """One metric. ``min`` and ``max`` pass over NaN, and are NaN only if every value is."""

    count: int
    last: float
    last_step: int
    min: float
    min_step: int
    max: float
    max_step: int


class Target(Model):
    """The metric that ranks runs, and which way is better."""

    name: str = "valid/loss"
    mode: Mode = "min"


class BestValue(Model):
    """The goal's best value, whether or not a checkpoint was saved there."""

    name: str
    mode: Mode
    value: float
    step: int


class Summary(Model):
    dir: Path
    #: The folder's name. ``discover.labels`` tells runs of the same name apart.
    name: str
    id: str = ""
    #: None if the run cannot be read at all: ``problems`` says why.
    status: Status | None = None
    reason: str = ""
    #: Seconds since the Unix epoch: the first start, and the latest event.
    started: float | None = None
    updated: float | None = None
    #: Time spent in attempts, without the gaps between them.
    seconds: float = 0.0
    step: int = 0
    epoch: int = 0
    attempts: int = 0
    config: dict[str, Any] = {}
    tags: dict[str, str] = {}
    notes: list[str] = []
    parent: Parent | None = None
    goal: Target = Target()
    best: BestValue | None = None
    metrics: dict[str, Stat] = {}
    #: Damaged lines, or what makes the whole run unreadable.
    problems: list[str] = []


def summarise(run_dir: Path) -> Summary:
    """Never raises for a damaged run, and prints nothing: see ``problems``."""
    try:
        alive = is_open(run_dir)
        history = History(run_dir, Damage(quiet=True))
        facts = read_facts(history)
        points: dict[str, list[tuple[float, int]]] = {}
        step = epoch = 0
        updated = facts.started
        for event in history.events():
            updated = event.time
            if isinstance(event, Metrics):
                step = max(step, event.step)
                for name, value in event.values.items():
                    points.setdefault(name, []).append((value, event.step))
            elif isinstance(event, EpochEnd | PassEnd):
                epoch = event.epoch
    except (TrackerError, OSError) as error:
        return Summary(dir=run_dir, name=run_dir.name, problems=[str(error)])
    metrics = {}
    for name, series in points.items():
        real = [point for point in series if point[0] == point[0]] or series
        low, high = min(real, key=lambda p: p[0]), max(real, key=lambda p: p[0])
        metrics[name] = Stat(
            count=len(series), last=series[-1][0], last_step=series[-1][1],
            min=low[0], min_step=low[1], max=high[0], max_step=high[1],
        )  # fmt: skip
    goal = Target(name=facts.goal.name, mode=facts.goal.mode) if facts.goal else Target()
    best = None
    if stat := metrics.get(goal.name):
        value, at = (stat.min, stat.min_step) if goal.mode == "min" else (stat.max, stat.max_step)
        best = BestValue(name=goal.name, mode=goal.mode, value=value, step=at)
    return Summary(
        dir=run_dir, name=run_dir.name, id=facts.start.run_id if facts.start else "",
        status=facts.status(alive), started=facts.started, updated=updated,
        seconds=(updated or 0) - (facts.started or 0), step=step, epoch=epoch,
        attempts=len(history.attempts), config=facts.config, tags=facts.tags, notes=facts.notes,
        parent=facts.parent, goal=goal, best=best, metrics=metrics,
        problems=history.damage.messages,
    )  # fmt: skip
