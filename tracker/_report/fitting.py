"""Fits runs to a size for the offline report: their attachments first, and then their curves."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from tracker._report.attachments import plural
from tracker._report.curves import aligned, screenful, span_of
from tracker._report.details import RunData
from tracker._report.files import DOWNLOAD, data_url, stored
from tracker._report.parts import JSON, Content, Focus, Limits, Part
from tracker._report.plain import line, packed
from tracker.errors import LogError

_TEXT_SHARE = 0.25
#: Attachments get what the curves leave, between these shares of the budget.
_ATTACHMENT_SHARES = (0.4, 0.7)
_MISSES = 5
#: An album's share is split between this many frames at most, so long albums keep some quality.
_FULL_FRAMES = 8
_FRAME_BYTES = 40
_LEAST_POINTS = 24
#: More points of a curve that cannot be whole would slow the page and show little more.
_MOST_THINNED = 200_000
#: About what a point takes once compressed and in base 64, at least and at most.
_POINT_BYTES = (4, 13)
_THINNED_POINT_BYTES = 24
_LARGEST_ARTIFACT = _LARGEST_IN_FOCUS = 1_000_000


class FittedRun:
    """Holds one run while it is being fitted to its budget."""

    def __init__(self, run: RunData, budget: int, focus: Focus) -> None:
        self.run, self.focus, self._budget = run, focus, budget
        self._limits = Limits()
        spare = 0.9 * budget - run.points * _POINT_BYTES[1]
        least, most = (share * budget for share in _ATTACHMENT_SHARES)
        self._attachments = _Attachments(run, int(min(most, max(least, spare))), focus)
        self._points = (budget - self._attachments.size) // _POINT_BYTES[0]
        self.text = ""
        self._describe()
        looked_at = sum(
            min(len(span_of(self.curves[key].points[0], window)), screenful(1))
            for key in focus.keys() & self.curves.keys()
            for window in focus[key]
        )
        #: What someone was looking at when they saved the page comes on top of the budget.
        self.allowance = looked_at * _THINNED_POINT_BYTES + self._attachments.allowance
        self._budget += self.allowance

    @property
    def crowded(self) -> bool:
        """Tells whether an attachment was left out for lack of room."""
        return self._attachments.crowded

    def _describe(self) -> None:
        while True:
            self.details, self.extras = (
                self.run.details(self._limits),
                self.run.extras(self._limits),
            )
            self.curves = self.details.curves | self.extras.curves
            self.families = self.details.families | self.extras.families
            self.each = _points_each([curve.count for curve in self.curves.values()], self._points)
            if self.each < _LEAST_POINTS and self._limits.metrics:
                self._limits = self._limits.fewer_curves()
                continue
            text = packed([self.details.data | {"metrics": []}, self.extras.data | {"albums": []}])
            if not self._limits.config_keys or len(text) <= self._budget * _TEXT_SHARE:
                self._attachments.fit(self.extras)
                return
            self._limits = self._limits.less_text()

    def pack(self, curves: dict[str, Any]) -> bool:
        """Sets ``text``, and tells whether it fits. If not, the run asks for fewer points."""
        parts = {"details": self.details.data, "extras": self.extras.data}
        self.text = packed(parts | {"curves": curves, "attachments": self._attachments.kept})
        if len(self.text) <= self._budget or not self._limits.metrics:
            return True
        asked = sum(min(curve.count, self.each) for curve in self.curves.values())
        fixed = self._attachments.size + self.allowance
        self._points = int(0.95 * asked * (self._budget - fixed) / (len(self.text) - fixed))
        self._describe()
        return False


def pack_together(runs: Sequence[FittedRun]) -> None:
    """Packs the seeds of one setting, so that thinned curves of one name keep the same steps."""
    while True:
        families: defaultdict[str, list[tuple[FittedRun, str]]] = defaultdict(list)
        for run in runs:
            for key, family in run.families.items():
                families[family].append((run, key))
        curves: dict[FittedRun, dict[str, Any]] = {run: {} for run in runs}
        for members in families.values():
            limit = min(run.each for run, _ in members)
            focus = {window for run, key in members for window in run.focus.get(key, ())}
            own = [(run.curves[key], run.run.clock) for run, key in members]
            for (run, key), curve in zip(members, aligned(own, limit, focus=[*focus]), strict=True):
                curves[run][key] = curve
        fitting = [run.pack(curves[run]) for run in runs]
        if all(fitting):
            return


def _points_each(counts: list[int], total: int) -> int:
    """Returns the most points that a curve may have, if short curves leave their share to long ones."""
    for done, count in enumerate(sorted(counts)):
        share = total // (len(counts) - done)
        if count > share:
            return min(share, _MOST_THINNED)
        total -= count
    return max([_LEAST_POINTS, *counts]) + total


class _Attachments:
    """Holds the attachments that fit: each album's last step, then its first, then those between."""

    def __init__(self, run: RunData, budget: int, focus: Focus) -> None:
        self.size = self.allowance = 0
        self.crowded = False
        self.kept: dict[str, Any] = {}
        self._budget = budget
        self._problems: dict[str, str] = {}
        part = run.extras(Limits())
        albums = part.data["albums"]
        misses: Counter[str] = Counter()
        for depth, album, key in _by_priority(albums, focus):
            if key in self.kept or key in self._problems or misses[album["kind"]] == _MISSES:
                continue
            forms = part.attachments[key](focus.get(key, ()))
            room = budget // len(albums) // min(len(album["frames"]), _FULL_FRAMES)
            if album["kind"] == "table":
                # A table that is cut says little, so only the last one ever is.
                forms, room = forms if depth == 0 else islice(forms, 1), (budget - self.size) // 2
            try:
                if key in focus:
                    self.kept[key], size, _ = _form_within(forms, _LARGEST_IN_FOCUS)
                    self.allowance += size
                    continue
                value, size, is_whole = _form_within(forms, min(room, budget - self.size))
            except LogError as error:
                self._problems[key] = line(str(error).replace(str(run.summary.dir), "the run"))
                continue
            misses[album["kind"]] += not self._keep(key, value, size)
            self.crowded |= misses[album["kind"]] > 0 or (album["kind"] == "table" and not is_whole)
        for artifact in part.data["artifacts"]:
            if artifact["size"] <= min(_LARGEST_ARTIFACT, budget - self.size):
                path = part.files[artifact["id"]]
                with suppress(LogError, OSError), stored(run.summary.dir, path).open("rb") as file:
                    if len(data := file.read(artifact["size"] + 1)) == artifact["size"]:
                        url = data_url(Content(DOWNLOAD, data))
                        self._keep(artifact["id"], url, len(url) + _FRAME_BYTES)

    def _keep(self, key: str, value: Any, size: int) -> bool:
        if key not in self.kept and self.size + size <= self._budget:
            self.kept[key] = value
            self.size += size
        return key in self.kept

    def fit(self, part: Part) -> None:
        """Removes the frames that did not fit from ``part``, and says so there."""
        readable: Counter[str] = Counter()
        shown: Counter[str] = Counter()
        for album in part.data["albums"]:
            readable[album["kind"]] += sum(f["id"] not in self._problems for f in album["frames"])
            album["frames"] = [frame for frame in album["frames"] if frame["id"] in self.kept]
            shown[album["kind"]] += len(album["frames"])
        part.data["albums"] = [album for album in part.data["albums"] if album["frames"]]
        for artifact in part.data["artifacts"]:
            artifact["id"] *= artifact["id"] in self.kept
        for kind, total in readable.items():
            part.count(shown[kind], total, plural(kind))
        part.data["problems"] += list(self._problems.values())[:3]


def _form_within(forms: Iterator[Content], room: int) -> tuple[Any, int, bool]:
    """Returns the fullest form within ``room`` bytes or the smallest, its size, and if it is whole."""
    tried = 0
    for content in forms:
        tried += 1
        if content.media_type == JSON:
            value = json.loads(content.data)
            size = len(packed(value)) + _FRAME_BYTES
        else:
            value = data_url(content)
            size = len(value) + _FRAME_BYTES
        if size <= room:
            break
    return value, size, tried == 1


def _by_priority(
    albums: list[dict[str, Any]], focus: Focus
) -> list[tuple[float, dict[str, Any], str]]:
    ranked = []
    for album in albums:
        steps = sorted({frame["step"] for frame in album["frames"]}, reverse=True)
        # Counted back from the last step, a place with more trailing zero bits halves a wider gap.
        depth = {step: len(steps) / (i & -i) for i, step in enumerate(steps) if i}
        depth |= {steps[-1]: 0.5, steps[0]: 0}
        for frame in album["frames"]:
            ranked.append((0 if frame["id"] in focus else depth[frame["step"]], album, frame["id"]))
    return sorted(ranked, key=lambda each: (each[2] not in focus, each[0]))
