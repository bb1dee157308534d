"""What a process knows of the job that started it, and what it tells that job's launcher."""

import itertools
import json
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tracker._shared.secrets import mask_text
from tracker._shared.text import describe, encodable
from tracker.errors import RankError, ResumeError, TrackerError

_JOB, _LAUNCHER = "TRACKER_JOB", "_TRACKER_LAUNCHER"
_LONGEST_TRACEBACK = 2**17
#: A script takes these of torchelastic's variables to mean that it is one of several ranks.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")


class Job(NamedTuple):
    """A command that may be started several times, and that must find its run each time."""

    name: str
    #: It differs between the starts.
    start: str
    #: A script that names no folder gets this one.
    folder: Path

    @property
    def launch(self) -> str:
        return f"{self.name}/{self.start}"

    def started_earlier(self, launch: str) -> bool:
        return launch != self.launch and launch.partition("/")[0] == self.name

    def to_environment(self) -> None:
        os.environ[_JOB] = f"{self.launch}:{self.folder}"

    @classmethod
    def from_environment(cls) -> "Job | None":
        """The variable is ``[NAME/]START:FOLDER``, and the name is by default the folder's."""
        launch, _, folder = os.environ.get(_JOB, "").partition(":")
        name, _, start = launch.rpartition("/")
        return cls(name or Path(folder).name, start, Path(folder)) if folder else None


def numbered(first: Path) -> Iterator[Path]:
    """Further runs go beside the first, because ``tracker ls`` does not look inside a run."""
    yield first
    yield from (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))


class Launcher(NamedTuple):
    """The process that started this node's ranks. They add lines of JSON to its file of notes."""

    pid: int
    notes: str
    #: The seconds after which a hang ends the job, or None if nothing would start it again.
    hang_timeout: float | None
    #: Whether the script is to see itself as a rank.
    has_ranks: bool

    def to_environment(self) -> None:
        os.environ[_LAUNCHER] = json.dumps(self)

    @classmethod
    def from_environment(cls) -> "Launcher | None":
        return cls(*json.loads(text)) if (text := os.environ.get(_LAUNCHER)) else None


def become_rank() -> None:
    """A rank has a session of its own, so a killed launcher would leave it holding the run."""
    if not (launcher := Launcher.from_environment()) or launcher.pid != os.getppid():
        return

    def watch() -> None:
        while os.getppid() == launcher.pid:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="tracker-launcher", daemon=True).start()
    if not launcher.has_ranks:
        for name in list(os.environ):
            if name in _RANK_VARIABLES or name == "TORCHELASTIC_RUN_ID":
                del os.environ[name]


def note(kind: str, **fields: Any) -> None:
    """Tells the launcher, if there is one. A note belongs to the rank whose session it comes from."""
    if launcher := Launcher.from_environment():
        line = json.dumps({"kind": kind, "time": time.time(), "session": os.getsid(0)} | fields)
        with suppress(OSError), open(launcher.notes, "ab", buffering=0) as file:
            file.write(f"{line}\n".encode())


def note_error(error: BaseException | None, step: int | None = None) -> None:
    if not isinstance(error, Exception) or not Launcher.from_environment():
        return
    frames = traceback.extract_tb(error.__traceback__)
    note(
        "error",
        message=encodable(mask_text(describe(error))[:2000]),
        traceback=format_traceback(error),
        # A message may hold an address or a time, so the same error is known by its origin.
        origin=[type(error).__name__, *(f"{f.filename}:{f.lineno}" for f in frames[-1:])],
        step=step,
        follows_another=isinstance(error, RankError),
        is_refusal=isinstance(error, ResumeError),
        own_message=str(error) if isinstance(error, TrackerError) else "",
    )


def format_traceback(error: BaseException) -> str:
    return encodable(mask_text("".join(traceback.format_exception(error)))[-_LONGEST_TRACEBACK:])
