"""Describes a run's events in words, for the rows of the Events tab and the marks on the charts."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tracker import events
from tracker._checkpoints.index import best_of, read_index
from tracker._log.columns import Columns
from tracker._log.history import History
from tracker._report.plain import line, paragraph
from tracker._report.story import Chapter
from tracker.errors import TrackerError

_TYPES = frozenset({"checkpoint", "alert", "client_failure", "note", "request"})


@dataclass(frozen=True)
class Entry:
    step: int
    time: float
    kind: str
    text: str
    #: How a chart marks it, if at all.
    mark: str = ""
    level: str = ""
    #: Whether it has a row. The story has rows of its own.
    listed: bool = True
    rank: int | None = None


class Timeline:
    """Holds a run's entries by kind, and the problems met in reading them."""

    def __init__(self, chapters: list[Chapter], history: History, columns: Columns) -> None:
        self.problems: list[str] = []
        self.by_kind: defaultdict[str, list[Entry]] = defaultdict(list)
        try:
            checkpoints = history.surviving(read_index(history))
        except TrackerError as error:
            checkpoints = []
            self.problems.append(str(error))
        self._on_disk = {each.path for each in checkpoints}
        self._best = best.path if (best := best_of(checkpoints)) else ""

        entries = [
            *(entry for _, event in columns.events(_TYPES) if (entry := self._entry(event))),
            *(entry for chapter in chapters for entry in _marks(chapter)),
        ]
        for entry in entries:
            self.by_kind["deleted" if entry.mark == "deleted" else entry.kind].append(entry)

    def _entry(self, event: events.Event) -> Entry | None:
        when = event.step, event.time
        match event:
            case events.Checkpoint():
                text = line(event.path)
                if event.score:
                    text += f", {line(event.score.name)} {event.score.value:.5g}"
                if event.path == self._best:
                    return Entry(*when, "best checkpoint", text, "best", "finished")
                is_kept = event.path in self._on_disk
                mark = "checkpoint" if is_kept else "deleted"
                return Entry(*when, "checkpoint", text, mark, listed=is_kept)
            case events.Alert():
                kind, text = line(event.kind, 60), paragraph(event.message)
                mark = "" if event.level == "info" else "alert"
                return Entry(*when, kind, text, mark, event.level, rank=event.rank)
            case events.ClientFailure():
                text = paragraph(f"{event.client}, {event.kind}: {event.message}")
                return Entry(*when, "client left out", text, level="error")
            case events.Note():
                return Entry(*when, "note", paragraph(event.text))
            case events.Request():
                text = f"tracker {event.action}" + f", refused: {event.refused}" * bool(
                    event.refused
                )
                return Entry(*when, "request", paragraph(text))
        return None


def _marks(chapter: Chapter) -> Iterator[Entry]:
    if chapter.first_step is not None and (kind := chapter.kind) != "start":
        yield Entry(chapter.first_step, chapter.began, kind, chapter.opening, kind, listed=False)
    if chapter.last_step is not None and (status := chapter.status) in ("failed", "killed"):
        text = f"{status} at step {chapter.last_step:,}: {chapter.cause}".removesuffix(": ")
        yield Entry(chapter.last_step, chapter.ended, status, text, "kill", listed=False)
