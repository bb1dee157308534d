"""Tells apart the jobs of a script that runs several in turn, so that each has a run of its own."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import tracker
from tracker_integrations._adapters.request import Request

#: This is set during a job of Hydra's multirun, for the processes that it starts.
VARIABLE = "_TRACKER_JOB"
_TAG = "tracker.job"
_OVERRIDES = "hydra.overrides"
_PHASE = re.compile(r"(?<![a-z])(train|val|eval|test)(?:ing|id|idation|uation)?(?![a-z])")


class Job(NamedTuple):
    """What a run under ``--dir`` is known by when the script is run again."""

    #: It was the script's first run, its second, and so on.
    number: int
    name: str
    overrides: str | None

    def tags(self, in_dir: bool) -> dict[str, str | None]:
        label = f"{self.number} {self.name}".strip()
        return {_TAG: label if in_dir else None, _OVERRIDES: self.overrides}

    def may_have(self, record: tracker.Record) -> bool:
        return self.overrides in (None, record.tags.get(_OVERRIDES))

    def of_others(self, request: Request, records: Mapping[Path, tracker.Record]) -> set[Path]:
        """Returns the runs that fit this job less well than another one does."""
        labels = {
            folder: record.tags.get(_TAG, f"{self.number} {self.name}").partition(" ")
            for folder, record in records.items()
        }
        tests: list[Callable[[Path], bool]] = [
            lambda folder: not self.name or labels[folder][2] == self.name,
            lambda folder: not request.changes(records[folder]),
            lambda folder: labels[folder][0] == str(self.number),
        ]
        best = [folder for folder, record in records.items() if self.may_have(record)]
        for test in tests:
            best = list(filter(test, best)) or best
        return set(records).difference(best)


def is_part_of_job(folder: Path, others: Collection[Path]) -> bool:
    """Whether a writer's folder goes with those of earlier ones, as ``test`` does with ``train``."""
    if any(folder.is_relative_to(other) or other.is_relative_to(folder) for other in others):
        return True
    phases = _PHASE.findall(folder.name.lower())
    return bool(phases) and all(phases != _PHASE.findall(other.name.lower()) for other in others)
