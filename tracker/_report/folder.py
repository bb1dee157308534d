"""The live runs under the folder that ``tracker ui`` serves."""

import os
import threading
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracker._record.summary import Summary, summarise
from tracker._remote.views import Refresher
from tracker._report.curves import curve_data
from tracker._report.details import Details, Limits, RunData
from tracker._report.overview import overview, version
from tracker._report.pictures import picture
from tracker._report.plain import line
from tracker._shared.files import inside
from tracker._shared.text import printable
from tracker._view.discover import find_runs
from tracker.errors import LogError

_POINTS = 1600
_PICTURE_SIDE = 2048
_KEPT_RUNS = 100
_KEPT_POINTS = 30_000_000


class NotFound(Exception):
    """A request names a run, curve or image that the folder does not have."""


@dataclass(frozen=True)
class _Loaded:
    run: RunData
    details: Details
    version: str
    points: int


class Folder:
    """Owns the list of runs and a cache of loaded ones. Requests can reach only what it has listed."""

    def __init__(self, path: Path) -> None:
        self.root = Path(os.path.realpath(path))
        if not self.root.is_dir():
            raise LogError(f"{path} is not a folder; give a run, or a folder that holds runs")
        self._refresher = Refresher(self.root)
        self._runs: dict[str, Summary] = {}
        self._versions: dict[str, str] = {}
        self._loaded: OrderedDict[str, _Loaded] = OrderedDict()
        # Allowing one reader at a time bounds the memory, and the CPU time taken from training.
        self._lock = threading.RLock()

    def overview(self) -> dict[str, Any]:
        with self._lock:
            unlisted = [] if self._refresher.refresh() else [self._refresher.problem]
            folders = find_runs([self.root], unlisted.append)
            self._runs = {self._name(folder): summarise(folder) for folder in folders}
            self._versions = {name: version(summary) for name, summary in self._runs.items()}
            return overview(self._runs, [{"name": "", "message": line(m, 600)} for m in unlisted])

    def details(self, name: str) -> dict[str, Any]:
        return self._load(name).details.data

    def curve(self, name: str, key: str, window: tuple[int, int] | None) -> dict[str, Any]:
        with self._lock:
            loaded = self._load(name)
            if key not in loaded.details.curves:
                raise NotFound("the run has no such curve")
            return curve_data(loaded.details.curves[key], loaded.run.clock, _POINTS, window)

    def image(self, name: str, path: str) -> tuple[str, bytes]:
        with self._lock:
            loaded = self._load(name)
            galleries = loaded.details.data["images"]
            if not any(frame["path"] == path for each in galleries for frame in each["frames"]):
                raise NotFound("the run has no such image")
            return picture(loaded.run.summary.dir, path, _PICTURE_SIDE)

    def _name(self, folder: Path) -> str:
        return printable(folder.name if folder == self.root else str(folder.relative_to(self.root)))

    def _load(self, name: str) -> _Loaded:
        with self._lock:
            if name not in self._runs:
                self.overview()
            if name not in self._runs:
                raise NotFound("the folder has no such run")
            summary = self._runs[name]
            inside(self.root, str(summary.dir.relative_to(self.root)))  # it may be a link by now
            loaded = self._loaded.pop(name, None)
            if loaded is None or loaded.version != self._versions[name]:
                loaded = None  # frees the old points before the new ones are read
                run = RunData(summary)
                loaded = _Loaded(run, run.details(Limits()), self._versions[name], run.points)
            self._loaded[name] = loaded
            while len(self._loaded) > 1 and (
                len(self._loaded) > _KEPT_RUNS
                or sum(each.points for each in self._loaded.values()) > _KEPT_POINTS
            ):
                self._loaded.popitem(last=False)
            return loaded
