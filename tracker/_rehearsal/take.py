"""Running the user's command once, in a scratch folder."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import psutil

from tracker._shared.rehearsal import Rehearsal
from tracker._shared.secrets import mask_text
from tracker.errors import TrackerError, UsageError

_LAST_LINES = 15


class DidNotTrain(TrackerError):
    """The command ended before it had got as far as it should."""

    def __init__(self, message: str, output: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.output = output


class Take(NamedTuple):
    """One start of the command, and what its ranks have noted."""

    code: int
    notes: list[dict[str, Any]]
    output: list[str]

    @property
    def opening(self) -> dict[str, Any]:
        """The folder and the first step of the first run that trained."""
        return next(each for each in self.notes if "folder" in each)

    @property
    def folder(self) -> Path:
        return Path(self.opening["folder"])


def run(
    command: Sequence[str],
    rehearsal: Rehearsal,
    *,
    quiet: bool,
    may_fail: bool = False,
    variables: Mapping[str, str] = MappingProxyType({}),
) -> Take:
    """The command gets each of ``variables`` that the user has not set."""
    Path(rehearsal.scratch).mkdir(parents=True, exist_ok=True)
    Path(rehearsal.scratch, "notes").unlink(missing_ok=True)
    log = Path(rehearsal.scratch, "output")
    with log.open("wb") as file:
        streams: Any = (
            {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file} if quiet else {}
        )
        try:
            process = subprocess.Popen(
                command, env={**variables, **rehearsal.environment()}, **streams
            )
        except OSError as error:
            raise UsageError(
                f"cannot run {command[0]}: {error.strerror}; give a command such as python train.py"
            ) from None
        code = _wait(process, is_interactive=rehearsal.debugs)
    lines = mask_text(log.read_text(errors="replace")).splitlines()[-_LAST_LINES:]
    take = Take(code, rehearsal.notes(), lines)
    for note in (each for each in take.notes if "refusal" in each):
        raise DidNotTrain(note["refusal"])
    if code and not may_fail:
        raise DidNotTrain(f"the command failed with exit code {code}", lines)
    if not any("folder" in each for each in take.notes):
        raise DidNotTrain("the command made no training pass with run.steps", lines)
    return take


def _wait(process: "subprocess.Popen[bytes]", *, is_interactive: bool) -> int:
    """Leaves no process behind. In a debugger, Ctrl-C is the debugger's."""
    while True:
        try:
            return process.wait()
        except KeyboardInterrupt:
            if not is_interactive:
                with suppress(psutil.Error):
                    for child in psutil.Process(process.pid).children(recursive=True):
                        with suppress(OSError):
                            os.kill(child.pid, signal.SIGKILL)
                process.kill()
                process.wait()
                raise
