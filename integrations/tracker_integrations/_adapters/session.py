"""A run as the adapters see it: calls never raise, and may come from any process of the job."""

import atexit
import multiprocessing.util
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import tracker
from tracker._shared import rehearsal
from tracker._shared.plugins import RECORDERS, resolve
from tracker._shared.urls import location_of
from tracker._watchdog.finding import place_in_job
from tracker.errors import LogError
from tracker.events import Alert, Status
from tracker.plugin import warn
from tracker_integrations._adapters import inbox
from tracker_integrations._adapters.earlier import Earlier
from tracker_integrations._adapters.names import Names
from tracker_integrations._adapters.unsupported import skip, take_report

#: The script has its own progress display and its own checkpoints.
PLUGINS = ("tensorboard", "stats", RECORDERS)
INBOX = ".inbox"


class Session:
    """Owns the way to one run: the open ``Run``, or the inbox of the process that holds it.

    With neither, it records nothing, as on a rank other than 0.
    """

    def __init__(self, dir: Path, earlier: Status | None = None, id: str = "") -> None:
        self.dir, self.id = dir, id or os.urandom(16).hex()
        #: How the run had ended before it was opened, if it existed.
        self.earlier = earlier
        self.run: tracker.Run | None = None
        self.ended = False
        #: These write what an adapter holds back. They are called before the run ends.
        self.flushes: list[Callable[[], None]] = []
        self._send_to: Path | None = None
        self._inbox: inbox.Inbox | None = None
        self._options: dict[str, Any] = {}
        self._names = Names(self._write)
        #: The highest step at which each library has logged, in any process.
        self.last_steps: dict[str, int] = {}
        self._restarting = False

    @classmethod
    def open(cls, dir: Path, **options: Any) -> "Session":
        """Takes the options of ``tracker.start``, and raises what that raises."""
        rehearsal.refuse("an adapter")
        record = load(dir)
        session = cls(dir, record.status if record else None)
        session._start({"plugins": PLUGINS, "resume": True} | options)
        with suppress(OSError):  # on a full disk, only workers' calls are lost
            session._inbox = inbox.Inbox(dir / INBOX, session.receive)
        return session

    def sending_to(self, path: Path) -> "Session":
        self._send_to = path
        _register(self)
        return self

    def _start(self, options: dict[str, Any]) -> None:
        plugins = [*options["plugins"], _Ending(self)]
        # Signals stay the script's, and only this process writes the log.
        fixed: dict[str, Any] = {"plugins": plugins, "distributed": False, "signals": False}
        self.run = tracker.start(self.dir, **(options | fixed))
        self.id, self._options = self.run.id, options
        _register(self)

    def use_plugins(self, plugins: list[object]) -> None:
        """A run's sinks are fixed, so other ones take another attempt."""
        if self.run and plugins != list(self._options["plugins"]):
            resolve(plugins)  # so that a bad option leaves the run open
            self.restart(plugins=plugins)

    def restart(self, **options: Any) -> None:
        """Begins another attempt, in which a name's first step replaces its later points again."""
        if self.run:
            self._restarting = True
            try:
                self.run.finish()
                self._start(self._options | options | {"config": None, "resume": True})
            finally:
                self._restarting = False

    def reopen(self, status: Status) -> None:
        """Goes on as if the run had ended so, for a library that resumes it in the same process."""
        self.restart()
        self.earlier = status
        for name in ("history", "before"):
            vars(self).pop(name, None)

    @property
    def is_silent(self) -> bool:
        return self.run is None and self._send_to is None

    @cached_property
    def history(self) -> tracker.Record | None:
        """What the run held before it was opened."""
        return load(self.dir) if self.earlier else None

    @cached_property
    def before(self) -> Earlier | None:
        return Earlier(self.history) if self.history else None

    def default_step(self, name: str) -> int:
        """Libraries put a value without a step at 0, which would replace the name's earlier points."""
        return self.before.next_step(name) if self.before else 0

    def log(self, library: str, values: dict[str, Any], step: int | None) -> None:
        try:
            if self.run:
                self.run.log(self._names.own(library, values, step), step=step)
                if type(step) is int and step > self.last_steps.get(library, -1):
                    self.last_steps[library] = step
            elif self._send_to:
                inbox.send(self._send_to, "log", library, _on_host(values), step)
        except Exception as error:
            self._skip(f"a value from {library}", error)

    def _write(self, values: dict[str, Any], step: int | None) -> None:
        self.call("log", values, step=step)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a method of ``Run``."""
        try:
            if self.run:
                getattr(self.run, method)(*args, **kwargs)
            elif self._send_to:
                args = tuple(each.detach().cpu() if hasattr(each, "cpu") else each for each in args)
                has_file = any(isinstance(each, Path) for each in args)
                inbox.send(self._send_to, "call", method, args, kwargs, wait=has_file)
        except Exception as error:
            name = f" {args[0]!r}" if args and isinstance(args[0], str) else ""
            self._skip(method.removeprefix("log_").removeprefix("update_") + name, error)

    def tag(self, tags: Mapping[str, object]) -> None:
        if given := {str(k): v for k, v in tags.items() if v is not None and k != "self"}:
            self.call("tag", **given)

    def _skip(self, call: str, error: Exception) -> None:
        gone = self.ended or (self._send_to and not self._send_to.exists())
        skip(call, "its run has ended" if gone else error)

    def receive(self, kind: str, *call: Any) -> None:
        if kind == "log":
            self.log(*call)
        else:
            self.call(call[0], *call[1], **call[2])

    def end(self, error: BaseException | None = None) -> None:
        if self.ended:
            return
        if self._inbox:
            self._inbox.close()
        self.before_end()
        if self.run:
            self.run.finish(error)

    def before_end(self) -> None:
        if self.ended or self._restarting:
            return
        for flush in self.flushes:
            flush()
        self._names.flush()
        if not self.is_silent and (message := take_report()):
            self.call("emit", Alert(kind="unsupported_calls", message=message))
            warn(message)
        self.ended = True
        if self in _open:
            _open.remove(self)

    def leave_to_parent(self) -> None:
        if self.run:
            self.run, self._inbox, self._send_to = None, None, self.dir / INBOX
        self.flushes, self._names = [], Names(self._write)

    def __reduce__(self) -> tuple[Any, ...]:
        path = self.dir / INBOX if self.run else self._send_to
        return _unpickle, (self.dir, self.earlier, self.id, path)


class _Ending:
    """Lets the session finish its work if something else ends the run."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @tracker.hookimpl
    def on_run_end(self) -> None:
        self._session.before_end()


def _unpickle(dir: Path, earlier: Status | None, id: str, path: Path | None) -> Session:
    if same := next((each for each in _open if each.id == id and each.run), None):
        return same
    session = Session(dir, earlier, id)
    return session.sending_to(path) if path else session


def _on_host(values: dict[str, Any]) -> dict[str, Any]:
    return {k: v.item() if hasattr(v, "item") else v for k, v in values.items()}


def load(dir: Path) -> tracker.Record | None:
    try:
        return tracker.load(location_of(dir))
    except LogError:
        return None


def rank() -> int:
    return place_in_job()[0]


_open: list[Session] = []
#: These are called at exit, before the open runs end.
before_exit: list[Callable[[], None]] = []


def _register(session: Session) -> None:
    if session not in _open:
        _open.append(session)
    # The newest handler runs first, and the run's own knows nothing of workers' calls.
    atexit.unregister(end_all)
    atexit.register(end_all)
    end_with_worker()


def end_with_worker() -> None:
    if multiprocessing.parent_process():  # a worker runs no exit handlers but these
        multiprocessing.util.Finalize(None, end_all, exitpriority=0)


def end_all(error: BaseException | None = None) -> None:
    """Ends every open run, by default with the exception that is ending the process."""
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    error = error or sys.exception() or uncaught
    with ExitStack() as stack:  # which goes on to the next run if one raises
        for session in _open:
            stack.callback(session.end, error)
        while before_exit:
            before_exit.pop()()


def _leave_all_to_parent() -> None:
    before_exit.clear()
    for session in _open:
        session.leave_to_parent()


os.register_at_fork(after_in_child=_leave_all_to_parent)
