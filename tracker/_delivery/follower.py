"""The training process's side of delivery."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from tracker._delivery.cursor import cursor_path, read_cursor
from tracker._delivery.delivery import DeliveryThreads
from tracker._delivery.mirror import is_noted
from tracker._remote.layout import own_claim
from tracker._shared import urls
from tracker._shared.config import normalise
from tracker._shared.plugins import Plugin
from tracker._shared.secrets import MASK
from tracker._shared.signals import STOP_SIGNALS
from tracker._shared.text import describe, warn
from tracker.events import Position

_MOST_STARTS = 10


class Follower:
    """Owns the process that serves the named sinks and the URL, and the sink objects' threads."""

    def __init__(self, run_dir: Path, sinks: Sequence[Plugin]) -> None:
        self._dir = run_dir
        self._cwd = os.getcwd()
        self._url = urls.url_of(run_dir, "mirrored")
        claim = own_claim(run_dir) if self._url else None
        self._remote = claim and (self._url, claim.model_dump_json(), urls.credentials)
        self._named = [sink for sink in sinks if sink.given is not None]
        self._threads = DeliveryThreads(run_dir, [sink for sink in sinks if sink.given is None])
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe: Connection | None = None
        self._starts = 0
        self.revive()

    def revive(self) -> None:
        """Starts the process, or restarts it if something such as the OOM killer has ended it."""
        needed = self._process is None or (self._process.poll() or 0) < 0
        if not needed or not (self._named or self._remote) or self._starts >= _MOST_STARTS:
            return
        self._starts += 1
        self._stop()
        command = [sys.executable, "-P", "-m", __package__, str(self._dir), str(os.getpid())]
        # The process inherits this mask, which protects it until it can ignore these signals.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            receiver, self._pipe = Pipe(duplex=False)
            with receiver:
                self._process = subprocess.Popen(
                    command, stdin=receiver.fileno(), cwd=self._cwd, env=_environment()
                )
            sinks = [(sink.name, dict(sink.given or {})) for sink in self._named]
            self._send((sys.path, sinks, self._remote))
        except Exception as error:
            self._starts = _MOST_STARTS
            self._stop()
            warn(f"could not start the follower process: {describe(error)}")
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _send(self, message: object) -> None:
        if self._pipe:
            with suppress(BrokenPipeError):
                self._pipe.send(message)

    def _stop(self) -> None:
        process, pipe, self._process, self._pipe = self._process, self._pipe, None, None
        if process:
            process.kill()
            process.wait()
        if pipe:
            pipe.close()

    def finish(self, end: Position, seconds: float) -> None:
        """Lets the sinks reach ``end`` within ``seconds``, and says how to send what is left."""
        seconds -= min(1.0, seconds / 10)  # room for the process to exit within the deadline
        deadline = time.monotonic() + seconds
        try:
            self.revive()
            self._send(seconds)
            for name in self._threads.finish(seconds):
                warn(f"plugin {name!r} had not taken every event when the deadline came")
            while self._process and self._killed_before(deadline) and self._starts < _MOST_STARTS:
                self.revive()
                self._send(deadline - time.monotonic())
        finally:
            self._stop()
            self._report_unmirrored()
            self._report_unsent(end)

    def _killed_before(self, deadline: float) -> bool:
        """Waits for the process, and tells whether it was killed with time still left."""
        assert self._process is not None
        pause = threading.Event()  # Popen.wait with a timeout naps for up to 50 ms at a time
        while self._process.poll() is None and time.monotonic() < deadline:
            pause.wait(0.004)
        return (self._process.returncode or 0) < 0 and time.monotonic() < deadline

    def _report_unmirrored(self) -> None:
        if self._url and not (is_noted(self._dir, "sent") or is_noted(self._dir, "replaced")):
            cache = f"TRACKER_CACHE={shlex.quote(str(urls.cache_folder()))} "
            warn(
                f"{self._url} did not get all of the run. {self._dir} has it; send the rest from "
                f"this machine with: {cache * ('TRACKER_CACHE' in os.environ)}"
                + shlex.join(["tracker", "sync", str(self._url)])
            )

    def _report_unsent(self, end: Position) -> None:
        behind = [
            sink
            for sink in self._named
            if read_cursor(cursor_path(self._dir, sink.sink_info())).done < end
        ]
        if not behind:
            return
        words = ["tracker", "sync", str(self._dir)]
        for sink in behind:
            portable = sink.sink_info().options
            for key, value in normalise(sink.given).items():
                if key not in portable:
                    text = value if isinstance(value, str) else json.dumps(value)
                    words += ["-o", f"{sink.name}.{key}={text}"]
        names = ", ".join(sink.name for sink in behind)
        how = f", with your credentials for {MASK}," if MASK in "".join(words) else ""
        unnamed = any(sink.sink_info().destination and not sink.given for sink in behind)
        how += ", from this same environment," if unnamed and not how else ""
        warn(
            f"{names} did not get every event. The log has them all; "
            f"send the rest{how} with: {shlex.join(words)}"
        )


def _environment() -> dict[str, str]:
    # It must find this very package, even if the script put it on sys.path itself.
    root = str(Path(__file__).parents[2])
    if Path(root).name in ("site-packages", "dist-packages"):
        return dict(os.environ)
    search_path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), root]))
    return os.environ | {"PYTHONPATH": search_path}
