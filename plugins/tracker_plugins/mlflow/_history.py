"""Tells whether the data in an MLflow run is still a prefix of the log's history.

Before anything is sent, a tag on the MLflow run is set to a checksum of the history up to there.
Whoever has the log can compare, with no cursor and no other state.
"""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from tracker import events

#: The events that leave something in MLflow which cannot be taken back.
_DATA = (
    *(events.Metrics, events.SystemSample, events.Image, events.Text, events.Artifact),
    *(events.Table, events.Audio, events.Video),
    *(events.ClientResult, events.ClientFailure, events.RoundEnd),
)
#: The events that set what a user may also edit in MLflow. No rewind abandons them.
_ANNOTATIONS = (events.Tags, events.Note)


@dataclass(slots=True)
class Digest:
    """Holds the counts, checksum and latest time of the history up to some event."""

    count: int = 0
    checksum: int = 0
    annotations: int = 0
    attempt: int = 0
    time: float = 0.0

    def add(self, event: events.Event) -> None:
        if isinstance(event, _DATA):
            self.count += 1
            # Names and times tell one event from another. A rewind can take names out of one.
            names = getattr(event, "values", None) or [event.type]
            identity = f"{event.step} {event.time!r} {' '.join(names)}"
            self.checksum = zlib.crc32(identity.encode(errors="replace"), self.checksum)
        elif isinstance(event, _ANNOTATIONS):
            self.annotations += 1
        elif isinstance(event, events.Start):
            self.attempt = event.attempt
        elif isinstance(event, events.End):
            return  # an End that was made up for a dead process has only a rough time
        self.time = max(self.time, event.time)

    def same_data(self, other: "Digest") -> bool:
        return (self.count, self.checksum) == (other.count, other.checksum)


@dataclass
class Watermark:
    """Says that an MLflow run holds the first ``delivered`` data events, and none beyond ``upto``."""

    upto: Digest
    delivered: int = 0

    def to_tag(self) -> str:
        return _WATERMARK.dump_json(self).decode()

    @staticmethod
    def from_tag(text: str | None) -> "Watermark":
        try:
            return Watermark(Digest()) if text is None else _WATERMARK.validate_json(text)
        except ValidationError:
            return Watermark(Digest(count=-1))  # edited by hand: it matches no history


_WATERMARK = TypeAdapter(Watermark)


def compare(
    held: Digest, history: Iterable[events.Event]
) -> Literal["prefix", "abandoned", "newer"]:
    """Compares an MLflow run's data with the history. ``newer`` means that the log is outdated."""
    digest = Digest()
    for event in history:
        digest.add(event)
        if digest.same_data(held):
            return "prefix"
    return "newer" if (held.attempt, held.time) > (digest.attempt, digest.time) else "abandoned"
