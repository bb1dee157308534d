"""Writing a whole run folder from another tool's events."""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from tracker._log.writer import LogWriter
from tracker._record.record import load
from tracker._run import media
from tracker._shared.config import normalise
from tracker._shared.files import PARTIAL
from tracker.errors import LogError
from tracker.events import Config, Event, Start

#: Yields the events after the ``Start``, given a function that copies a file into the run.
Read = Callable[[Callable[[Path], str]], Iterator[Event]]

_MAX_NAME_BYTES = 160


def folder_for(start: Start, into: Path) -> tuple[Path, bool]:
    """The folder for this run, and whether the run is already there."""
    plain = re.sub(r"[^\w.=,+@-]+", "-", start.name).encode()[-_MAX_NAME_BYTES:]
    name = plain.decode(errors="ignore").strip(".-") or "run"
    folders = [into / name, into / f"{name}-{start.run_id[:8]}", into / f"{name}-{start.run_id}"]
    for folder in folders:
        if _id_in(folder) == start.run_id:
            return folder, True
    for folder in folders:
        if not os.path.lexists(folder):
            return folder, False
    raise LogError(f"{folders[-1]} is in the way; move it, or import into another folder")


def _id_in(folder: Path) -> str | None:
    try:
        return load(folder).id
    except (LogError, OSError):
        return None


def write_run(folder: Path, start: Start, read: Read) -> None:
    """The folder appears only when it is whole."""
    draft = folder.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        writer = LogWriter(draft, start)
        try:
            for event in read(lambda file: media.artifact(draft, file, file.name).path):
                if isinstance(event, Config):
                    event = event.model_copy(update={"values": normalise(event.values)})
                if not writer.write(event):
                    raise LogError(f"cannot write to {folder.parent}; make room and try again")
        finally:
            writer.close()
        draft.rename(folder)  # fails if a run has appeared there meanwhile
    finally:
        shutil.rmtree(draft, ignore_errors=True)
