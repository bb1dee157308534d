"""How far one sink has got, kept in the run folder under ``sinks/``."""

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
    model_config = ConfigDict(ser_json_inf_nan="constants", defer_build=True)

    name: str = ""
    destination: str = ""
    #: The sink has flushed everything before this.
    done: Position = BEGINNING
    #: It may have seen anything before this. Saved before it does, so no rewind can be missed.
    offered: Position = BEGINNING
    #: Where the log ended when the history was last found unchanged.
    view: Position = BEGINNING
    #: The attempt that died without an ``End`` and for which the sink was given one.
    killed_attempt: int = Field(default=0, alias="mourned")
    state: Any = None

    def restart(self) -> None:
        self.done, self.killed_attempt = BEGINNING, 0

    def save(self, path: Path) -> int:
        """Returns its size."""
        data = self.model_dump_json(by_alias=True).encode()
        write_atomically(path, data, durable=True)
        return len(data)


def cursor_path(run_dir: Path, sink: SinkInfo) -> Path:
    stem = re.sub(r"[^\w-]", "_", sink.name)[:100]
    if sink.destination:
        stem += "-" + hashlib.sha256(sink.destination.encode()).hexdigest()[:12]
    return inside(run_dir, f"{FOLDER}/{stem}.json")


def read_cursor(path: Path) -> Cursor:
    """A missing or damaged cursor is one at the beginning: delivery is safe to repeat."""
    try:
        return Cursor.model_validate_json(read_small(inside(path.parent, path.name)))
    except (OSError, ValueError, LogError):
        return Cursor()


def sinks_of(history: History) -> list[SinkInfo]:
    """The sinks that this run's attempts fed, as last set up. A fork does not inherit them."""
    sinks: dict[str, SinkInfo] = {}
    for attempt in history.attempts.values():
        if start := attempt.start:
            if start.parent:
                sinks.clear()
            sinks.update({sink.name: sink for sink in start.sinks})
    return list(sinks.values())
