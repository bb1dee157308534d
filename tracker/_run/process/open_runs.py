"""The runs that are open in this process. They must end when it exits, and not when a child does."""

import atexit
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from tracker._shared import inputs
from tracker._shared.foreign import ipython_shell
from tracker._shared.text import warn
from tracker.events import Event


class _Recorder(Protocol):
    def emit(self, event: Event) -> None: ...


class _Parts(Protocol):
    @property
    def recorder(self) -> _Recorder: ...


class OpenRun(Protocol):
    @property
    def parts(self) -> _Parts: ...

    @property
    def is_training(self) -> bool: ...

    def abandon(self, reason: str) -> None: ...

    def end_at_exit(self) -> None: ...

    def leave_to_parent(self) -> None: ...


_open: dict[Path, OpenRun] = {}


def add(run_dir: Path, run: OpenRun) -> None:
    _open[run_dir] = run
    inputs.listeners[run_dir] = run.parts.recorder.emit
    # Exit handlers run newest first, and this one must precede those of libraries loaded so far.
    atexit.unregister(_end_all)
    atexit.register(_end_all)
    # A Jupyter kernel first waits for its children, the follower among them, until it is killed.
    if shell := ipython_shell():
        shell.observe(_end_with_kernel, "exit_now")


def remove(run_dir: Path) -> None:
    _open.pop(run_dir, None)
    inputs.listeners.pop(run_dir, None)


def abandon(run_dir: Path) -> None:
    """Ends an attempt that is still open in this folder, as when a notebook cell runs twice."""
    if run := _open.get(run_dir):
        warn(
            f"{run_dir} was still open in this process, so that attempt ends and this one resumes it: "
            "finished steps are skipped, and attach puts the saved weights and learning rate back. "
            'To train afresh, pass resume="restart"'
        )
        run.abandon("opened again in the same process")


def _end_with_kernel(_: object) -> None:
    for run in list(_open.values()):
        if not run.is_training:  # this runs on another thread than a cell
            run.end_at_exit()


def _end_all() -> None:
    with ExitStack() as stack:  # which goes on to the next run if one raises
        for run in _open.values():
            stack.callback(run.end_at_exit)


def _leave_all_to_parent() -> None:
    for run in _open.values():
        run.leave_to_parent()
    _open.clear()
    inputs.listeners.clear()


os.register_at_fork(after_in_child=_leave_all_to_parent)
