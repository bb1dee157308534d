"""Which run a ``SummaryWriter`` writes to, and under which names."""

import hashlib
import itertools
import json
import os
import weakref
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from tracker_integrations._adapters import jobs, runs
from tracker_integrations._adapters.request import Request
from tracker_integrations._adapters.session import Session, rank

#: The runs that writers have open outside ``tracker run``, and how many writers use each.
_sessions: dict[Path, Session] = {}
_users: Counter[Path] = Counter()

#: Under ``tracker run``: by run id, when each folder was first written to, and the open writers.
_folders: defaultdict[str, dict[Path, int]] = defaultdict(dict)
_writing: "weakref.WeakSet[Place]" = weakref.WeakSet()
_clock = itertools.count()


class Place:
    """Owns one writer's hold on its run, and the prefix that keeps it apart from other writers."""

    def __init__(self, folder: Path, on: bool) -> None:
        self._folder = Path(os.path.abspath(folder))
        self._session = None if on else Session(folder)
        self._prefix = ""
        #: Under ``tracker run``, the id of the run that the prefix is for.
        self._prefixed_for = ""
        self._made, self._is_writing = next(_clock), False
        if on and (script := runs.script()):
            _note(script.launch.scratch, self._folder)
        elif on:
            self._open()

    def find(self, tag: str) -> tuple[Session, str]:
        """Returns the run, and the name that ``tag`` has there."""
        session = self._session
        if session is None or session.ended:
            script = runs.script()
            if script and not self._is_writing:
                self._begin_writing(script)
            session = script.current() if script else self._open()
            if script and self._prefixed_for != session.id:
                self._prefix = _choose_prefix(script.launch.scratch, self._folder, session.id)
                self._prefixed_for = session.id
                _folders[session.id].setdefault(self._folder, next(_clock))
        return session, f"{self._prefix}{tag}"

    def _begin_writing(self, script: runs.Script) -> None:
        """A writer that comes after all the run's others have been closed or dropped is a new job."""
        name = os.path.relpath(self._folder, script.launch.parent.parent)
        id = script.current(name).id
        others, is_alone = _folders[id], all(each._prefixed_for != id for each in _writing)
        if others and is_alone and not jobs.is_part_of_job(self._folder, others):
            own = next((run for run in reversed(_folders) if self._folder in _folders[run]), "")
            if own or self._made > max(others.values()):
                script.move_on(name, own)
        self._is_writing = True
        _writing.add(self)

    def _open(self) -> Session:
        # A run inside another would be hidden, so its writer joins the outer one.
        above = (self._folder, *self._folder.parents)
        home = next((f for f in above if f in _sessions and not _sessions[f].ended), None)
        if home is None:
            home, request = self._folder, Request("tensorboard")
            _sessions[home] = runs.open_or_join(home, request) if rank() == 0 else runs.silent()
            _users[home] = 0
        _users[home] += 1
        self._home, self._session = home, _sessions[home]
        self._prefix = _as_prefix(self._folder.relative_to(home))
        return self._session

    def release(self, error: BaseException | None) -> None:
        self._is_writing = False
        _writing.discard(self)
        if self._session and not self._session.is_silent:
            session, self._session = self._session, None
            _users[self._home] -= 1
            if _users[self._home] <= 0:
                session.end(error)


def _notes(scratch: Path) -> Path:
    """Each job of a multirun has its own, since they may run at the same time."""
    return (
        scratch / f"writers-{hashlib.sha256(os.fsencode(os.getenv(jobs.VARIABLE, ''))).hexdigest()}"
    )


def _note(scratch: Path, folder: Path, run_id: str = "", prefix: str = "") -> None:
    """Tells the job's other processes that a writer exists, or which prefix it has in a run."""
    with suppress(OSError), _notes(scratch).open("a") as file:
        file.write(json.dumps([str(folder), run_id, prefix]) + "\n")


def _choose_prefix(scratch: Path, folder: Path, run_id: str) -> str:
    """A lone writer has none. One of several has the part of its folder that they do not share."""
    notes = []
    with suppress(OSError, ValueError):
        notes = list(map(json.loads, _notes(scratch).read_text().splitlines()))
    here = {name: prefix for name, id, prefix in notes if id == run_id}
    if str(folder) not in here:
        # Writers that have written only to other runs belong to those, as in a sweep.
        unused = {name for name, _, _ in notes} - {name for name, id, _ in notes if id}
        prefix = _as_prefix(folder.relative_to(os.path.commonpath([folder, *here, *unused])))
        while prefix in here.values():  # the parent of a writer that was alone at first
            prefix = f"{folder.name or 'root'}/{prefix}"
        here[str(folder)] = prefix
        _note(scratch, folder, run_id, prefix)
    return str(here[str(folder)])


def _as_prefix(relative: Path) -> str:
    return "".join(f"{part}/" for part in relative.parts)
