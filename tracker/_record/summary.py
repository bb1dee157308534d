"""The summary of a run that tables of runs show. It is cached until the log changes."""

import os
import re
import stat
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from tracker._log.digest import Digest, Stat, digest_events
from tracker._log.format import ATTEMPT_FILE, LOG_DIR
from tracker._log.history import History
from tracker._log.liveness import DIED, is_open
from tracker._log.metadata import RunMetadata
from tracker._log.readable import readable_history
from tracker._log.stamps import Stamp, checksum, settled_stamp, stamp_of
from tracker._shared.direction import is_validation, validation_goals
from tracker._shared.files import inside, write_atomically
from tracker._shared.text import encodable
from tracker.errors import TrackerError
from tracker.events import Goal, Mode, Model, Parent, Status

_NOWHERE = Path()
_CACHE_DIR, _CACHE_FILE = ".cache", "summary.json"
#: Raise it when a summary's fields or their meaning change.
VERSION = 6
WITHOUT_PLACE = {"summary": {"dir", "name"}}
_MOST_CACHE_BYTES = 2**26
#: A log file up to this size is also known by its checksum, which a copy of the folder keeps.
_SMALL_BYTES = 2**19
#: A log up to this size takes less time to read than NumPy takes to import.
_SHORT_BYTES = 2**18
#: The goals to assume, in order of preference. ``train_loss`` comes late because in a run imported
#: from Transformers it is a single closing mean.
_USUAL_GOALS = (
    *("valid/loss", "val/loss", "eval/loss", "validation/loss"),
    *("valid_loss", "val_loss", "eval_loss", "validation_loss", "val_loss_epoch"),
    *("train/loss", "loss", "train_loss", "train_loss_epoch"),
)
#: The goal of a sweep's trial whose function returned a number, which a tag holds with its mode.
OBJECTIVE = "objective"
#: The series that give a per-step value over all ranks. They repeat a metric, so they are no goal.
OVER_RANKS = re.compile(r"ranks/.+/(mean|min|max)", re.DOTALL)

State = Status | Literal["forked", "rewound"]


class Target(Model):
    """The metric that ranks runs, and which way is better."""

    name: str
    mode: Mode = "min"

    @property
    def precedence(self) -> tuple[int, str, Mode]:
        """Orders runs with different goals: an objective's value, explicit goals, the usual losses."""
        usual = _USUAL_GOALS.index(self.name) if self.name in _USUAL_GOALS else -1
        return -2 if self.name == OBJECTIVE else usual, self.name, self.mode


class BestValue(Model):
    """The goal's best value, whether or not a checkpoint was saved there."""

    name: str
    mode: Mode
    value: float
    step: int


class Summary(Model):
    #: A stored summary has neither this nor a name, since the folder may move.
    dir: Path = Field(default_factory=lambda: _NOWHERE)
    #: The folder's name. ``discover.labels`` tells runs of the same name apart.
    name: str = ""
    id: str = ""
    #: None if the run cannot be read at all: ``problems`` says why.
    status: Status | None = None
    #: What people are shown: the status, unless the run has not trained since a fork or a rewind.
    state: State | None = None
    #: Why the run ended.
    reason: str = ""
    #: Seconds since the Unix epoch: the first start, and the latest event.
    started: float | None = None
    updated: float | None = None
    #: Time spent in attempts, without the gaps between them.
    seconds: float = 0.0
    step: int = 0
    epoch: int = 0
    attempts: int = 0
    #: Why the latest resume that was not exact differs from an uninterrupted run.
    inexact_resume: str = ""
    config: dict[str, Any] = Field(default_factory=dict)
    tags: dict[str, str] = Field(default_factory=dict)
    notes: list[str] = Field(default_factory=list)
    parent: Parent | None = None
    #: It is None until the run has logged that metric.
    goal: Target | None = None
    best: BestValue | None = None
    metrics: dict[str, Stat] = Field(default_factory=dict)
    #: Damaged lines, or what makes the whole run unreadable.
    problems: list[str] = Field(default_factory=list)

    def place(self, run_dir: Path) -> Self:
        """Completes a summary that has just been read. A copy would take a listing a tenth longer."""
        vars(self).update(dir=run_dir, name=encodable(run_dir.name))
        return self


class _FileState(Model):
    """Identifies the contents of a log file at the time when it was summarised."""

    size: int
    stamp: Stamp | None
    checksum: int | None

    @classmethod
    def of(cls, path: str) -> "_FileState":
        stamp, size = settled_stamp(path), os.lstat(path).st_size
        small = size <= _SMALL_BYTES
        return cls(size=size, stamp=stamp, checksum=checksum(path, 0, size) if small else None)

    def matches(self, path: str) -> bool:
        stamp = stamp_of(path)
        if stamp == self.stamp:
            return True
        comparable = self.checksum is not None and stamp[0] == self.size <= _SMALL_BYTES
        return comparable and checksum(path, 0, self.size) == self.checksum


class _CacheEntry(Model):
    version: int
    logs: dict[str, _FileState]
    #: Whether the log has an ``End``, so that the status does not depend on the lock.
    ended: bool
    summary: Summary


def summarise(run_dir: Path) -> Summary:
    """Summarises a run. Damage is listed in ``problems``, and is never raised or printed."""
    try:
        return _from_cache(run_dir) or _from_log(run_dir)
    except (TrackerError, OSError) as error:
        return Summary(dir=run_dir, name=encodable(run_dir.name), problems=[encodable(str(error))])


def leave_summary(run_dir: Path) -> None:
    """Caches the summary of a run that has just ended, if that needs no NumPy."""
    with suppress(Exception):
        if sum(map(os.path.getsize, _log_files(run_dir).values())) <= _SHORT_BYTES:
            _from_log(run_dir)


def goal_of(goal: Goal | None, names: Collection[str]) -> Target:
    """Returns the run's own goal, or else a validation score, or else its training loss."""
    names = [name for name in names if not OVER_RANKS.fullmatch(name)]
    goals = [goal] if goal else validation_goals(n for n in names if is_validation(n, clear=True))
    usual = [
        name
        for name in _USUAL_GOALS
        if name in names and (not goals or name in {g.name for g in goals})
    ]
    if not goals and validation_goals(names):
        return Target(
            name=_USUAL_GOALS[0]
        )  # which it lacks, so the training loss does not stand in
    if goals and (goal or not usual):
        return Target(name=goals[0].name, mode=goals[0].mode)
    return Target(name=next(iter(usual), _USUAL_GOALS[0]))


def summary_of(history: History, digest: Digest, alive: bool) -> Summary:
    metadata, metrics = digest.metadata, digest.metrics
    goal, best = goal_of(metadata.goal, metrics), None
    if (own := metrics.get(goal.name)) and own.min == own.min:
        value, at = (own.min, own.min_step) if goal.mode == "min" else (own.max, own.max_step)
        best = BestValue(name=goal.name, mode=goal.mode, value=value, step=at)
    if returned := _returned(metadata.tags, digest.step):
        goal, best = Target(name=returned.name, mode=returned.mode), returned
    spans = [max(0.0, digest.latest.get(n, 0.0) - each.time) for n, each in history.starts.items()]
    return Summary(
        dir=history.dir,
        name=encodable(history.dir.name),
        id=metadata.start.run_id if metadata.start else "",
        status=metadata.status(alive),
        state=_state(metadata, alive),
        reason=_reason(metadata, alive),
        started=metadata.started,
        updated=max(digest.latest.values(), default=0.0) or None,
        seconds=sum(spans),
        step=digest.step,
        epoch=digest.last_end.epoch if digest.last_end else 0,
        attempts=len(history.attempts) - len(history.edits),
        inexact_resume=metadata.inexact[1] if metadata.inexact else "",
        config=metadata.config,
        tags=metadata.tags,
        notes=metadata.notes,
        parent=metadata.parent,
        goal=goal if own or returned else None,
        best=best,
        metrics=metrics,
        problems=[encodable(message) for message in history.damage.messages],
    )


def _state(metadata: RunMetadata, alive: bool) -> State:
    start, end = metadata.start, metadata.end
    if start and end and end.status == "killed":
        if end.reason == f"forked at step {start.step}":
            return "forked"
        if end.reason == f"rewound to step {start.step}":
            return "rewound"
    return metadata.status(alive)


def _reason(metadata: RunMetadata, alive: bool) -> str:
    if failure := metadata.failure:
        return "; ".join(filter(None, [failure.message, failure.gave_up]))
    return metadata.end.reason if metadata.end else "" if alive else DIED


def _returned(tags: Mapping[str, str], step: int) -> BestValue | None:
    for mode in ("min", "max") if "trial" in tags else ():
        with suppress(KeyError, ValueError):
            value = float(tags[f"{OBJECTIVE}.{mode}"])
            return BestValue(name=OBJECTIVE, mode=mode, value=value, step=step)
    return None


def _from_log(run_dir: Path) -> Summary:
    alive = is_open(run_dir)
    history = readable_history(run_dir)
    logs = {each.path.name: _FileState.of(str(each.path)) for each in history.attempts.values()}
    if history.size <= _SHORT_BYTES:
        digest = digest_events(history)
    else:
        from tracker._log.columns import Columns

        digest = Columns(history).digest()
    summary = summary_of(history, digest, alive)
    unchanged = all(logs[each.path.name].size == each.size for each in history.attempts.values())
    # Problems name the folder, which may move: a damaged run is read again each time.
    if unchanged and summary.status != "running" and not summary.problems:
        ended = digest.metadata.end is not None
        cached = _CacheEntry(version=VERSION, logs=logs, ended=ended, summary=summary)
        with suppress(OSError, TrackerError):
            path = inside(run_dir, f"{_CACHE_DIR}/{_CACHE_FILE}")
            write_atomically(path, cached.model_dump_json(exclude=WITHOUT_PLACE).encode())
    return summary


# This path runs once for each run in a listing, so it keeps to plain strings and system calls.


def _from_cache(run_dir: Path) -> Summary | None:
    try:
        cached = _CacheEntry.model_validate_json(_read_cache(run_dir))
        if cached.version != VERSION or (not cached.ended and is_open(run_dir)):
            return None
        logs = _log_files(run_dir)
        if not logs or logs.keys() != cached.logs.keys():
            return None
        if not all(cached.logs[name].matches(path) for name, path in logs.items()):
            return None
    except (OSError, ValueError):
        return None
    return cached.summary.place(run_dir)


def _real_folder(run_dir: Path, name: str) -> str:
    folder = f"{run_dir}/{name}"
    if not stat.S_ISDIR(os.lstat(folder).st_mode):
        raise NotADirectoryError(folder)
    return folder


def _log_files(run_dir: Path) -> dict[str, str]:
    folder = _real_folder(run_dir, LOG_DIR)
    return {name: f"{folder}/{name}" for name in os.listdir(folder) if ATTEMPT_FILE.fullmatch(name)}


def _read_cache(run_dir: Path) -> bytes:
    path = f"{_real_folder(run_dir, _CACHE_DIR)}/{_CACHE_FILE}"
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:  # a pipe or a device has no size, and so gives nothing
        return os.read(descriptor, min(os.fstat(descriptor).st_size, _MOST_CACHE_BYTES))
    finally:
        os.close(descriptor)
