"""Gives each adapter its run. Under ``tracker run``, the libraries share one."""

import hashlib
import itertools
import json
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from tracker._shared.files import write_atomically
from tracker._shared.job import numbered
from tracker._shared.resume_policy import list_changes
from tracker._shared.urls import location_of
from tracker.errors import ResumeError
from tracker.plugin import mask_text, printable, warn
from tracker_integrations._adapters import inbox, jobs, other_ranks
from tracker_integrations._adapters.launch import Launch
from tracker_integrations._adapters.request import Request
from tracker_integrations._adapters.session import INBOX, Session, load, rank
from tracker_plugins.output import printing

_HAS_JOBS = "jobs"


def begin(request: Request) -> Session:
    """Serves ``wandb.init`` and ``mlflow.start_run``."""
    if rank() != 0:
        return silent()
    if shared := script():
        return shared.begin(request)
    return announced(open_or_join(request.find() or request.new_folder(), request))


def release(session: Session, error: BaseException | None) -> None:
    """Serves ``wandb.finish`` and ``mlflow.end_run``."""
    if shared := script():
        shared.release(session, error)
    else:
        session.end(error)


def open_or_join(folder: Path, request: Request) -> Session:
    try:
        return Session.open(folder, plugins=request.plugins())
    except ResumeError as error:
        record = load(folder)
        if error.reason != "in_use" or record is None or not (folder / INBOX).exists():
            raise
        return Session(folder, record.status, record.id).sending_to(folder / INBOX)


def silent() -> Session:
    if rank() != 0:
        _warn_of_rank()
        other_ranks.join_rank_zero(with_output=script() is not None)
    return Session(Path(_scratch().name))


@cache
def _warn_of_rank() -> None:
    warn(f"only rank 0 is recorded, so what rank {rank()} logs is left out")


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """A script that is not recorded still saves files in its run's folder."""
    return tempfile.TemporaryDirectory(prefix="tracker-")


def announced(session: Session) -> Session:
    if session.run:
        verb = "going on with" if session.earlier else "recording in"
        line = printable(f"tracker: {verb} {location_of(session.dir)}")
        with suppress(OSError):
            os.write(2, f"{line}\n".encode())  # past sys.stderr: this is not the script's output
    return session


class Script:
    """Owns the runs of one process under ``tracker run``, and which libraries have used each.

    The latest run stays open after its library has finished it. Others may log on, and the script
    may still fail.
    """

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._is_root = launch.pid == os.getpid()
        self._lock = threading.RLock()
        #: The open runs, oldest first.
        self._sessions: list[Session] = []
        self._libraries: dict[Session, set[str]] = {}
        self._holders: dict[Session, int] = {}
        self._errors: dict[Session, BaseException] = {}
        #: The overrides of the job of a multirun that this process is in.
        self._job: str | None = None

    @property
    def _holds_runs(self) -> bool:
        return self._is_root or self._job is not None

    @property
    def had_jobs(self) -> bool:
        return (self.launch.scratch / _HAS_JOBS).exists()

    def current(self, job: str = "") -> Session:
        """The run that a ``SummaryWriter`` writes to."""
        if self._sessions:
            return self._sessions[-1]
        with self._lock:
            if not self._sessions and rank() != 0:
                self._add(silent())
            elif not self._sessions:
                request = Request("tensorboard", self.launch.parent, job=job)
                self._add(self._open(request) if self._holds_runs else self._through_root(request))
            return self._sessions[-1]

    def move_on(self, job: str, resumes: str) -> None:
        """Gives a writer's job another run, unless something else says what the job is."""
        with self._lock:
            latest = self.current(job)
            if latest.run and self._job is None and not self._holders[latest]:
                self._end(latest)
                self._add(self._open(Request("tensorboard", self.launch.parent, "", resumes, job)))

    def begin_job(self, overrides: str) -> Callable[[BaseException | None], None]:
        """Serves a job of a multirun. Returns the function that ends the job's runs."""
        with self._lock:
            for session in [each for each in self._sessions if not self._holders[each]]:
                self._end(session)
            with suppress(OSError):
                (self.launch.scratch / _HAS_JOBS).touch()
            self._job = os.environ[jobs.VARIABLE] = overrides
            earlier = set(self._libraries)

        def end(error: BaseException | None) -> None:
            with self._lock:
                if earlier.issuperset(self._libraries):
                    self.current()  # a job that logged nothing still leaves its output and status
                for session in [each for each in reversed(self._sessions) if each not in earlier]:
                    if error:
                        self._errors[session] = error
                    self._end(session)
                self._job = None
                os.environ.pop(jobs.VARIABLE, None)

        return end

    def begin(self, request: Request) -> Session:
        with self._lock:
            # The first run of a library in the whole job is the job's own.
            first = self._claim(f"library {request.library}")
            if first and not self._holds_runs:
                session = self._add(self._through_root(request))
            else:
                session = self._join(request, first)
            self._libraries[session].add(request.library)
            self._holders[session] += 1
            return session

    def _join(self, request: Request, first: bool) -> Session:
        for session in self._sessions:
            if request.resumes and (record := load(session.dir)) and request.is_for(record):
                if request.library == "wandb":  # which reads its step and summary from the log
                    session.reopen("failed" if self._errors.pop(session, None) else "finished")
                return session
        latest = self._sessions[-1] if self._sessions else None
        unused = latest and latest.run and request.library not in self._libraries[latest]
        unused = unused and not request.find()
        # A worker may have taken the first run for this library.
        if latest and unused and (first or len(self._libraries) > 1 or self._job is not None):
            if request.sink:
                latest.use_plugins(request.plugins())
            return latest
        if latest and not self._holders[latest]:
            self._end(latest)
        return self._add(self._open(request))

    def release(self, session: Session, error: BaseException | None) -> None:
        with self._lock:
            if session not in self._sessions:
                session.end(error)
                return
            self._holders[session] -= 1
            if error:
                self._errors[session] = error
            if self._holders[session] <= 0 and (len(self._sessions) > 1 or not self._holds_runs):
                self._end(session)

    def end_failed(self) -> None:
        """Ends the runs that their library called failed, even if the script exits with 0."""
        for session in list(self._errors):
            self._end(session)

    def _end(self, session: Session) -> None:
        if self._is_root and self._sessions == [session] and not printing.early:
            printing.early.append(printing.Listener())  # for the next run
        session.end(self._errors.pop(session, None))
        self._sessions.remove(session)

    def _add(self, session: Session) -> Session:
        self._sessions.append(session)
        self._libraries[session], self._holders[session] = set(), 0
        return session

    def _open(self, request: Request) -> Session:
        number = next(n for n in itertools.count(1) if self._claim(f"run {n} of {self._job}"))
        job = jobs.Job(number, mask_text(request.job or request.name).strip(), self._job)
        folder = self._given_folder(request, job) or request.find() or request.new_folder()
        session = announced(open_or_join(folder, request))
        session.tag(job.tags(in_dir=self.launch.dir is not None))
        return session

    def _given_folder(self, request: Request, job: jobs.Job) -> Path | None:
        """Chooses from ``--dir`` and the numbered folders beside it. None of them is overwritten."""
        if (first := self.launch.dir) is None:
            return None
        records = {}
        for folder in numbered(first):
            if (record := load(folder)) is None:
                break
            if request.is_for(record):
                self._claim(str(folder))
                return folder
            records[folder] = record
        of_others = job.of_others(request, records)
        for folder in numbered(first):
            record = records.get(folder) or load(folder)
            changes = request.changes(record) if record else {}
            if record and not self.launch.resume:
                if record.status == "finished" and folder == first and self._claim(str(folder)):
                    warn(f"{location_of(first)} is finished and stays so; --resume goes on with it")
                if record.status in ("finished", "running") or (changes and folder != first):
                    continue
            if record and (folder in of_others or not job.may_have(record)):
                continue
            if self._claim(str(folder)):
                if changes:
                    warn(f"the run goes on with a changed config: {list_changes(changes)}")
                return folder
        return None

    def _claim(self, what: str) -> bool:
        """Says whether this is the first claim in any of the job's processes."""
        try:
            name = hashlib.sha256(os.fsencode(what)).hexdigest()
            (self.launch.scratch / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        except OSError:
            pass  # this process has outlived the job
        return True

    def _through_root(self, request: Request) -> Session:
        reply = self.launch.scratch / os.urandom(8).hex()
        try:
            inbox.send(self.launch.scratch / INBOX, request, reply, wait=True)
            dir, earlier, id = json.loads(reply.read_text())
        except OSError:
            return self._open(request)  # the root has gone, or this raises what stopped it
        return Session(Path(dir), earlier, id).sending_to(Path(dir, INBOX))

    def answer(self, request: Request, reply: Path) -> None:
        """Opens the job's run for a worker. The root holds it, because it outlives them all."""
        with self._lock:
            if not self._sessions:
                self._add(self._open(request))
            session = self._sessions[-1]
            self._libraries[session].add(request.library)
            if request.sink:
                session.use_plugins(request.plugins())
            answer: list[Any] = [str(session.dir), session.earlier, session.id]
            write_atomically(reply, json.dumps(answer).encode())


@cache
def script() -> Script | None:
    launch = Launch.from_environment()
    return Script(launch) if launch else None


os.register_at_fork(after_in_child=script.cache_clear)
