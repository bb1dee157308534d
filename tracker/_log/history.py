"""The surviving history of a run. Rewinds are resolved here and nowhere else.

The history is the events of every attempt's file, in order, without those that a later attempt has
abandoned. No file is ever changed, so a ``Position`` means the same before and after any rewind.

An edit has a file of its own, but it is no attempt at training. The history holds what it added, and
neither its ``Start`` nor its ``End``.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tracker._log.format import LOG_DIR, file_name
from tracker._log.liveness import DIED
from tracker._log.reader import (
    CHUNK,
    Damage,
    attempt_numbers,
    parse_chunk,
    read_chunks,
    read_events,
    read_start,
)
from tracker._shared.files import inside
from tracker.errors import LogError
from tracker.events import Checkpoint, End, Event, Evidence, Metrics, Position, Start, Supersede

BEGINNING = Position(0, 0)
#: The offset or step that stands for "no limit". It is also the largest step that columns can hold.
UNLIMITED = sys.maxsize
#: A ``Supersede`` of this type puts its attempt's deferred ``from_position`` into effect.
CONFIRM_REWIND = "*"


@dataclass(frozen=True)
class Rule:
    """Says which events of one attempt's file survive the attempts that came after it."""

    #: Lines that start at or after this offset are abandoned. It is -1 for an abandoned branch.
    cut: int = UNLIMITED
    last_step: int = UNLIMITED
    #: For each event type and name that a later attempt logged again, the first abandoned step.
    superseded: Mapping[tuple[str, str], int] = field(default_factory=dict)
    edit: bool = False
    #: The ``End`` that the attempt before an edit could not write. It comes before the additions.
    overdue: End | None = None

    def step_limits(self, event_type: str, names: Sequence[str]) -> list[int]:
        """Returns the last step that survives for each of these series."""
        if not self.superseded:
            return [self.last_step] * len(names)
        firsts = (self.superseded.get((event_type, name), UNLIMITED + 1) for name in names)
        return [max(-UNLIMITED - 1, min(self.last_step, first - 1)) for first in firsts]

    def keeps(self, offset: Any, step: Any, step_limit: Any) -> Any:
        """The rewind rule itself. It takes integers, or NumPy arrays with an item for each point."""
        return (offset < self.cut) & (step <= step_limit)

    def keeps_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """A checkpoint survives if the last byte of the log that it covers does."""
        return bool(self.keeps(checkpoint.position.offset - 1, checkpoint.step, self.last_step))

    def apply(self, event: Event, offset: int) -> Event | None:
        """Returns the event, a copy with only its surviving metrics, or None if it is abandoned."""
        if self.edit and isinstance(event, Start | End):
            return self.overdue if isinstance(event, Start) else None
        if event._persistent:
            return event
        if isinstance(event, Checkpoint):
            return event if self.keeps_checkpoint(event) else None
        if not self.keeps(offset, event.step, self.last_step) or isinstance(
            event, Supersede | Evidence
        ):
            return None
        if not self.superseded:
            return event
        names = event._series()
        limits = zip(names, self.step_limits(event.type, names), strict=True)
        left = [name for name, limit in limits if self.keeps(offset, event.step, limit)]
        if len(left) == len(names):
            return event
        if left and isinstance(event, Metrics):
            return event.model_copy(update={"values": {n: event.values[n] for n in left}})
        return None


class Attempt:
    """Caches what is known of one attempt's file. It reads on demand, as a resume needs few files."""

    def __init__(self, number: int, folder: Path, damage: Damage) -> None:
        self.number = number
        self.supersedes: list[tuple[int, Supersede]] = []
        #: How far the file has been searched for ``Supersede`` events.
        self.searched = 0
        self._folder = folder
        self._confirmed_at: int | None = None
        self._unconfirmed_until = 0
        self._damage = damage

    @cached_property
    def path(self) -> Path:
        return inside(self._folder, file_name(self.number))

    @cached_property
    def size(self) -> int:
        return self.path.stat().st_size

    @cached_property
    def start(self) -> Start | None:
        return read_start(self.path, self._damage)

    @property
    def is_edit(self) -> bool:
        return self.start is not None and self.start.edit

    def missing_end(self) -> End | None:
        """Makes up the ``End`` of a process that died without writing one, from its last lines."""
        tail = read_events(self.path, max(0, self.size - CHUNK), self.size, Damage(quiet=True))
        events = [event for _, _, event in tail if not isinstance(event, Evidence)]
        if self.is_edit or any(isinstance(event, End) for event in events):
            return None
        step = max((event.step for event in events), default=0)
        time = max((event.time for event in events), default=self.path.stat().st_mtime)
        return End(step=step, time=time, status="killed", reason=DIED)

    def rewind_at(self, offset: int) -> Position | None:
        """Returns the position that this attempt had gone back to when its file was that long."""
        if self.start is None or not self.start.deferred:
            return self.start.from_position if self.start else None
        if self._confirmed_at is None:
            self._confirmed_at = self._find_confirmation()
        confirmed = self._confirmed_at is not None and self._confirmed_at <= offset
        return self.start.from_position if confirmed else None

    def _find_confirmation(self) -> int | None:
        for at, chunk in read_chunks(self.path, self._unconfirmed_until, self.size, self._damage):
            for _, end, event in parse_chunk(self.path, at, chunk, self._damage, metrics=False):
                if isinstance(event, Supersede) and event.of == CONFIRM_REWIND:
                    return end
            self._unconfirmed_until = at + len(chunk)
        return None


class History:
    """Owns a reader's view of a run's log as far as ``end``, which moves only on ``refresh``."""

    def __init__(self, run_dir: Path, damage: Damage | None = None) -> None:
        self.dir = run_dir
        self.damage = damage or Damage()
        self._folder = run_dir / LOG_DIR
        self.attempts = {n: Attempt(n, self._folder, self.damage) for n in attempt_numbers(run_dir)}
        if not self.attempts:
            raise LogError(
                f"{run_dir} is not a run: it has no log/*.jsonl; give a folder made by tracker.start"
            )
        self.end = Position(max(self.attempts), 0)
        self._rules: dict[int, Rule] | None = None
        self.refresh()

    @property
    def size(self) -> int:
        return sum(attempt.size for attempt in self.attempts.values())

    @property
    def starts(self) -> dict[int, Start]:
        """The ``Start`` of each attempt by its number, without edits and without a fork's parent."""
        starts: dict[int, Start] = {}
        for number, attempt in self.attempts.items():
            if attempt.start and not attempt.is_edit:
                if attempt.start.parent:
                    starts.clear()
                starts[number] = attempt.start
        return starts

    @property
    def edits(self) -> list[Start]:
        return [each.start for each in self.attempts.values() if each.start and each.is_edit]

    def refresh(self) -> None:
        """Extends the view to what has been written since the last call."""
        grown = [self.attempts[self.end.attempt]]
        while (self._folder / file_name(number := grown[-1].number + 1)).exists():
            grown.append(
                self.attempts.setdefault(number, Attempt(number, self._folder, self.damage))
            )
            self._rules = None
        for attempt in grown:
            rewound_to = attempt.rewind_at(UNLIMITED)
            attempt.size = attempt.path.stat().st_size
            if attempt.rewind_at(UNLIMITED) != rewound_to:
                self._rules = None
            if attempt.start is None:  # it may have been caught half written
                attempt.start, self._rules = read_start(attempt.path, self.damage), None
        self.end = Position(grown[-1].number, grown[-1].size)

    def reaches(self, position: Position) -> bool:
        """Whether the log has all its bytes up to there."""
        attempt = self.attempts.get(position.attempt)
        return attempt is not None and position.offset <= attempt.size

    def rules(self) -> Mapping[int, Rule]:
        """Returns the rule of each attempt, by its number."""
        found = [self._find_supersedes(attempt) for attempt in self.attempts.values()]
        if self._rules is None or any(found):
            self._rules = self._hiding_edits(self._rules_at(self.end))
        return self._rules

    def surviving(
        self,
        checkpoints: list[Checkpoint],
        at: Position | None = None,
        last_step: int | None = None,
    ) -> list[Checkpoint]:
        """Returns the checkpoints that are not abandoned. It reads only each file's first lines.

        With ``at`` or ``last_step``, that is the history after a rewind to there.
        """
        oldest = min((c.position.attempt for c in checkpoints), default=UNLIMITED)
        rules = self._rules_at(at or self.end, oldest)
        checkpoints = [c for c in checkpoints if at is None or c.position <= at]
        checkpoints = [c for c in checkpoints if last_step is None or c.step <= last_step]
        abandoned = Rule(cut=-1)
        return [
            c for c in checkpoints if rules.get(c.position.attempt, abandoned).keeps_checkpoint(c)
        ]

    def _find_supersedes(self, attempt: Attempt) -> bool:
        if attempt.searched >= attempt.size or not (attempt.start and attempt.start.supersedes):
            return False
        known = len(attempt.supersedes)
        for offset, chunk in read_chunks(attempt.path, attempt.searched, attempt.size, self.damage):
            attempt.searched = offset + len(chunk)
            if b'"supersede"' in chunk:
                lines = parse_chunk(attempt.path, offset, chunk, self.damage, metrics=False)
                attempt.supersedes += [(end, e) for _, end, e in lines if isinstance(e, Supersede)]
        return len(attempt.supersedes) > known

    def _rules_at(self, view: Position, oldest: int = 0) -> dict[int, Rule]:
        """Returns the rules as they stood when the log ended at ``view``."""
        rules = {}
        wanted, last_step = Position(view.attempt, UNLIMITED), UNLIMITED
        superseded: dict[tuple[str, str], int] = {}
        for attempt in reversed(self.attempts.values()):
            if attempt.number < oldest:
                break
            if attempt.number > wanted.attempt:
                rules[attempt.number] = Rule(cut=-1)
                continue
            cut = wanted.offset if attempt.number == wanted.attempt else UNLIMITED
            rules[attempt.number] = Rule(cut, last_step, superseded)

            seen = min(view, Position(attempt.number, cut))
            lowered = {
                (event.of, name): event.step
                for end, event in attempt.supersedes
                if (attempt.number, end) <= seen
                for name in event.names
                if event.step < superseded.get((event.of, name), UNLIMITED)
            }
            if lowered:
                superseded = superseded | lowered
            start = attempt.start
            if start and start.from_step is not None:
                last_step = min(last_step, start.from_step)
            wanted = Position(attempt.number - 1, UNLIMITED)
            length = view.offset if attempt.number == view.attempt else UNLIMITED
            if rewound_to := attempt.rewind_at(length):
                wanted = min(wanted, rewound_to)
                if not self.reaches(rewound_to):
                    self.damage.report_gap(self._folder / file_name(rewound_to.attempt))
        return rules

    def _hiding_edits(self, rules: dict[int, Rule]) -> dict[int, Rule]:
        before = None
        for number, attempt in self.attempts.items():
            if attempt.is_edit:
                overdue = before.missing_end() if before else None
                rules[number] = replace(rules[number], edit=True, overdue=overdue)
            before = attempt if attempt.start else before
        return rules

    def batches(
        self, after: Position = BEGINNING, *, metrics: bool = True
    ) -> Iterator[tuple[Position, list[Event]]]:
        """Yields the surviving events a chunk at a time, with the position after each chunk."""
        rules = self.rules()
        for attempt in list(self.attempts.values()):
            if attempt.number < after.attempt:
                continue
            begin = after.offset if attempt.number == after.attempt else 0
            rule = rules[attempt.number]
            for offset, chunk in read_chunks(attempt.path, begin, attempt.size, self.damage):
                wanted = metrics and offset < rule.cut
                lines = parse_chunk(attempt.path, offset, chunk, self.damage, metrics=wanted)
                kept = [e for at, _, event in lines if (e := rule.apply(event, at)) is not None]
                yield Position(attempt.number, offset + len(chunk)), kept

    def events(self, *, metrics: bool = True) -> Iterator[Event]:
        for _, batch in self.batches(metrics=metrics):
            yield from batch

    def changed(self, before: Position, since: Position) -> bool:
        """Tells whether events up to ``before`` were abandoned after the log reached ``since``."""
        last = self.attempts.get(before.attempt)
        if before != BEGINNING and (last is None or before.offset > last.size):
            return True  # the log lost its tail, as in a power cut
        new_rules = self.rules()
        old_rules = self._hiding_edits(self._rules_at(since))
        for attempt in reversed(self.attempts.values()):
            old, new = old_rules[attempt.number], new_rules[attempt.number]
            if attempt.number > before.attempt or old == new:
                continue
            only_cut = (old.last_step, old.superseded) == (new.last_step, new.superseded)
            begin = max(0, min(old.cut, new.cut)) if only_cut else 0
            end = before.offset if attempt.number == before.attempt else attempt.size
            for at, _, event in read_events(attempt.path, begin, end, self.damage):
                was, now = old.apply(event, at), new.apply(event, at)
                if (was and was._series()) != (now and now._series()):
                    return True
        return False
