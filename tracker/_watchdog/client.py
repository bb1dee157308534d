"""The training process's side of its watchdog."""

import ctypes
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from tracker._log.liveness import hostname
from tracker._shared.foreign import ipython_shell, loaded
from tracker._shared.job import Launcher
from tracker._shared.signals import STOP_SIGNALS
from tracker._shared.text import describe, warn
from tracker._watchdog.link import Link
from tracker._watchdog.position import SIZE, Position
from tracker.events import Alert, Event

#: A wait is never called a hang before this.
STALL_SECONDS = 30.0
_PR_SET_PTRACER = 0x59616D61
_CLOSE_SECONDS = 5.0


class Address(NamedTuple):
    """Where rank 0's watchdog listens. It hears only those who know the token."""

    host: str
    port: int
    token: str


class Log(NamedTuple):
    """The attempt's file, and that of the attempt to come."""

    path: Path
    next_path: Path
    is_mirrored: bool


class Watchdog:
    """Owns the shared position, the process, and the link to it."""

    _file: IO[bytes]
    position: Position

    def __init__(self) -> None:
        # A process that trains in one run does not hang in another that it has open.
        if other := next(iter(_watchdogs), None):
            self._file, self.position = other._file, other.position
        else:
            self._file = _file_in_memory()
            self._file.truncate(SIZE)
            self.position = Position(self._file.fileno())
        self._listener: socket.socket | None = None
        self._token = ""
        self._process: subprocess.Popen[bytes] | None = None
        self._link: Link | None = None
        self._has_peers, self._thread = False, 0
        self._reader: threading.Thread | None = None
        _watchdogs.add(self)

    def listen(self, host: str) -> Address:
        """Rank 0 calls it before ``start``, if there are other ranks."""
        self._listener, self._token = (
            socket.create_server((host, 0), backlog=4096),
            os.urandom(16).hex(),
        )
        return Address(host, self._listener.getsockname()[1], self._token)

    def start(
        self,
        log: Log,
        expected: int,
        stall_seconds: float | None,
        listeners: Sequence[Callable[[Alert], None]],
    ) -> None:
        """Starts rank 0's. ``expected`` is the number of other ranks that are sure to connect."""
        launcher, descriptor = (
            Launcher.from_environment(),
            os.open(log.path, os.O_WRONLY | os.O_APPEND),
        )
        listener = self._listener.fileno() if self._listener else None
        settings = {
            "rank": 0,
            "token": self._token,
            "listener": listener,
            "expected": expected,
            "log": descriptor,
            "next_log": str(log.next_path),
            "is_mirrored": log.is_mirrored,
            "stall_seconds": stall_seconds,
            "hang_timeout": launcher.hang_timeout if launcher else None,
            "listeners": [pickle.dumps(each).hex() for each in listeners],
            "interactive": ipython_shell() is not None or hasattr(sys, "ps1"),
        }
        try:
            self._start(settings, [descriptor, *filter(None, [listener])])
        finally:
            os.close(descriptor)

    def join(self, rank: int, hub: Address) -> None:
        """Starts another rank's."""
        self._start({"rank": rank, "token": hub.token, "hub": [hub.host, hub.port]}, [])

    def _start(self, settings: dict[str, Any], descriptors: list[int]) -> None:
        self._has_peers = bool(settings["rank"] or self._listener)
        thread = threading.current_thread()
        self._thread = (threading.main_thread() if thread.daemon else thread).ident or 0
        settings |= {
            "pid": os.getpid(),
            "host": hostname(),
            "answer_seconds": 0.5 * self._has_peers,
            "thread": self._thread,
            "path": [str(Path(__file__).parents[2]), *map(str, sys.path)],
        }
        shared, given = self._file.fileno(), _file_in_memory()
        words = [str(shared), str(given.fileno()), "joined" if self._has_peers else "alone"]
        ours, theirs = socket.socketpair()
        # Schedulers signal every process of a job. The watchdog keeps this mask, and its own session.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            os.pwrite(given.fileno(), json.dumps(settings).encode(), 0)
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-P", str(Path(__file__).with_name("main.py")), *words],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[shared, given.fileno(), *descriptors],
                start_new_session=True,
            )
            self._link = Link(ours)
            _allow_reading_by(self._process.pid)
        except OSError as error:
            ours.close()
            warn(f"could not start the process that watches for hangs: {describe(error)}")
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for each in filter(None, [theirs, given, self._listener]):
                each.close()

    def forward(self, event: Event) -> None:
        """Passes an event of another rank than 0 on to the log. It never waits."""
        if link := self._link:
            link.send(
                {"event": event.model_dump(mode="json") | {"time": event.time or time.time()}}
            )

    def answer(self) -> None:
        """Call it now and then. A flight recorder may hang too, so it is read on a thread."""
        link, is_reading = self._link, self._reader and self._reader.is_alive()
        if link and link.flush() and link.receive():
            link.send({"globals": _fingerprint_of_globals(self._thread)})
            if self._has_peers and not is_reading:
                self._reader = threading.Thread(
                    target=lambda: link.send({"collectives": _collectives()}), daemon=True
                )
                self._reader.start()

    def close(self) -> None:
        """Afterwards the log has the other ranks' last lines, and gets nothing more."""
        process, link, self._process, self._link = self._process, self._link, None, None
        _watchdogs.discard(self)
        if not _watchdogs:
            self._file.close()
        if process and link:
            if self._has_peers:
                link.send({})
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_CLOSE_SECONDS)
            process.kill()
            process.wait()
            link.socket.close()

    def leave_to_parent(self) -> None:
        if self._process:
            _allow_reading_by(self._process.pid)
        self._process = self._link = None


_watchdogs: "weakref.WeakSet[Watchdog]" = weakref.WeakSet()


def _leave_all_to_parent() -> None:
    for each in _watchdogs:
        each.leave_to_parent()
    _watchdogs.clear()


os.register_at_fork(after_in_child=_leave_all_to_parent)


def _file_in_memory() -> IO[bytes]:
    """A write to a mapped file on a disk can wait for that disk."""
    if sys.platform == "linux":
        return open(os.memfd_create("tracker-position"), "r+b")
    return tempfile.TemporaryFile()


def _allow_reading_by(pid: int) -> None:
    """Under Ubuntu's defaults, a process may otherwise be read only by its ancestors."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


def _fingerprint_of_globals(thread: int) -> int:
    """A loop at the top of a script keeps its variables where py-spy does not look."""
    frame = sys._current_frames().get(thread)
    values: list[object] = []
    while frame:
        if frame.f_code.co_name == "<module>":
            values += frame.f_globals.copy().values()
        frame = frame.f_back
    return hash(tuple(repr(each) if type(each) in (int, float) else id(each) for each in values))


def _collectives() -> list[str]:
    """Summarises NCCL's flight recorder, and the one that newer releases of torch have for gloo."""
    module, lines = loaded("torch._C._distributed_c10d"), []
    for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):
        with suppress(Exception):
            trace = json.loads(getattr(module, name)(True, True))
            waiting = {
                str(each["pg_id"]): each["profiling_name"] for each in trace.get("entries", ())
            }
            for group, status in trace["pg_status"].items():
                lines.append(
                    f"group {group} has enqueued collective {status['last_enqueued_collective']} "
                    f"and completed {status['last_completed_collective']}"
                    + (f"; {waiting[group]} is under way" if group in waiting else "")
                )
    return lines or ["torch has recorded no collective"]
