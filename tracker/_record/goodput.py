"""Where a run's wall time went, and how often it should save."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, fields

from tracker._log.columns import read_blocks
from tracker._log.history import History, Rule
from tracker._log.reader import read_events
from tracker.events import Checkpoint, End, Event, Horizon

_TYPES = frozenset({"horizon", "checkpoint", "epoch_end", "end"})


@dataclass(frozen=True)
class Goodput:
    """The seconds from a run's first start to the end of its latest training, by kind."""

    #: Training and evaluation that are part of the surviving history.
    kept: float = 0.0
    #: Training that a resume or a rewind abandoned.
    redone: float = 0.0
    #: The loop waited for a checkpoint.
    saving: float = 0.0
    #: From ``tracker.start`` to the first step: loading, building the model, finding the batch.
    starting: float = 0.0
    #: An unfinished run had no process: it was in the queue, or Python was being launched.
    down: float = 0.0

    @property
    def share(self) -> float:
        """The part of all that time which was kept, from 0 to 1."""
        total = sum(getattr(self, each.name) for each in fields(self))
        return self.kept / total if total else 0.0


@dataclass(frozen=True)
class SaveAdvice:
    """The time between checkpoints that would have lost the least, and what it is based on."""

    interval_seconds: float
    save_seconds: float
    seconds_between_failures: float


@dataclass
class _Timeline:
    """The moments of one attempt that tell how its time was spent."""

    first_metric: float | None = None
    first_pass: float | None = None
    last_kept: float = 0.0
    latest: float = 0.0
    saves: list[Checkpoint] = field(default_factory=list)
    end: End | None = None

    def add(self, event: Event, survives: bool) -> None:
        if isinstance(event, Horizon):
            self.first_pass = self.first_pass or event.time
        elif isinstance(event, End):
            self.end = event
        else:
            self.saves += [event] if isinstance(event, Checkpoint) else []
            self.last_kept = max(self.last_kept, event.time if survives else 0.0)

    @property
    def finished(self) -> bool:
        return self.end is not None and self.end.status == "finished"

    @property
    def ended_with_a_save(self) -> bool:
        """Whether the process waited for a last checkpoint, as it does after a signal."""
        if not (self.end and self.saves and self.end.step == self.saves[-1].step):
            return False
        return self.end.status == "killed" or "final" in self.saves[-1].roles


def _timelines(history: History) -> dict[int, _Timeline]:
    timelines: dict[int, _Timeline] = defaultdict(_Timeline)
    rules = history.rules()
    for attempt, block in read_blocks(history):
        own, table = timelines[attempt.number], block.table
        own.latest = max(own.latest, block.outline.latest)
        if len(table.times):
            own.first_metric = own.first_metric or float(table.times[0])
        if len(table.lines):
            own.last_kept = max(own.last_kept, float(table.times[table.lines.max()]))
        for start, end, kind in block.outline.others:
            if kind in _TYPES:
                for _, _, event in read_events(attempt.path, start, end, history.damage):
                    own.add(event, rules[attempt.number].apply(event, start) is not None)
    return timelines


def measure(history: History) -> tuple[Goodput, SaveAdvice | None]:
    """There is advice once a run with checkpoints has been resumed after a crash."""
    timelines, starts, rules = _timelines(history), history.starts, history.rules()
    # A fork's own start only marks the branch.
    attempts = [(n, timelines[n]) for n, start in starts.items() if not start.parent]
    used_loops = any(line.first_pass for _, line in attempts)

    def training_began(line: _Timeline) -> float | None:
        return line.first_pass if used_loops else line.first_metric

    while attempts and training_began(attempts[-1][1]) is None:
        attempts.pop()  # it only added a tag or a score
    seconds: dict[str, float] = defaultdict(float)
    failures, down_since, finished = 0, None, False
    for number, line in attempts:
        start, began = starts[number], training_began(line)
        if began is None and finished:
            continue
        seconds["down"] += max(0.0, start.time - down_since) if down_since else 0.0
        seconds["starting"] += max(0.0, (began or line.latest) - start.time)
        finished = line.finished
        down_since = None if finished else line.latest
        if began is not None:
            for kind, spent in _training_seconds(line, began, rules[number]).items():
                seconds[kind] += spent
            failures += not (finished or line.ended_with_a_save or line is attempts[-1][1])
    goodput = Goodput(**seconds)
    costs = [save.seconds for _, line in attempts for save in line.saves if save.seconds > 0]
    if not (failures and costs):
        return goodput, None
    # This is Young's approximation, which balances the saves against half an interval per failure.
    cost, between = sum(costs) / len(costs), (goodput.kept + goodput.redone) / failures
    return goodput, SaveAdvice(math.sqrt(2 * cost * between), cost, between)


def _training_seconds(line: _Timeline, began: float, rule: Rule) -> dict[str, float]:
    end = line.saves[-1].time if line.ended_with_a_save else line.latest
    kept_until = end if rule == Rule() else min(end, max(began, line.last_kept))
    early = sum(save.seconds for save in line.saves if began < save.time <= kept_until)
    late = sum(save.seconds for save in line.saves if save.time > kept_until)
    return {
        "kept": max(0.0, kept_until - began - early),
        "redone": max(0.0, end - kept_until - late),
        "saving": early + late + line.latest - end,
    }
