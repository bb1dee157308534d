"""Describes a run's events in words, for the rows of the Events tab and the marks on the charts."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tracker import events
from tracker._checkpoints.index import best_of, read_index
from tracker._log.columns import Columns
from tracker._log.history import Attempt, History
from tracker._log.reader import Damage, parse_chunk
from tracker._record.resumes import resumes_of
from tracker._record.summary import Summary
from tracker._report.overview import shown_status
from tracker._report.plain import line, paragraph
from tracker.errors import TrackerError

_TYPES = frozenset({"start", "end", "checkpoint", "alert", "client_failure", "note"})
#: These alerts say how a run got over an interruption, so they are listed with the interruptions.
_AFTERMATH = frozenset({"inexact_resume", "recovery"})
_TAIL_BYTES = 2**20
#: Each check reads a part of the log, so only the latest resumes get one.
_MOST_CHECKS = 20
_LEVELS = {"reproduced": "info", "approximate": "warning", "diverged": "error"}


@dataclass(frozen=True)
class Entry:
    step: int
    time: float
    kind: str
    text: str
    #: How a chart marks it, if at all.
    mark: str = ""
    level: str = ""
    #: Text whose lines matter, such as a traceback.
    more: str = ""
    #: Whether it is listed with the kills and resumes.
    interruption: bool = False


class Timeline:
    """Holds a run's entries by kind, and the problems met in reading them."""

    def __init__(self, summary: Summary, history: History, columns: Columns) -> None:
        self.problems: list[str] = []
        self.by_kind: defaultdict[str, list[Entry]] = defaultdict(list)
        try:
            checkpoints = history.surviving(read_index(history))
        except TrackerError as error:
            checkpoints = []
            self.problems.append(str(error))
        self._on_disk = {each.path for each in checkpoints}
        self._best = best.path if (best := best_of(checkpoints)) else ""
        self._pruned = shown_status(summary) == "pruned"

        ended: set[int] = set()
        for position, event in columns.events(_TYPES):
            if isinstance(event, events.End):
                ended.add(position.attempt)
                if _only_formal(event, history.attempts[position.attempt].start):
                    continue
            if entry := self._entry(event):
                self.by_kind["deleted" if entry.mark == "deleted" else entry.kind].append(entry)
        for entry in _silent_kills(history, ended, summary.status == "running"):
            self.by_kind[entry.kind].append(entry)
        for resume in resumes_of(history)[-_MOST_CHECKS:]:
            if (level := _LEVELS.get(resume.verdict)) and (
                start := history.attempts[resume.attempt].start
            ):
                said = resume.verdict, paragraph(resume.message), "", level
                self.by_kind[resume.verdict].append(
                    Entry(start.step, start.time, *said, interruption=True)
                )

    def _entry(self, event: events.Event) -> Entry | None:
        when = event.step, event.time
        match event:
            case events.Start(edit=True):
                return Entry(*when, "edited", "added to after it had ended")
            case events.Start(parent=events.Parent() as parent):
                text = f"forked from {line(parent.name)} at step {parent.step:,}"
                return Entry(*when, "fork", text, "fork", interruption=True)
            case events.Start() if event.attempt > 1:
                text = f"resumed at step {event.step:,} (attempt {event.attempt})"
                return Entry(*when, "resume", text, "resume", interruption=True)
            case events.Checkpoint():
                text = line(event.path)
                if event.score:
                    text += f", {line(event.score.name)} {event.score.value:.5g}"
                if event.path == self._best:
                    return Entry(*when, "best checkpoint", text, "best", "finished")
                mark = "checkpoint" if event.path in self._on_disk else "deleted"
                return Entry(*when, "checkpoint", text, mark)
            case events.Alert():
                kind, text = line(event.kind, 60), paragraph(event.message)
                mark = "" if event.level == "info" else "alert"
                return Entry(*when, kind, text, mark, event.level, interruption=kind in _AFTERMATH)
            case events.ClientFailure():
                text = line(f"{event.client}, {event.kind}: {event.message}")
                return Entry(*when, "client left out", text, level="error")
            case events.Note():
                return Entry(*when, "note", paragraph(event.text))
            case events.End():
                return self._end(event)
        return None

    def _end(self, end: events.End) -> Entry:
        when = end.step, end.time
        text = line(end.reason) + (f" ({end.lost:,} events lost)" if end.lost else "")
        if end.status == "finished":
            kind = "pruned" if self._pruned else "finished"
            return Entry(*when, kind, text, level=kind)
        text = f"{end.status} at step {end.step:,}: {text}".removesuffix(": ")
        more = paragraph(end.traceback, 6000)
        return Entry(*when, end.status, text, "kill", end.status, more, interruption=True)


def _only_formal(end: events.End, start: events.Start | None) -> bool:
    """An edit repeats the earlier end, and a fork or rewind writes one along with its start."""
    return start is not None and (start.edit or (end.status, end.time) == ("killed", start.time))


def _silent_kills(history: History, ended: set[int], running: bool) -> Iterator[Entry]:
    """A process that gets SIGKILL or loses its machine writes nothing, so its log just stops."""
    attempts = list(history.attempts.values())
    forks = [i for i, each in enumerate(attempts) if each.start and each.start.parent]
    # A fork's copy of its parent's log stops at the branch, which is no kill.
    for attempt in attempts[forks[-1] + 1 if forks else 0 : -1 if running else None]:
        if attempt.number in ended or not attempt.start or attempt.start.edit:
            continue
        if tail := _last_events(attempt):
            step = max(event.step for event in tail)
            text = f"killed without warning; attempt {attempt.number} had logged step {step:,}"
            time = max(event.time for event in tail)
            yield Entry(step, time, "killed", text, "kill", "killed", interruption=True)


def _last_events(attempt: Attempt) -> list[events.Event]:
    """Reads the end of the file itself, because a resume may have abandoned those events."""
    with attempt.path.open("rb") as file:
        start = file.seek(max(0, attempt.size - _TAIL_BYTES))
        lines = file.read(attempt.size - start).split(b"\n")[1:-1][-50:]
    chunk = b"".join(text + b"\n" for text in lines)
    return [event for _, _, event in parse_chunk(attempt.path, 0, chunk, Damage(quiet=True))]
