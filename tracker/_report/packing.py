"""Builds the self-contained report, and decides which runs have room in it."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from tracker._record.summary import Summary, summarise
from tracker._report.details import RunData
from tracker._report.document import document
from tracker._report.fitting import FittedRun, pack_together
from tracker._report.overview import overview, problem, readable
from tracker._report.parts import Focus
from tracker._report.plain import line, packed
from tracker._shared.text import printable
from tracker._view.discover import labels, require_runs
from tracker._view.groups import seed_groups
from tracker.errors import LogError, TrackerError

#: Each run may take this many bytes, however many runs there are.
_LEAST_BYTES = 200_000
_SHARED_BYTES = 4_400_000
_MOST_BYTES = 20_000_000
#: The page draws no more runs at once, and each takes memory while its group is packed.
_LARGEST_GROUP = 60
#: Runs are packed again only for this many times the room.
_WORTH_REPACKING = 1.25


@dataclass(frozen=True)
class Report:
    html: bytes
    runs: int
    #: What could not be read, and what was left out for size. The page says both too.
    problems: list[str]
    omissions: list[str]


class _Group:
    """Holds the seeds of one setting once they are packed, without their points."""

    def __init__(
        self, runs: Mapping[str, Summary], budget: int, focus: Mapping[str, Focus]
    ) -> None:
        self.runs = runs
        self.unread: list[dict[str, str]] = []
        fitted: dict[str, FittedRun] = {}
        for name, summary in runs.items():
            try:
                fitted[name] = FittedRun(RunData(summary), budget, focus.get(name, {}))
            except (TrackerError, OSError) as error:
                self.unread.append(problem(name, summary, str(error)))
        pack_together(list(fitted.values()))
        self.texts = {name: run.text for name, run in fitted.items()}
        self.size = sum(len(run.text) - run.allowance for run in fitted.values())
        self.crowded = any(run.crowded for run in fitted.values())
        parts = [(name, part) for name, run in fitted.items() for part in (run.details, run.extras)]
        self.omissions = [f"{name}: {text}" for name, part in parts for text in part.omissions]
        self.problems = [
            {"name": name, "message": text}
            for name, part in parts
            for text in part.data["problems"]
        ]


def build_report(
    paths: Sequence[Path], *, shared_bytes: int = _SHARED_BYTES, most_bytes: int = _MOST_BYTES
) -> Report:
    """Reports the runs at or under the paths. Raises ``LogError`` if none can be read."""
    unlisted: list[str] = []
    folders = require_runs(paths, unlisted.append)
    runs = dict(zip(map(printable, labels(folders)), map(summarise, folders), strict=True))
    title = Path(os.path.commonpath(folders)).name or "runs"
    return report_of(title, runs, unlisted, shared_bytes=shared_bytes, most_bytes=most_bytes)


def report_of(
    title: str,
    runs: Mapping[str, Summary],
    unlisted: Sequence[str] = (),
    *,
    view: str = "",
    metrics: Sequence[str] = (),
    focus: Mapping[str, Focus] = MappingProxyType({}),
    shared_bytes: int = _SHARED_BYTES,
    most_bytes: int = _MOST_BYTES,
) -> Report:
    """Makes a page that opens at ``view``, which needs the ``metrics`` and each run's ``focus``.

    The runs share ``shared_bytes`` equally, and those with no room for an attachment share what
    the others leave. Once the newer ones have taken ``most_bytes``, the rest get
    only their rows in the table.
    """
    problems = [{"name": "", "message": line(text, 600)} for text in unlisted]
    chosen = readable(runs)
    budget = max(_LEAST_BYTES, shared_bytes // max(1, len(chosen)))
    groups: list[_Group] = []
    size = 0
    for names in _groups_by_priority(chosen):
        if size >= most_bytes:
            break
        groups.append(_Group({name: runs[name] for name in names}, budget, focus))
        size += groups[-1].size

    if crowded := [group for group in groups if group.crowded]:
        taken = size - sum(group.size for group in crowded)
        left = min(most_bytes, budget * len(chosen)) - taken
        larger = min(shared_bytes, left // sum(len(group.runs) for group in crowded))
        if larger >= _WORTH_REPACKING * budget:
            groups = [
                _Group(group.runs, larger, focus) if group.crowded else group for group in groups
            ]

    texts = {name: text for group in groups for name, text in group.texts.items()}
    problems += [each for group in groups for each in group.unread]
    omissions = [each for group in groups for each in group.omissions]
    inner = [each for group in groups for each in group.problems]
    table = overview(runs, problems, texts, metrics)
    worded = [f"{p['name']}: {p['message']}".removeprefix(": ") for p in table["problems"] + inner]
    if not texts:
        raise LogError(
            f"nothing to report ({'; '.join(worded[:3])}); "
            "give a folder made by tracker.start, or one that holds such folders"
        )
    data = {"overview": packed(table), "packed": list(texts.items()), "written": time.time()}
    html = document(title, data, view)
    return Report(html, len(table["runs"]), worded, table["omissions"] + omissions)


def _groups_by_priority(runs: Mapping[str, Summary]) -> Iterator[list[str]]:
    names = sorted(runs, key=lambda name: -(runs[name].started or 0))
    places = {name: index for index, name in enumerate(names)}
    groups = [sorted(places[name] for name in group.runs) for group in seed_groups(runs)]
    grouped = {index for group in groups for index in group}
    for group in sorted(groups + [[i] for i in range(len(names)) if i not in grouped]):
        for start in range(0, len(group), _LARGEST_GROUP):
            yield [names[index] for index in group[start : start + _LARGEST_GROUP]]
