"""An open run's hold on the process: its lock, signals, follower and thread, and letting them go."""

import atexit
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from tracker._checkpoints.saver import Saver
from tracker._delivery.follower import Follower
from tracker._log.liveness import BEAT_SECONDS, RunLock
from tracker._run.device import BACKGROUND
from tracker._run.ranks import Ranks
from tracker._run.recorder import Recorder
from tracker._run.signals import Listener, exit_for
from tracker._shared.config import mask_text
from tracker._shared.plugins import Plugin
from tracker._shared.text import describe, encodable, warn
from tracker.errors import CheckpointError
from tracker.events import End

if TYPE_CHECKING:
    from tracker._run.run import Run

_TICK_SECONDS = 0.25
_STUCK_SECONDS = 10.0
_LONGEST_TEXT = 2**17

_open: list["Session"] = []


@dataclass(frozen=True)
class Settings:
    deadline: float
    signals: bool
    secret_keys: Sequence[str]
    decide_every: int


class Session:
    def __init__(
        self,
        run: "Run",
        settings: Settings,
        recorder: Recorder,
        ranks: Ranks,
        saver: Saver,
        lock: RunLock | None,
        can_checkpoint: Callable[[], bool],
        complete: Callable[[], None],
    ) -> None:
        self.listener = Listener(lambda: self._ending or can_checkpoint())
        self._run = run
        self._settings = settings
        self._recorder = recorder
        self._ranks = ranks
        self._saver = saver
        self._lock = lock
        self._complete = complete
        self._follower: Follower | None = None
        self._ending = False
        self._ended = threading.Event()
        self._housekeeper = threading.Thread(target=self._keep_house, name=BACKGROUND, daemon=True)
        self._earlier_error = getattr(sys, "last_value", None)

    def begin(self, sinks: Sequence[Plugin]) -> None:
        _open.append(self)
        # Exit handlers run newest first, and ours must precede those of libraries loaded so far.
        atexit.unregister(_end_all)
        atexit.register(_end_all)
        if self._settings.signals:
            self.listener.listen()
        if self._ranks.rank == 0:
            self._follower = Follower(self._run.dir, sinks)
        self._housekeeper.start()

    def _keep_house(self) -> None:
        recorder = self._recorder
        next_beat, stuck_at = time.monotonic() + BEAT_SECONDS, None
        while not self._ended.wait(_TICK_SECONDS):
            now = time.monotonic()
            with suppress(Exception):  # whatever goes wrong here, the heartbeat must go on
                recorder.tick()
                recorder.tidy()
                if self._follower:
                    self._follower.revive()
            if self._ranks.rank == 0 and (casualty := self._ranks.casualty()):
                stuck_at = stuck_at or now + _STUCK_SECONDS
                if now > stuck_at:  # training hangs in a collective, and will be killed there
                    stuck_at = float("inf")
                    warn(casualty)
                    # Without the lock, which the stuck thread may be holding.
                    recorder.writer.write(self._stamped(End(status="failed", reason=casualty)))
            if now >= next_beat and self._lock:
                next_beat = now + BEAT_SECONDS
                self._lock.beat()

    def _stamped(self, event: End) -> End:
        recorder = self._recorder
        stamps = {"step": recorder.step, "time": time.time(), "lost": recorder.writer.lost}
        return event.model_copy(update=stamps)

    def preempt(self, number: int) -> NoReturn:
        self.listener.received = self.listener.received or number
        leaving = self.listener.exit or exit_for(number)
        self.end(leaving)
        raise leaving

    def leave(self, error: BaseException | None) -> None:
        """``finish``, or the end of ``with``. A signal that met no boundary takes effect here."""
        was_open = not self._ending
        if was_open and isinstance(error, Exception) and self._run._loop.only_skipped:
            self._recorder.hints.failed_after_empty_pass()
        self.end(error)
        if was_open and error is None and (number := self.listener.received):
            raise self.listener.exit or exit_for(number)

    def end(self, error: BaseException | None = None, *, abandoned: str = "") -> None:
        """Ends the attempt. ``error`` is on its way up already; only a new one is raised here."""
        if self._ending:
            return
        self._ending = True
        if isinstance(error, SystemExit) and error.code in (None, 0):
            error = None
        if error is None and not abandoned and not self.listener.received:
            try:
                self._complete()
                self._ranks.meet("the end of the run", None, lambda _: self._saver.wait())
            except BaseException as failure:
                self._close(self._last_event(failure))
                raise
            self._close(End(status="finished"))
        else:
            self._close(
                End(status="killed", reason=abandoned) if abandoned else self._last_event(error)
            )

    def _last_event(self, error: BaseException | None) -> End:
        crashed = isinstance(error, Exception)
        # When a rank dies, the others fail in their collectives about as fast as we hear of it.
        casualty = self._ranks.casualty(patience=0.5 if crashed and self._ranks.size > 1 else 0)
        text = "".join(traceback.format_exception(error)) if crashed else ""
        text = encodable(mask_text(text[-_LONGEST_TEXT:]))
        if casualty:
            warn(casualty)
            return End(status="failed", reason=casualty, traceback=text)
        if number := self.listener.received:
            return End(status="killed", reason=signal.Signals(number).name, traceback=text)
        if error is None or isinstance(error, KeyboardInterrupt | GeneratorExit):
            return End(status="killed", reason="interrupted")
        return End(
            status="failed", reason=encodable(mask_text(describe(error)[:2000])), traceback=text
        )

    def _close(self, event: End) -> None:
        recorder = self._recorder
        with ExitStack() as finally_:
            # In reverse: the log ends, the run is let go, and only then do we wait for the sinks.
            finally_.callback(self._release)
            finally_.callback(self._ranks.close, event.status, event.reason)
            finally_.callback(self._write_end, event)
            self._ended.set()
            if self._housekeeper.is_alive():
                self._housekeeper.join()
            if not self.listener.hurry:
                try:
                    self._saver.wait()
                except CheckpointError as error:
                    warn(str(error))  # another exception is ending the run, and must go unchanged
                recorder.drain()
            recorder.callbacks.call("on_run_end", self._run, self._stamped(event))

    def _write_end(self, event: End) -> None:
        recorder, writer = self._recorder, self._recorder.writer
        with recorder.lock:
            if not self.listener.hurry:
                recorder.drain()
            recorder.closed = True
            writer.write(self._stamped(event))
        if writer.lost:
            warn(f"{writer.lost} events could not be written to {writer.path} and are lost")

    def _release(self) -> None:
        from tracker._record.summary import leave_summary

        writer = self._recorder.writer
        end = writer.position
        writer.close()
        self._saver.release_memory()
        _open.remove(self)
        if self._lock:
            self._lock.release()
        self.listener.stop()
        if self._follower:
            if not self.listener.hurry:
                leave_summary(self._run.dir)  # which makes the first `tracker ls` quick
            self._follower.finish(end, 0.0 if self.listener.hurry else self._settings.deadline)

    def _end_at_exit(self) -> None:
        uncaught = getattr(sys, "last_value", None)
        interactive = hasattr(sys, "ps1")
        error = None if interactive or uncaught is self._earlier_error else uncaught
        # sys.exit leaves no trace, and "finished" would make the rerun refuse to go on.
        unsure = error is None and not self.listener.received and self._run._loop.left_open
        self.end(error, abandoned="the process exited in mid-loop" if unsure else "")


def take_over(run_dir: Path) -> None:
    """A notebook cell that runs twice leaves its first run open: end that, so this one can resume."""
    for session in list(_open):
        if session._run.dir == run_dir:
            warn(f"{run_dir} was still open in this process; ending that attempt")
            session.end(abandoned="opened again in the same process")


def _end_all() -> None:
    with ExitStack() as each:
        for session in _open:
            each.callback(session._end_at_exit)


def _disown_in_child() -> None:
    for session in _open:
        session._ending = True  # the run is the parent's to end
        session._recorder.become_child()
    _open.clear()


os.register_at_fork(after_in_child=_disown_in_child)
