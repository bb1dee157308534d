"""Builds the self-contained report, and fits each run's details, curves and pictures to a size."""

import base64
import gzip
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracker._record.summary import summarise
from tracker._report.curves import curve_data
from tracker._report.details import Details, Limits, RunData
from tracker._report.document import document
from tracker._report.overview import MOST_ROWS, newest, overview, problem
from tracker._report.pictures import picture
from tracker._report.plain import line, to_json
from tracker._shared.text import printable
from tracker._view.discover import labels, require_runs
from tracker.errors import LogError, TrackerError

#: Each run may take this many bytes, however many runs there are.
_LEAST_BYTES = 200_000
_TEXT_SHARE = 0.25
_PICTURE_SHARE = 0.4
_PICTURE_SIDE = 640
_PICTURE_MISSES = 5
_MOST_POINTS = 2000
_LEAST_POINTS = 48
#: About what a point of a noisy, thinned curve takes, once compressed and in base 64.
_POINT_BYTES = 24


@dataclass(frozen=True)
class Report:
    html: bytes
    runs: int
    #: What could not be read, and what was left out for size. The page says both too.
    problems: list[str]
    omissions: list[str]


def build_report(
    paths: Sequence[Path], *, shared_bytes: int = 4_400_000, most_bytes: int = 20_000_000
) -> Report:
    """Reports the runs at or under the paths. Raises ``LogError`` if none can be read.

    The runs share ``shared_bytes`` equally. Once the newer runs have taken ``most_bytes``, the older
    ones get only their rows in the table.
    """
    unlisted: list[str] = []
    folders = require_runs(paths, unlisted.append)
    problems = [{"name": "", "message": line(text, 600)} for text in unlisted]
    runs = dict(zip(map(printable, labels(folders)), map(summarise, folders), strict=True))

    chosen = newest(runs, MOST_ROWS)
    budget = max(_LEAST_BYTES, shared_bytes // max(1, len(chosen)))
    packed: dict[str, str] = {}
    omissions: list[str] = []
    inner: list[dict[str, str]] = []
    size = 0
    for name, summary in sorted(chosen.items(), key=lambda run: -(run[1].started or 0)):
        if size >= most_bytes:
            break
        try:
            packed[name], details = _pack(RunData(summary), budget)
        except (TrackerError, OSError) as error:
            problems.append(problem(name, summary, str(error)))
        else:
            size += len(packed[name])
            omissions += [f"{name}: {text}" for text in details.omissions]
            inner += [{"name": name, "message": text} for text in details.data["problems"]]

    table = overview(runs, problems, packed)
    worded = [f"{p['name']}: {p['message']}".removeprefix(": ") for p in table["problems"] + inner]
    if not packed:
        raise LogError(
            f"nothing to report ({'; '.join(worded[:3])}); "
            "give a folder made by tracker.start, or one that holds such folders"
        )
    title = Path(os.path.commonpath(folders)).name or "runs"
    html = document(title, {"overview": table, "packed": packed, "written": time.time()})
    return Report(html, len(table["runs"]), worded, table["omissions"] + omissions)


def _pack(run: RunData, budget: int) -> tuple[str, Details]:
    """Fits a run to the budget, first with fewer points for each curve and then with fewer curves."""
    limits = Limits()
    pictures = _Pictures(run, int(budget * _PICTURE_SHARE))
    points = (budget - pictures.size) // _POINT_BYTES
    while True:
        details = run.details(limits)
        each = _points_each([curve.count for curve in details.curves.values()], points)
        if each < _LEAST_POINTS:
            limits = limits.fewer_curves()
            continue
        images = pictures.fit(details)
        if limits.config_keys and len(_packed(details.data)) > budget * _TEXT_SHARE:
            limits = limits.less_text()
            continue
        curves = {key: curve_data(curve, run.clock, each) for key, curve in details.curves.items()}
        packed = _packed({"details": details.data, "curves": curves, "images": images})
        if len(packed) <= budget or not points:
            return packed, details
        points = points * 3 // 4


def _packed(data: object) -> str:
    return base64.b64encode(gzip.compress(to_json(data), compresslevel=6, mtime=0)).decode()


def _points_each(counts: list[int], total: int) -> int:
    """Returns the most points that a curve may have, if short curves leave their share to long ones."""
    for done, count in enumerate(sorted(counts)):
        share = total // (len(counts) - done)
        if count > share:
            return min(share, _MOST_POINTS)
        total -= count
    return _MOST_POINTS


class _Pictures:
    """Holds the encoded pictures that fit: each name's last step, then its first, then those between."""

    def __init__(self, run: RunData, budget: int) -> None:
        self.size = 0
        self._urls: dict[str, str] = {}
        self._problems: dict[str, str] = {}
        misses = 0
        for path in _by_priority(run.details(Limits()).data["images"]):
            if path in self._urls or path in self._problems:
                continue
            try:
                kind, data = picture(run.summary.dir, path, _PICTURE_SIDE)
            except LogError as error:
                self._problems[path] = line(str(error).replace(str(run.summary.dir), "the run"))
                continue
            url = f"data:{kind};base64,{base64.b64encode(data).decode()}"
            if self.size + len(url) + 2 * len(path) <= budget:
                self._urls[path] = url
                self.size += len(url) + 2 * len(path)
            elif (misses := misses + 1) == _PICTURE_MISSES:
                break

    def fit(self, details: Details) -> dict[str, str]:
        """Removes the pictures that did not fit from ``details``, and returns the others' URLs."""
        galleries = details.data["images"]
        readable = sum(f["path"] not in self._problems for g in galleries for f in g["frames"])
        for gallery in galleries:
            gallery["frames"] = [f for f in gallery["frames"] if f["path"] in self._urls]
        details.data["images"] = [gallery for gallery in galleries if gallery["frames"]]
        paths = [frame["path"] for gallery in galleries for frame in gallery["frames"]]
        details.count(len(paths), readable, "images")
        details.data["problems"] += list(self._problems.values())[:3]
        return {path: self._urls[path] for path in paths}


def _by_priority(galleries: list[dict[str, Any]]) -> Iterator[str]:
    ranked = []
    for gallery in galleries:
        steps = sorted({frame["step"] for frame in gallery["frames"]}, reverse=True)
        # Counted back from the last step, a place with more trailing zero bits halves a wider gap.
        depth = {step: len(steps) / (i & -i) for i, step in enumerate(steps) if i}
        depth |= {steps[-1]: 0.5, steps[0]: 0}
        ranked += [(depth[frame["step"]], frame["path"]) for frame in gallery["frames"]]
    return (path for _, path in sorted(ranked, key=lambda pair: pair[0]))
