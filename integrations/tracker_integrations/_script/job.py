"""The beginning and the end of a job, in the process that runs the script."""

import atexit
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

from tracker import TrackerError
from tracker._shared.files import run_path
from tracker._shared.plugins import ENVIRONMENT
from tracker.plugin import warn
from tracker_integrations._adapters import runs, session
from tracker_integrations._adapters.inbox import Inbox
from tracker_integrations._adapters.launch import Launch
from tracker_integrations._script import redirect
from tracker_plugins.output import printing

#: By default these kill a script at once. They still do, but only after its runs have ended.
_FATAL = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_LONGEST_ENDING = 10.0

_signals: list[int] = []


def begin(dir: str, resume: bool) -> None:
    scratch = Path(tempfile.mkdtemp(prefix="tracker-run-"))
    folder = run_path(dir) if dir else None
    Launch(os.getpid(), scratch, Path("runs").absolute(), folder, resume).to_environment()
    os.environ[ENVIRONMENT] = ",".join(filter(None, ["+output", os.getenv(ENVIRONMENT)]))
    site = str(Path(__file__).with_name("site"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.getenv("PYTHONPATH")]))
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    redirect.install()
    atexit.register(_clean_up)
    if session.rank() != 0:
        return
    script = _script()
    printing.early.append(printing.Listener())
    session.before_exit += [script.end_failed, Inbox(scratch / session.INBOX, script.answer).close]
    for number in _FATAL:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _die)
    # Python writes each signal's number here, even if the script has a handler of its own.
    _signals[:] = os.pipe()
    for descriptor in _signals:
        os.set_blocking(descriptor, False)
    signal.set_wakeup_fd(_signals[1], warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=_restore_signals)


def script_ended(error: BaseException | None) -> None:
    """The runs end at exit, after the script's threads. They take their status from ``last_value``."""
    if _script().launch.pid != os.getpid() or session.rank() != 0:
        return
    if not isinstance(error, Exception) and _was_terminated():
        error = KeyboardInterrupt()  # it saved its work and left in good order, but is not finished
    if error is not None:
        sys.last_value = error
    _open_if_unused()
    if error is None:
        session.before_exit.append(_wait_for_workers)


def _was_terminated() -> bool:
    try:
        return signal.SIGTERM in os.read(_signals[0], 2**16)
    except OSError:
        return False


def _script() -> runs.Script:
    script = runs.script()
    assert script is not None
    return script


def _open_if_unused() -> None:
    """A script that logged nothing still leaves its output and status, unless it has its own run."""
    folder = _script().launch.dir
    if printing.early or (folder and session.load(folder) is None):
        try:
            _script().current()
        except TrackerError as error:
            warn(f"the run could not be opened: {error}")


def _wait_for_workers() -> None:
    for worker in multiprocessing.active_children():
        if not worker.daemon:
            worker.join()


def _die(number: int, frame: object) -> None:
    if signal.getsignal(number) is not _die:
        return  # the script's own handler calls the one before it, and expects to go on
    _restore_signals()
    kill = partial(os.kill, os.getpid(), number)
    # The signal may have come while a lock was held, or a sink may be down.
    threading.Timer(_LONGEST_ENDING, kill).start()
    try:
        _open_if_unused()
        session.end_all(KeyboardInterrupt())
        _clean_up()
    finally:
        kill()


def _restore_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in _FATAL:
        if signal.getsignal(number) is _die:
            signal.signal(number, signal.SIG_DFL)


def _clean_up() -> None:
    if (launch := _script().launch).pid == os.getpid():
        shutil.rmtree(launch.scratch, ignore_errors=True)
