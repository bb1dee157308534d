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
        self._prefix: str | None = None if on else ""
        if on and (script := runs.script()):
            with suppress(OSError), (script.launch.scratch / "writers").open("a") as file:
                file.write(json.dumps(str(self._folder)) + "\n")
        elif on:
            self._open()

    def find(self, tag: str) -> tuple[Session, str]:
        """Returns the run, and the name that ``tag`` has there."""
        session = self._session
        if session is None or session.ended:
            script = runs.script()
            session = script.current() if script else self._open()
            if script and self._prefix is None:
                self._prefix = _prefix_among(self._folder, script.launch.scratch / "writers")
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


def _prefix_among(folder: Path, listing: Path) -> str:
    """A lone writer has no prefix. One of several has the part of its folder that they do not share."""
    try:
        folders = [json.loads(line) for line in listing.read_text().splitlines()]
    except (OSError, ValueError):
        return ""
    known = listing.with_name("prefixes")
    with suppress(OSError, ValueError):  # a folder that is opened again keeps its prefix
        for name, prefix in map(json.loads, known.read_text().splitlines()):
            if name == str(folder):
                return str(prefix)
    prefix = _as_prefix(folder.relative_to(os.path.commonpath([folder, *folders])))
    with suppress(OSError), known.open("a") as file:
        file.write(json.dumps([str(folder), prefix]) + "\n")
    return prefix


def _as_prefix(relative: Path) -> str:
    return "".join(f"{part}/" for part in relative.parts)
