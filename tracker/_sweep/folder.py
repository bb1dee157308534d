"""A sweep's folder: the runs of each trial, how often it was killed, and whether there is room."""

import errno
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import tracker
from tracker.errors import LogError, TrackerError
from tracker.events import End

#: The last is how torch.save reports a write that failed.
_NO_ROOM = (*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "] . unexpected pos")


def runs_of(folder: Path, number: int) -> list[Path]:
    return [*folder.glob(str(number)), *folder.glob(f"{number}-seed-*")]


def set_aside(folder: Path, paths: Iterable[Path]) -> Path:
    """Moves what no longer belongs to the study to where no reader of runs looks."""
    aside = folder / ".replaced" / os.urandom(4).hex()
    for path in filter(Path.exists, paths):
        aside.mkdir(parents=True, exist_ok=True)
        path.rename(aside / path.name)
    return aside


@contextmanager
def counting_kills(folder: Path, number: int) -> Iterator[int]:
    """Yields how many workers in a row have died in this trial without getting it any further.

    The count is a file that an orderly end deletes, which works even on a full disk.
    """
    path, reached, kills = folder / ".locks" / f"{number}.kills", 0, 0
    for run_dir in runs_of(folder, number):
        with suppress(LogError):
            record = tracker.load(run_dir)
            reached += record.step + (record.status == "finished")
    with suppress(OSError, ValueError):
        furthest, earlier = json.loads(path.read_text())
        kills, reached = 1 if reached > furthest else earlier + 1, max(reached, furthest)
    path.write_text(json.dumps([reached, kills]))
    try:
        yield kills
    finally:
        path.unlink(missing_ok=True)


def full_disk(folder: Path) -> TrackerError:
    return TrackerError(
        f"the sweep in {folder} has stopped because a disk is full, and no trial counts as failed "
        "for that; make room and run it again"
    )


def tells_of_full_disk(text: str) -> bool:
    return any(words in text for words in _NO_ROOM)


def require_room(run_dir: Path, output: str) -> None:
    """Raises if a full disk is why this run has no result. ``output`` is the end of what it said."""
    folder, is_full = run_dir.parent, tells_of_full_disk(output)
    with suppress(LogError):
        record = tracker.load(run_dir)
        ends = [each for each in record.events() if isinstance(each, End)]
        if record.status == "finished" and ends[-1].lost:  # its result is among what was lost
            set_aside(folder, [run_dir])
            is_full = True
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(2**16))
    except OSError as error:
        is_full = is_full or tells_of_full_disk(str(error))
    if is_full:
        raise full_disk(folder)
