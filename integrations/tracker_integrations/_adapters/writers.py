"""Which run a ``SummaryWriter`` writes to, and under which names."""

import json
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tracker_integrations._adapters import runs
from tracker_integrations._adapters.request import Request
from tracker_integrations._adapters.session import Session, rank

#: The runs that writers have open outside ``tracker run``, and how many writers use each.
_sessions: dict[Path, Session] = {}
_users: Counter[Path] = Counter()


class Place:
    """Owns one writer's hold on its run, and the prefix that keeps it apart from other writers."""

    def __init__(self, folder: Path, on: bool) -> None:
        self._folder = Path(os.path.abspath(folder))
        self._session = None if on else Session(folder)
        self._prefix = ""
        #: Under ``tracker run``, the id of the run that the prefix is for.
        self._prefixed_for = ""
        if on and (script := runs.script()):
            _note(script.launch.scratch, self._folder)
        elif on:
            self._open()

    def find(self, tag: str) -> tuple[Session, str]:
        """Returns the run, and the name that ``tag`` has there."""
        session = self._session
        if session is None or session.ended:
            script = runs.script()
            session = script.current() if script else self._open()
            if script and self._prefixed_for != session.id:
                self._prefix = _choose_prefix(script.launch.scratch, self._folder, session.id)
                self._prefixed_for = session.id
        return session, f"{self._prefix}{tag}"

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
        if self._session and not self._session.is_silent:
            session, self._session = self._session, None
            _users[self._home] -= 1
            if _users[self._home] <= 0:
                session.end(error)


def _note(scratch: Path, folder: Path, run_id: str = "", prefix: str = "") -> None:
    """Tells the job's other processes that a writer exists, or which prefix it has in a run."""
    with suppress(OSError), (scratch / "writers").open("a") as file:
        file.write(json.dumps([str(folder), run_id, prefix]) + "\n")


def _choose_prefix(scratch: Path, folder: Path, run_id: str) -> str:
    """A lone writer has none. One of several has the part of its folder that they do not share."""
    notes = []
    with suppress(OSError, ValueError):
        notes = list(map(json.loads, (scratch / "writers").read_text().splitlines()))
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
