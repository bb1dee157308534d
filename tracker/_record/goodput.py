"""Where a run's wall time went, and how often it should save."""

import math
from dataclasses import astuple, dataclass, field, replace
from itertools import pairwise

from tracker._log.columns import read_blocks
from tracker._log.history import History, Rule
from tracker._log.reader import read_events
from tracker.events import Checkpoint, End, Event, Failure, Hang, Horizon, Start

_TYPES = frozenset({"horizon", "checkpoint", "epoch_end", "end", "hang", "failure"})


@dataclass(frozen=True)
class Goodput:
    """The seconds from a run's first start to the end of its latest one, by kind."""

    #: Training and evaluation that are part of the surviving history.
    kept: float = 0.0
    #: Training that a resume or a rewind abandoned.
    redone: float = 0.0
    #: The loop waited for a checkpoint.
    saving: float = 0.0
    #: From ``tracker.start`` to the first step: loading, building the model, finding the batch.
    #: A restart that failed before its first step counts here as a whole.
    starting: float = 0.0
    #: An unfinished run was in the queue, was being launched, or hung until it was ended.
    down: float = 0.0

    @property
    def share(self) -> float:
        """The part of all that time which was kept, from 0 to 1."""
        total = sum(astuple(self))
        return self.kept / total if total else 0.0


@dataclass(frozen=True)
class SaveAdvice:
    """The time between checkpoints that would have lost the least, and what it is based on."""

    interval_seconds: float
    save_seconds: float
    seconds_between_failures: float


@dataclass
class Spell:
    """One start of the job, or a fork or rewind: how it ended, and how its time was spent."""

    #: It is None for a restart that failed before it opened the run.
    start: Start | None
    began: float
    latest: float
    first_metric: float | None = None
    first_pass: float | None = None
    last_kept: float = 0.0
    saves: list[Checkpoint] = field(default_factory=list)
    hangs: list[Hang] = field(default_factory=list)
    end: End | None = None
    failure: Failure | None = None
    #: Its ``down`` is the time until the next start.
    spent: Goodput = Goodput()

    def add(self, event: Event, survives: bool) -> None:
        if isinstance(event, Horizon):
            self.first_pass = self.first_pass or event.time
        elif isinstance(event, End):
            self.end = event
        elif isinstance(event, Hang):
            self.hangs.append(event)
        else:
            self.saves += [event] if isinstance(event, Checkpoint) else []
            self.last_kept = max(self.last_kept, event.time if survives else 0.0)

    @property
    def only_branches(self) -> bool:
        """Whether it is a fork or a rewind, which writes its end along with its start."""
        at_once = self.end is not None and (self.end.status, self.end.time) == (
            "killed",
            self.began,
        )
        return at_once or bool(self.start and self.start.parent)

    @property
    def finished(self) -> bool:
        return self.end is not None and self.end.status == "finished"

    @property
    def ended_with_a_save(self) -> bool:
        """Whether the process waited for a last checkpoint, as it does after a signal."""
        if not (self.end and self.saves and self.end.step == self.saves[-1].step):
            return False
        return self.end.status == "killed" or "final" in self.saves[-1].roles


def _read(history: History) -> list[Spell]:
    spells = {n: Spell(start, start.time, start.time) for n, start in history.starts.items()}
    unopened: dict[tuple[int, int], Spell] = {}
    rules = history.rules()
    for attempt, block in read_blocks(history):
        if attempt.number < min(spells, default=0):
            continue  # it is the parent's
        own, table = spells.get(attempt.number, Spell(None, 0.0, 0.0)), block.table
        own.latest = max(own.latest, block.outline.latest)
        if len(table.times):
            own.first_metric = own.first_metric or float(table.times[0])
        if len(table.lines):
            own.last_kept = max(own.last_kept, float(table.times[table.lines.max()]))
        for start, end, kind in block.outline.others:
            if kind not in _TYPES:
                continue
            for _, _, event in read_events(attempt.path, start, end, history.damage):
                if not isinstance(event, Failure):
                    own.add(event, rules[attempt.number].apply(event, start) is not None)
                elif event.attempt is not None and event.attempt in spells:
                    spells[event.attempt].failure = event
                else:
                    failed = Spell(None, event.launched, event.time, failure=event)
                    unopened[attempt.number, start] = failed
    in_order = {(number, 0): spell for number, spell in spells.items()} | unopened
    return [in_order[place] for place in sorted(in_order)]


def spells_of(history: History) -> list[Spell]:
    """Lists the starts since the run was made or forked. Only those made to train have spent time."""
    spells, rules = _read(history), history.rules()
    used_loops = any(spell.first_pass for spell in spells)
    counted: list[tuple[Spell, float | None]] = []
    for spell in spells:
        began = spell.first_pass if used_loops else spell.first_metric
        only_adds = began is None and (spell.finished or (counted and counted[-1][0].finished))
        if not (spell.only_branches or only_adds):
            counted.append((spell, began))
    for spell, began in counted:
        seconds = {"starting": max(0.0, (began or spell.latest) - spell.began)}
        if began is not None and spell.start:
            seconds |= _training_seconds(spell, began, rules.get(spell.start.attempt, Rule()))
        spell.spent = Goodput(**seconds)
    for (spell, _), (following, _) in pairwise(counted):
        if not spell.finished:
            down = spell.spent.down + max(0.0, following.began - spell.latest)
            spell.spent = replace(spell.spent, down=down)
    return spells


def total_of(spells: list[Spell]) -> Goodput:
    return Goodput(*map(sum, zip(*(astuple(spell.spent) for spell in spells), strict=True)))


def measure(history: History) -> tuple[Goodput, SaveAdvice | None]:
    """There is advice once a run with checkpoints has been resumed after a crash."""
    spells = spells_of(history)
    goodput = total_of(spells)
    trained = [spell for spell in spells if spell.spent.kept + spell.spent.redone]
    failures = sum(not (spell.finished or spell.ended_with_a_save) for spell in trained[:-1])
    costs = [save.seconds for spell in spells for save in spell.saves if save.seconds > 0]
    if not (failures and costs):
        return goodput, None
    # This is Young's approximation, which balances the saves against half an interval per failure.
    cost, between = sum(costs) / len(costs), (goodput.kept + goodput.redone) / failures
    return goodput, SaveAdvice(math.sqrt(2 * cost * between), cost, between)


def _training_seconds(spell: Spell, began: float, rule: Rule) -> dict[str, float]:
    moved_until = spell.latest
    if spell.hangs and spell.failure and spell.failure.cause == "hang":
        moved_until = max(began, spell.hangs[-1].time - spell.hangs[-1].seconds)
    end = spell.saves[-1].time if spell.ended_with_a_save else moved_until
    kept_until = end if rule == Rule() else min(end, max(began, spell.last_kept))
    early = sum(save.seconds for save in spell.saves if began < save.time <= kept_until)
    late = sum(save.seconds for save in spell.saves if save.time > kept_until)
    return {
        "kept": max(0.0, kept_until - began - early),
        "redone": max(0.0, end - kept_until - late),
        "saving": early + late + moved_until - end,
        "down": spell.latest - moved_until,
    }
