"""Writes a run folder from the events that an importer yields."""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from tracker._log.writer import LogWriter
from tracker._record.record import load
from tracker._run.recording import media
from tracker._shared.config import normalise
from tracker._shared.files import PARTIAL
from tracker.errors import LogError, UsageError
from tracker.events import Config, End, Event, Start

#: Yields a run's events after its ``Start``. It is given a function that copies a file into the
#: run folder and returns the path to put in the event.
Read = Callable[[Callable[[Path], str]], Iterator[Event]]

_MAX_NAME_BYTES = 160


def folder_for(start: Start, into: Path) -> tuple[Path, bool]:
    """Returns the folder for this run, and whether the run is already there."""
    name, run_id = _file_name(start.name) or "run", _file_name(start.run_id)[-64:]
    folders = [into / name, into / f"{name}-{run_id[:8]}", into / f"{name}-{run_id}"]
    for folder in folders:
        if _id_in(folder) == start.run_id:
            return folder, True
    for folder in folders:
        if not os.path.lexists(folder):
            return folder, False
    raise LogError(f"{folders[-1]} is in the way; move it, or import into another folder")


def _file_name(text: str) -> str:
    plain = re.sub(r"[^\w.=,+@-]+", "-", text).encode()[-_MAX_NAME_BYTES:]
    return plain.decode(errors="ignore").strip(".-")


def _id_in(folder: Path) -> str | None:
    try:
        return load(folder).id
    except (LogError, OSError):
        return None


def write_run(folder: Path, start: Start, read: Read) -> None:
    """Builds the run under a hidden name, so that the folder appears only when it is complete."""
    draft = folder.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        writer = LogWriter(draft, start)
        try:
            event: Event = start
            for event in read(lambda file: media.artifact(draft, file, file.name).path):
                if isinstance(event, Config):
                    event = event.model_copy(update={"values": normalise(event.values)})
                if not writer.write(event):
                    raise LogError(f"cannot write to {folder.parent}; make room and try again")
            if not isinstance(event, End):
                raise UsageError("the importer's events must end with an End event")
        finally:
            writer.close()
        draft.rename(folder)  # fails if a run has appeared there meanwhile
    finally:
        shutil.rmtree(draft, ignore_errors=True)
