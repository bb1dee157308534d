"""Lets the runs end before a signal kills the script, which sees no handler of ours.

Libraries such as Lightning install their own handler only where they find none.
"""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from tracker._shared.job import note

#: Schedulers announce the time limit with these, though a script may have other uses for them.
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
#: By default these kill a script at once. They still do, but only after its runs have ended.
_FATAL = (signal.SIGTERM, signal.SIGHUP, *_WARNINGS)
_LONGEST_ENDING = 10.0

_get, _set = signal.getsignal, signal.signal
_endings: list[Callable[[], None]] = []
_pipe: list[int] = []
_received: set[int] = set()


def install(ending: Callable[[], None]) -> None:
    _endings.append(ending)
    for number in _FATAL:
        if _get(number) is signal.SIG_DFL:
            _set(number, _die)
    vars(signal).update(getsignal=_getsignal, signal=_signal)
    # Python writes each signal's number here, even if the script has a handler of its own.
    _pipe[:] = os.pipe()
    for descriptor in _pipe:
        os.set_blocking(descriptor, False)
    signal.set_wakeup_fd(_pipe[1], warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=_uninstall)


def told_to_stop(*, exited: bool) -> bool:
    """``exited`` says that the script called ``sys.exit``, as one does on a scheduler's warning."""
    with suppress(OSError, IndexError):
        _received.update(os.read(_pipe[0], 2**16))
    return signal.SIGTERM in _received or (exited and not _received.isdisjoint(_WARNINGS))


@wraps(_get)
def _getsignal(signalnum: int) -> Any:
    return signal.SIG_DFL if (handler := _get(signalnum)) is _die else handler


@wraps(_set)
def _signal(signalnum: int, handler: Any) -> Any:
    is_ours = _endings and signalnum in _FATAL and handler == signal.SIG_DFL
    before = _set(signalnum, _die if is_ours else handler)
    return signal.SIG_DFL if before is _die else before


def _die(number: int, frame: object) -> None:
    (ending,) = _endings
    note("signal", number=number)
    _uninstall()
    kill = partial(os.kill, os.getpid(), number)
    # The signal may have come while a lock was held, or a sink may be down.
    threading.Timer(_LONGEST_ENDING, kill).start()
    try:
        ending()
    finally:
        kill()


def _uninstall() -> None:
    _endings.clear()
    _pipe.clear()
    signal.set_wakeup_fd(-1)
    for number in _FATAL:
        if _get(number) is _die:
            _set(number, signal.SIG_DFL)
