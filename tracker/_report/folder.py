"""The live runs under the folder that ``tracker ui`` serves."""

import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracker._report.curves import Clock, Curve, Window, aligned, screenful
from tracker._report.details import RunData
from tracker._report.files import stored
from tracker._report.listing import Listing
from tracker._report.packing import report_of
from tracker._report.parts import Content, Focus, Limits, Part
from tracker._shared.files import inside
from tracker.errors import LogError

_KEPT_RUNS = 200
_KEPT_POINTS = 30_000_000


class NotFound(Exception):
    """A request names a run, curve or attachment that the folder does not have."""


@dataclass
class _Loaded:
    run: RunData
    version: str
    details: Part
    extras: Part | None = None


class Folder:
    """Owns a cache of loaded runs. Requests can reach only what its listing has found."""

    def __init__(self, path: Path) -> None:
        self.root = Path(os.path.realpath(path))
        if not self.root.is_dir():
            raise LogError(f"{path} is not a folder; give a run, or a folder that holds runs")
        self.title = self.root.name or "runs"
        self._listing = Listing(self.root)
        self._loaded: OrderedDict[str, _Loaded] = OrderedDict()
        # One reader at a time bounds the memory, and the CPU time taken from training. Work that
        # takes seconds has a lock of its own, so that a zoom never waits for it.
        self._lock = threading.RLock()
        self._slow_lock = threading.Lock()

    def overview(self, metrics: Sequence[str] = ()) -> dict[str, Any]:
        return self._listing.overview(metrics)

    def details(self, name: str) -> dict[str, Any]:
        return self._load(name).details.data

    def extras(self, name: str) -> dict[str, Any]:
        return self._extras(self._load(name)).data

    def curves(
        self, wanted: Sequence[tuple[str, str]], window: Window | None, whole: bool
    ) -> list[dict[str, Any]]:
        """Returns curves, each given as a run's name and a key, ``whole`` or else thinned alike."""
        curves = [self._curve(name, key) for name, key in wanted]
        limit = sys.maxsize if whole else screenful(len(curves))
        with self._lock:
            return aligned(curves, limit, window)

    def attachment(self, name: str, key: str, focus: Sequence[Window]) -> Content:
        if not (forms := self._extras(self._load(name)).attachments.get(key)):
            raise NotFound("the run has no such attachment")
        return next(forms(focus))

    def artifact(self, name: str, key: str) -> Path:
        loaded = self._load(name)
        if not (path := self._extras(loaded).files.get(key)):
            raise NotFound("the run has no such artifact")
        return stored(loaded.run.summary.dir, path)

    def report(
        self, view: str, names: Sequence[str], metrics: Sequence[str], focus: Mapping[str, Focus]
    ) -> bytes:
        """Returns an offline page that holds only these runs, and opens at a view."""
        self._listing.refresh()
        chosen = set(names)
        runs = {name: run.summary for name, run in self._listing.runs.items() if name in chosen}
        with self._slow_lock:
            return report_of(self.title, runs, view=view, metrics=metrics, focus=focus).html

    def _curve(self, name: str, key: str) -> tuple[Curve, Clock]:
        loaded = self._load(name)
        if not (curve := loaded.details.curves.get(key) or self._extras(loaded).curves.get(key)):
            raise NotFound("the run has no such curve")
        return curve, loaded.run.clock

    def _extras(self, loaded: _Loaded) -> Part:
        if loaded.extras is None:
            with self._slow_lock:
                loaded.extras = loaded.extras or loaded.run.extras(Limits())
        return loaded.extras

    def _load(self, name: str) -> _Loaded:
        if name not in self._listing.runs:
            self._listing.refresh()
        if not (listed := self._listing.runs.get(name)):
            raise NotFound("the folder has no such run")
        inside(self.root, str(listed.summary.dir.relative_to(self.root)))  # it may be a link by now
        with self._lock:
            loaded = self._loaded.pop(name, None)
            if loaded is None or loaded.version != listed.version:
                loaded = None  # frees the old points before the new ones are read
                run = RunData(listed.summary)
                loaded = _Loaded(run, listed.version, run.details(Limits()))
            self._loaded[name] = loaded
            while len(self._loaded) > 1 and (
                len(self._loaded) > _KEPT_RUNS
                or sum(each.run.points for each in self._loaded.values()) > _KEPT_POINTS
            ):
                self._loaded.popitem(last=False)
            return loaded
