"""Describes a run's events in words, for the rows of the Events tab and the marks on the charts."""

from collections.abc import Container
from dataclasses import dataclass

from tracker import events
from tracker._report.plain import line, paragraph


@dataclass(frozen=True)
class TimelineEntry:
    step: int
    time: float
    kind: str
    text: str
    #: How a chart marks it, if at all.
    mark: str = ""
    level: str = ""
    #: Text whose lines matter, such as a traceback.
    more: str = ""


def timeline_entry(event: events.Event, on_disk: Container[str], best: str) -> TimelineEntry | None:
    """``on_disk`` holds the paths of the checkpoints that still exist, and ``best`` is one of them."""
    when = event.step, event.time
    match event:
        case events.Start(parent=events.Parent() as parent):
            text = f"forked from {line(parent.name)} at step {parent.step:,}"
            return TimelineEntry(*when, "fork", text, "resume")
        case events.Start() if event.attempt > 1:
            text = f"resumed at step {event.step:,} (attempt {event.attempt})"
            return TimelineEntry(*when, "resume", text, "resume")
        case events.Checkpoint():
            text = line(event.path)
            if event.score:
                text += f", {line(event.score.name)} {event.score.value:.5g}"
            if event.path == best:
                return TimelineEntry(*when, "best checkpoint", text, "best", "finished")
            mark = "checkpoint" if event.path in on_disk else "pruned"
            return TimelineEntry(*when, "checkpoint", text, mark)
        case events.Alert():
            text = paragraph(event.message, 600)
            mark = "" if event.level == "info" else "alert"
            return TimelineEntry(*when, line(event.kind, 60), text, mark, event.level)
        case events.ClientFailure():
            text = line(f"{event.client}, {event.kind}: {event.message}")
            return TimelineEntry(*when, "client left out", text, level="error")
        case events.Note():
            return TimelineEntry(*when, "note", paragraph(event.text))
        case events.Text():
            return TimelineEntry(*when, "text", line(event.name), more=paragraph(event.text))
        case events.End():
            text = line(event.reason) + (f" ({event.lost:,} events lost)" if event.lost else "")
            more = paragraph(event.traceback, 6000)
            return TimelineEntry(*when, event.status, text, level=event.status, more=more)
    return None
