"""Letting ``checkpoints`` be a link to a larger disk, without trusting the links of a stranger's run.

A link is followed only if its target has a file that points back at the run. Whoever made a run
folder cannot put that file outside it, so only ``tracker.start`` on this machine can have done so.
"""

import os
from contextlib import suppress
from pathlib import Path

from tracker._checkpoints.index import parse
from tracker._checkpoints.storage import FOLDER
from tracker._log.history import History
from tracker._shared.files import BACK_LINK, points_back, read_small, write_atomically
from tracker.errors import LogError
from tracker.events import Checkpoint


def adopt_linked_folder(run_dir: Path) -> None:
    """Marks the link's target as this run's, if it is empty or has only this run's checkpoints."""
    link = run_dir / FOLDER
    if not link.is_symlink() or points_back(link):
        return
    with suppress(OSError, ValueError, LogError):
        if not os.listdir(link) or _has_own_checkpoints(run_dir):
            write_atomically(link / BACK_LINK, os.fsencode(run_dir.resolve()), durable=True)
            return
    raise LogError(
        f"{link} is a link to {os.readlink(link)}, which is not an empty folder and does not hold "
        "this run's checkpoints; give each run a folder of its own to link to"
    )


def _has_own_checkpoints(run_dir: Path) -> bool:
    owner = run_dir / FOLDER / BACK_LINK
    if owner.exists() and Path(os.fsdecode(read_small(owner)), FOLDER).exists():
        return False  # this run is a copy of one that still uses the folder
    events = History(run_dir).events(metrics=False)
    own = {event.sha256 for event in events if isinstance(event, Checkpoint)}
    return any(each.sha256 in own for each in parse(run_dir / FOLDER / "index.json"))
