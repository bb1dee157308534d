"""The beginning and the end of a job, in the process that runs the script."""

import atexit
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tracker import TrackerError
from tracker._shared.files import run_path
from tracker._shared.job import Job, Launcher, become_rank, note, note_error
from tracker._shared.naming import new_name
from tracker._shared.plugins import ENVIRONMENT
from tracker._shared.rehearsal import Rehearsal
from tracker.plugin import warn
from tracker_integrations._adapters import other_ranks, runs, session
from tracker_integrations._adapters.inbox import Inbox
from tracker_integrations._adapters.launch import Launch
from tracker_integrations._script import redirect, signals
from tracker_plugins.output import printing

_given_dir: list[bool] = []


def begin(dir: str, resume: bool) -> None:
    become_rank()
    scratch, job = Path(tempfile.mkdtemp(prefix="tracker-run-")), Job.from_environment()
    folder = run_path(dir) if dir else job and job.folder
    if dir and folder:  # it is also for a script that calls tracker.start with no folder
        (job or Job(new_name(), "0", folder))._replace(folder=folder).to_environment()
        if os.environ.get("TRACKER_DIR") != dir:
            os.environ.pop("TRACKER_DIR", None)
    _given_dir.append(bool(dir))
    Launch(os.getpid(), scratch, Path("runs").absolute(), folder, resume).to_environment()
    os.environ[ENVIRONMENT] = ",".join(filter(None, ["+output", os.getenv(ENVIRONMENT)]))
    site = str(Path(__file__).with_name("site"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.getenv("PYTHONPATH")]))
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    redirect.install()
    atexit.register(_clean_up)
    if session.rank() != 0:
        other_ranks.join_rank_zero(with_output=True)
        return
    script = _script()
    printing.early.append(printing.Listener())
    session.before_exit += [script.end_failed, Inbox(scratch / session.INBOX, script.answer).close]
    signals.install(_end_as_killed)


def script_ended(error: BaseException | None) -> None:
    """The runs end at exit, after the script's threads. They take their status from ``last_value``."""
    if _script().launch.pid != os.getpid():
        return
    note_error(error)
    if isinstance(error, KeyboardInterrupt | SystemExit):
        note("stop" if isinstance(error, KeyboardInterrupt) else "exit")
    if session.rank() != 0:
        return
    if not isinstance(error, Exception) and signals.told_to_stop(
        exited=isinstance(error, SystemExit)
    ):
        error = KeyboardInterrupt()  # it saved its work and left in good order, but is not finished
    if error is not None:
        sys.last_value = error
    if not isinstance(error, TrackerError):  # which is about a run of the script's own
        _open_if_unused(has_failed=error is not None and getattr(error, "code", 1) not in (0, None))
    if error is None:
        session.before_exit.append(_wait_for_workers)


def _script() -> runs.Script:
    script = runs.script()
    assert script is not None
    return script


def _open_if_unused(*, has_failed: bool) -> None:
    """A script that logged nothing still leaves its output and status, unless it has its own run."""
    if _script().had_jobs or Rehearsal.from_environment():
        return
    if has_failed and (launcher := Launcher.from_environment()) and launcher.hang_timeout:
        return  # the launcher records it, and the next start may yet open a run
    folder = _script().launch.dir
    if printing.early or (any(_given_dir) and folder and session.load(folder) is None):
        try:
            _script().current()
        except TrackerError as error:
            warn(f"the run could not be opened: {error}")


def _wait_for_workers() -> None:
    for worker in multiprocessing.active_children():
        if not worker.daemon:
            worker.join()


def _end_as_killed() -> None:
    _open_if_unused(has_failed=True)
    session.end_all(KeyboardInterrupt())
    _clean_up()


def _clean_up() -> None:
    if (launch := _script().launch).pid == os.getpid():
        shutil.rmtree(launch.scratch, ignore_errors=True)
