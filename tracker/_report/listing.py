"""Keeps the list of runs under a folder up to date, at little cost while they do not change."""

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracker._log.format import LOG_DIR
from tracker._log.stamps import Stamp, stamp_of
from tracker._record.summary import Summary, summarise
from tracker._remote.views import Refresher
from tracker._report.overview import overview, version
from tracker._report.plain import digest, paragraph
from tracker._shared.text import printable
from tracker._view.discover import find_runs

#: A look at the folder lasts this long for each run in it, so that looking takes little of the time.
_FRESH_SECONDS = 0.0005


@dataclass(frozen=True)
class Listed:
    summary: Summary
    version: str
    stamps: dict[str, Stamp]


class Listing:
    """Owns the summaries of the runs, and the latest overview made from them."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._refresher = Refresher(root)
        self._lock = threading.Lock()
        #: Each refresh replaces this as a whole, so reading it needs no lock.
        self.runs: dict[str, Listed] = {}
        self._unlisted: list[str] = []
        self._overview: dict[str, Any] = {}
        self._fresh_until = 0.0

    def refresh(self) -> None:
        with self._lock:
            unlisted = [] if self._refresher.refresh() else [self._refresher.problem]
            folders = {self._name(run): run for run in find_runs([self._root], unlisted.append)}
            self.runs = {name: self._listed(name, folder) for name, folder in folders.items()}
            self._unlisted = unlisted
            self._fresh_until = time.monotonic() + _FRESH_SECONDS * len(self.runs)

    def overview(self, metrics: Sequence[str]) -> dict[str, Any]:
        """Its ``version`` changes whenever anything else in it does."""
        if time.monotonic() >= self._fresh_until:
            self.refresh()
        with self._lock:
            states = [(name, run.version, run.summary.problems) for name, run in self.runs.items()]
            current = digest(repr((states, self._unlisted, list(metrics))))
            if self._overview.get("version") != current:
                runs = {name: run.summary for name, run in self.runs.items()}
                problems = [
                    {"name": "", "message": paragraph(text, 600)} for text in self._unlisted
                ]
                table = overview(runs, problems, None, metrics)
                for row in table["runs"]:
                    row["version"] = self.runs[row["name"]].version
                self._overview = table | {"version": current}
            return self._overview

    def _name(self, folder: Path) -> str:
        return printable(
            str(folder).removeprefix(f"{self._root}/") if folder != self._root else folder.name
        )

    def _listed(self, name: str, folder: Path) -> Listed:
        try:
            with os.scandir(f"{folder}/{LOG_DIR}") as files:
                stamps = {file.name: stamp_of(file.path) for file in files}
        except OSError:
            stamps = {}
        known = self.runs.get(name)
        # Any other status can change with no change to the log, as when a process dies.
        if known and known.summary.status in ("finished", "failed") and known.stamps == stamps:
            return known
        summary = summarise(folder)
        return Listed(summary, version(summary), stamps)
