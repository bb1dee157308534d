"""A cursor records how far one sink has got. It is kept in the run folder, under ``sinks/``."""

import hashlib
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from tracker._log.history import BEGINNING, History
from tracker._shared.files import inside, read_small, write_atomically
from tracker.errors import LogError
from tracker.events import Position, SinkInfo

FOLDER = "sinks"


class Cursor(BaseModel):
    """Owns one sink's positions in the log, and the sink's own saved state."""

    model_config = ConfigDict(ser_json_inf_nan="constants", defer_build=True)

    name: str = ""
    destination: str = ""
    #: The sink has flushed everything before this.
    done: Position = BEGINNING
    #: The sink may have seen anything before this. It is saved first, so no rewind is missed.
    offered: Position = BEGINNING
    #: Where the log ended when the history was last found unchanged.
    view: Position = BEGINNING
    #: The last attempt that died without an ``End``, for which the sink was sent one.
    killed_attempt: int = Field(default=0, alias="mourned")
    state: Any = None

    def restart(self) -> None:
        self.done, self.killed_attempt = BEGINNING, 0

    def save(self, path: Path) -> int:
        """Writes the cursor and returns its size in bytes."""
        data = self.model_dump_json(by_alias=True).encode()
        write_atomically(path, data, durable=True)
        return len(data)


def cursor_path(run_dir: Path, sink: SinkInfo) -> Path:
    stem = re.sub(r"[^\w-]", "_", sink.name)[:100]
    if sink.destination:
        stem += "-" + hashlib.sha256(sink.destination.encode()).hexdigest()[:12]
    return inside(run_dir, f"{FOLDER}/{stem}.json")


def read_cursor(path: Path) -> Cursor:
    """A missing or damaged cursor reads as the beginning, since delivery is safe to repeat."""
    try:
        return Cursor.model_validate_json(read_small(inside(path.parent, path.name)))
    except (OSError, ValueError, LogError):
        return Cursor()


def sinks_of(history: History) -> list[SinkInfo]:
    """Returns the latest settings of each sink that the run fed. A fork inherits no sinks."""
    sinks: dict[str, SinkInfo] = {}
    for attempt in history.attempts.values():
        if start := attempt.start:
            if start.parent:
                sinks.clear()
            sinks.update({sink.name: sink for sink in start.sinks})
    return list(sinks.values())
