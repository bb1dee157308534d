"""Deletes one run that has ended, and nothing else."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from tracker._delivery.copying import UNFINISHED
from tracker._log.liveness import RunLock, is_open
from tracker._log.readable import readable_history
from tracker._record.finding import is_run, runs_under, subfolders
from tracker._remote import fetching, layout
from tracker._remote.store import Store, in_parallel, open_store
from tracker._shared.files import PARTIAL
from tracker._shared.text import warn
from tracker._shared.urls import Url, url_of
from tracker.errors import LogError, UsageError

_NO_RUN = "is not a run, so it is left alone; give each run itself, as in runs/*"


def size_to_remove(run: Path) -> int:
    """Returns the bytes that would go, or raises if the run may not. A URL comes as its folder."""
    if url := url_of(run, "mirrored"):
        return sum(_checked_objects(open_store(url)).values())
    if run.is_symlink():
        raise UsageError(f"{run} is a link, and links are not followed; give the run's own folder")
    if not is_run(str(run)) or not readable_history(run).starts:
        raise UsageError(f"{run} {_NO_RUN}")
    if is_open(run):
        raise _running(run)
    if Path.cwd().is_relative_to(run.resolve()):
        raise UsageError(f"{run} holds the working folder; leave it first")
    if inner := next((r for each in subfolders(str(run)) for r in runs_under(each, warn)), None):
        raise _holding(run, inner)
    return sum(os.lstat(Path(top, n)).st_size for top, _, names in os.walk(run) for n in names)


def remove_run(run: Path) -> None:
    size_to_remove(run)  # the user may have taken long to answer
    if not (url := url_of(run, "mirrored")):
        _remove_folder(run.resolve())
        return
    if url.scheme == "file":
        _remove_folder(Path("/", url.path))
    else:
        store = open_store(url)
        keys = list(_checked_objects(store))
        # The claims go last, so that a removal that is cut short can be repeated.
        claims = [key for key in keys if key.startswith(f"{layout.CLAIMS}/") or key == UNFINISHED]
        in_parallel(lambda key: store.delete([key]), set(keys) - set(claims))
        store.delete(sorted(claims))
    for copy in url.folder(), url.folder("fetched"):
        fetching.remove(copy)


def _remove_folder(folder: Path) -> None:
    """Hides the run first, so that nobody sees or opens a part of it."""
    lock, hidden = RunLock(folder), folder.with_name(f".{os.urandom(8).hex()}{PARTIAL}")
    try:
        folder.rename(hidden)
        shutil.rmtree(hidden)  # which deletes a link, and not what it leads to
    except OSError as error:
        left = hidden if hidden.exists() else folder
        raise LogError(f"cannot remove all of {left}: {error}; check its permissions") from None
    finally:
        lock.release()


def _checked_objects(store: Store) -> dict[str, int]:
    url, claim = store.url, layout.current_claim(store)
    if url.scheme == "file" and os.path.islink(f"/{url.path}"):
        raise UsageError(f"{url} is a link, and links are not followed; give the run's own folder")
    if not claim and store.read(UNFINISHED) is None:
        raise UsageError(f"{url} {_NO_RUN}")
    if is_open(url.folder()) or (claim and layout.last_sign_of_life(store, claim.attempt)):
        raise _running(url)
    objects = store.sizes("")
    if inner := next(_runs_among(objects), None):
        raise _holding(url, url.below(inner))
    return objects


def _runs_among(keys: dict[str, int]) -> Iterator[str]:
    for key in keys:
        place, found, name = key.rpartition(f"/{layout.CLAIMS}/")
        if found and name.removesuffix(".json").isdecimal():
            yield place


def _running(run: Path | Url) -> UsageError:
    return UsageError(f"{run} is running; end it first, as with `tracker stop`")


def _holding(run: Path | Url, inner: str | Url) -> UsageError:
    return UsageError(f"{run} holds another run, {inner}; move or remove that first")
