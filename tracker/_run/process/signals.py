"""Turning a scheduler's signals and Ctrl-C into a flag that the loop looks at between steps."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from tracker._shared.job import note
from tracker._shared.signals import STOP_SIGNALS

# Handlers belong to the process, so all of its open runs share these.
_listeners: list["SignalListener"] = []
_previous: dict[int, Any] = {}
_chaining: set[int] = set()


class SignalListener:
    """Owns what one run knows about the signals that the process has received."""

    def __init__(self) -> None:
        #: The signal that is ending the run, or 0.
        self.received = 0
        #: ``tracker stop`` has asked for the end, which is then that of a SIGTERM.
        self.is_requested = False
        #: A second Ctrl-C came, so the end of the run waits for nothing.
        self.forced = False
        #: Says whether a checkpoint is on its way, so that the signal should wait for it.
        self.can_wait: Callable[[], bool] = lambda: False
        #: What the user's own handler raised. It is raised again after the checkpoint.
        self.handler_exit: BaseException | None = None
        #: The time for the steps after a checkpoint is up, so the next signal ends the script.
        self.overdue = False
        self._timer: threading.Timer | None = None

    def exception_for(self, number: int) -> BaseException:
        """Returns what ends the script for this signal, which another rank may have received."""
        self.received = self.received or number
        return self.handler_exit or _exit_for(number)

    def stop_on_request(self) -> None:
        """Any thread may call it. Outside the loops, the script gets the signal itself."""
        self.is_requested = True
        if self.can_wait():
            self.received = self.received or signal.SIGTERM
        else:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def interrupt_in(self, seconds: float) -> None:
        """Has the signal that was received end the script then, wherever it is."""

        def interrupt() -> None:
            if self in _listeners and signal.getsignal(self.received) is _handle:
                self.overdue = True
                signal.pthread_kill(threading.main_thread().ident or 0, self.received)

        self._timer = threading.Timer(seconds, interrupt)
        self._timer.daemon = True
        self._timer.start()

    def cancel_interrupt(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        self.overdue = False

    def listen(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in STOP_SIGNALS:
            # Ours may be further down the chain already, behind a handler that calls it.
            if number not in _previous or not callable(signal.getsignal(number)):
                _previous[number] = signal.signal(number, _handle)
            elif signal.getsignal(number) is signal.default_int_handler:
                signal.signal(number, _handle)  # notebooks put that back for every cell
        _listeners.append(self)

    def stop(self) -> None:
        if self in _listeners:
            _listeners.remove(self)
        if not _listeners and threading.current_thread() is threading.main_thread():
            _restore_handlers()


def active() -> bool:
    return bool(_listeners)


def _exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def _handle(number: int, frame: FrameType | None) -> None:
    if number in _chaining:
        return  # a handler that wrapped ours during an earlier run is calling back
    if overdue := [each for each in _listeners if each.overdue]:
        raise overdue[0].exception_for(overdue[0].received)
    if number == signal.SIGINT and (
        again := [each for each in _listeners if each.received == number]
    ):
        for listener in again:
            listener.forced = True
        raise KeyboardInterrupt
    waiting = [listener for listener in _listeners if listener.can_wait()]
    # Ctrl-C is for the loop that is running. Another open run would raise it again much later.
    affected = waiting if waiting and number == signal.SIGINT else _listeners
    previous = _previous.get(number)
    has_user_handler = callable(previous) and previous is not signal.default_int_handler
    # A KeyboardInterrupt raised now may be caught, and then the run is free to go on.
    if waiting or has_user_handler or number != signal.SIGINT:
        for listener in affected:
            if not listener.received:
                note("stop" if number == signal.SIGINT else "signal", number=number)
            listener.received = listener.received or number
    if waiting:
        _disable_worker_check()
    if has_user_handler:
        _chaining.add(number)
        try:
            previous(number, frame)  # type: ignore[misc]
        except (SystemExit, KeyboardInterrupt) as leaving:
            if not waiting:
                raise
            for listener in affected:
                listener.handler_exit = leaving
        finally:
            _chaining.discard(number)
    elif not waiting:
        raise _exit_for(number)


def _disable_worker_check() -> None:
    # Workers that we could not shield are dying too, and torch would raise for that in mid-step.
    handler = signal.getsignal(signal.SIGCHLD)
    if getattr(handler, "__module__", "").startswith("torch."):
        _previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _restore_handlers() -> None:
    for number, previous in list(_previous.items()):
        current = signal.getsignal(number)
        if current is _handle or number == signal.SIGCHLD:
            signal.signal(number, signal.SIG_DFL if previous is None else previous)
    _previous.clear()


def _forget_in_child() -> None:
    _listeners.clear()
    _restore_handlers()


os.register_at_fork(after_in_child=_forget_in_child)
