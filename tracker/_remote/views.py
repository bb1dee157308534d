"""Readers' copies of the runs at or under a URL. They hold the log, the index and the status."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from tracker._log.liveness import copy_heartbeat
from tracker._remote import fetching, layout
from tracker._remote.store import NoBucket, Store, StoreError, in_parallel, open_store
from tracker._shared.files import FileLock, run_path
from tracker._shared.urls import Url, parse_url, url_of
from tracker.errors import LogError

_REFRESH_SECONDS = 2.0
_LOCK_SECONDS = 600.0


def local_run(given: str | os.PathLike[str]) -> Path:
    """Returns the folder to read one run from. For a URL, that is a fresh copy."""
    if not (url := parse_url(given)):
        return run_path(given)
    if not fetch_view(url):
        raise no_run(url)
    return url.folder("fetched")


def runs_at(url: Url) -> list[Url]:
    """Returns the places at or under the URL where an attempt has made a claim."""
    found, level = [], [url]
    while level:
        listed = dict(zip(level, in_parallel(_folders_in, level), strict=True))
        found += [each for each, names in listed.items() if layout.CLAIMS in names]
        others = {each: names for each, names in listed.items() if layout.CLAIMS not in names}
        level = [each.below(name) for each, names in others.items() for name in names]
    return found


def local_runs(url: Url) -> Path:
    """Copies every run at or under the URL, and returns the folder that holds the copies."""
    runs = runs_at(url)
    fetched = zip(runs, in_parallel(fetch_view, runs), strict=True)
    found = {each.folder("fetched") for each, is_run in fetched if is_run}
    for folder, names, _ in os.walk(url.folder("fetched")):
        if layout.NOTES in names:
            names.clear()
            if Path(folder) not in found:  # it was deleted at the URL
                fetching.remove(Path(folder))
    if not found:
        raise no_run(url)
    return url.folder("fetched")


class Refresher:
    """Keeps copies up to date for a command that follows them, and leaves any other folder alone.

    It owns the time of the next fetch, and the failure of the last.
    """

    def __init__(self, folder: Path) -> None:
        #: Why the last fetch failed, or an empty string.
        self.problem = ""
        self._url = url_of(folder, "fetched")
        self._due = time.monotonic() + _REFRESH_SECONDS

    def refresh(self, on_outage: Callable[[str], None] = lambda problem: None) -> bool:
        """Returns False while the store is out of reach. ``on_outage`` hears once of each outage."""
        if self._url and time.monotonic() >= self._due:
            try:
                local_runs(self._url)
                self.problem = ""
            except StoreError as error:
                if not self.problem:
                    on_outage(str(error))
                self.problem = str(error)
            self._due = time.monotonic() + _REFRESH_SECONDS
        return not self.problem


def _folders_in(url: Url) -> list[str]:
    try:
        return [name for name, is_folder in open_store(url).children().items() if is_folder]
    except NoBucket:
        return []


def no_run(url: Url) -> LogError:
    return LogError(f"{url} is not a run and holds none; check the path and the bucket's name")


def fetch_view(url: Url) -> bool:
    """Returns whether the URL holds a run."""
    store, folder = open_store(url), url.folder("fetched")
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    if not lock.acquire(_LOCK_SECONDS):
        raise StoreError(f"another process is still fetching {url}; stop it, or try again later")
    try:
        return _fetch(store, folder)
    except NoBucket:
        return False
    finally:
        lock.release()


def _fetch(store: Store, folder: Path) -> bool:
    if not (claim := layout.current_claim(store)):
        layout.segments(store)  # which says so if a plain run folder is there
        return False
    # The log comes last, or a run that ends meanwhile would seem killed.
    beat = layout.last_sign_of_life(store, claim.attempt)
    checkpoints = layout.stored_checkpoints(store, claim.attempt)
    earlier = layout.noted_claim(folder)
    if earlier and not claim.follows(earlier):
        fetching.remove(folder)
    if earlier != claim:
        layout.note_claim(folder, claim, own=False)
    fetching.fetch_log(store, folder, claim)
    fetching.adopt_index(folder, checkpoints)
    copy_heartbeat(folder, beat)
    return True
