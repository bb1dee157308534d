"""Keeps the cache under its bound, by dropping checkpoints and media that their URL has.

Every reader fetches those when it finds them missing, so dropping them loses nothing. Logs stay.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tracker._log.format import MEDIA_DIR
from tracker._log.liveness import is_open
from tracker._remote import layout
from tracker._remote.layout import CHECKPOINTS, NOTES
from tracker._remote.store import open_store
from tracker._shared.urls import Url, cache_folder, url_of
from tracker.errors import TrackerError, UsageError

_VARIABLE, _GIGABYTES = "TRACKER_CACHE_GB", 50.0
#: A reader may be about to open what it has just fetched.
_RECENT_SECONDS = 600.0


def bound() -> float:
    try:
        return float(os.environ.get(_VARIABLE) or _GIGABYTES) * 1e9
    except ValueError:
        raise UsageError(f"{_VARIABLE} is {os.environ[_VARIABLE]!r}; give a number") from None


def trim(in_use: Path) -> None:
    """Begins with the run that was used longest ago, and spares ``in_use`` and any that is open."""
    files: dict[Path, dict[str, os.stat_result]] = defaultdict(dict)
    for run_dir, path in _files():
        with suppress(OSError):
            files[run_dir][path] = (run_dir / path).lstat()
    excess = sum(each.st_size for own in files.values() for each in own.values()) - bound()
    used = {run: max((s.st_mtime for s in own.values()), default=0.0) for run, own in files.items()}
    for run_dir in sorted(used.keys() - {in_use}, key=used.__getitem__):
        if excess <= 0 or not (url := url_of(run_dir)):
            return
        is_read = url_of(run_dir, "fetched") and used[run_dir] > time.time() - _RECENT_SECONDS
        if is_read or (url_of(run_dir, "mirrored") and is_open(run_dir)):
            continue
        with suppress(TrackerError, OSError):
            for path, size in _whole_at(url, run_dir).items():
                if excess > 0 and path in files[run_dir] and files[run_dir][path].st_size == size:
                    (run_dir / path).unlink()
                    excess -= size


def _files() -> Iterator[tuple[Path, str]]:
    for tree in ("mirrored", "fetched"):
        for folder, names, _ in os.walk(cache_folder() / tree):
            if NOTES in names:
                names.clear()
                for inner, _, files in (
                    w for top in (CHECKPOINTS, MEDIA_DIR) for w in os.walk(f"{folder}/{top}")
                ):
                    yield from (
                        (Path(folder), os.path.relpath(f"{inner}/{n}", folder)) for n in files
                    )


def _whole_at(url: Url, run_dir: Path) -> dict[str, int]:
    """Asks the URL itself, since it may have been emptied, or given to another run."""
    store, noted = open_store(url), layout.noted_claim(run_dir)
    if not (noted and (claim := layout.current_claim(store)) and claim.follows(noted)):
        return {}
    there, found = store.sizes(CHECKPOINTS), store.sizes(MEDIA_DIR)
    for checkpoint in layout.stored_checkpoints(store, claim.attempt):
        files = layout.files_of(checkpoint)
        if all(there.get(layout.checkpoint_key(checkpoint, each)) == each.size for each in files):
            found |= {each.path: each.size for each in files}
    return found
