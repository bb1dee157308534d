"""Describes a run's events in words, for the rows of the Events tab and the marks on the charts."""

from collections import defaultdict
from dataclasses import dataclass

from tracker import events
from tracker._checkpoints.index import best_of, read_index
from tracker._log.columns import Columns
from tracker._log.history import History
from tracker._log.liveness import DIED
from tracker._record.resumes import resumes_of
from tracker._record.summary import Summary
from tracker._report.overview import shown_status
from tracker._report.plain import line, paragraph
from tracker.errors import TrackerError

_TYPES = frozenset({"start", "end", "checkpoint", "alert", "client_failure", "note"})
#: These alerts say how a run got over an interruption, so they are listed with the interruptions.
_AFTERMATH = frozenset({"inexact_resume", "recovery"})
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

        # A process that gets SIGKILL or loses its machine writes nothing, so its log just stops.
        silent = set(history.starts)
        if summary.status == "running":
            silent.discard(history.end.attempt)
        for position, event in columns.events(_TYPES):
            if isinstance(event, events.End):
                silent.discard(position.attempt)
                if _only_formal(event, history.attempts[position.attempt].start):
                    continue
            if entry := self._entry(event):
                self.by_kind["deleted" if entry.mark == "deleted" else entry.kind].append(entry)
        for number in sorted(silent):
            if end := history.attempts[number].missing_end():
                text = f"killed without warning; attempt {number} had logged step {end.step:,}"
                said = "killed", text, "kill", "killed"
                self.by_kind["killed"].append(Entry(end.step, end.time, *said, interruption=True))
        for edit in history.edits:
            text = "added to after it had ended"
            self.by_kind["edited"].append(Entry(edit.step, edit.time, "edited", text))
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
    """Whether it was made up for a dead process, or a fork or rewind wrote it along with its start."""
    at_once = start is not None and (end.status, end.time) == ("killed", start.time)
    return at_once or end.reason == DIED
