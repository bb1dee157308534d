"""Copies a run to a folder or a URL.

The copy is put together in a hidden draft, which a repeat goes on with. It becomes a run only
when it is whole.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tracker._checkpoints import index, storage
from tracker._delivery.takeover import publish, writable_folder
from tracker._log.format import LOG_DIR, MEDIA_DIR
from tracker._log.history import History
from tracker._log.liveness import is_open
from tracker._log.reader import attempt_files, attempt_numbers
from tracker._remote import fetching, layout
from tracker._remote.store import StoreError, in_parallel, open_store
from tracker._remote.views import fetch_view
from tracker._shared.files import PARTIAL, FileLock, inside, points_back, replacing
from tracker._shared.text import warn
from tracker._shared.urls import Url, location_of, url_of
from tracker.errors import CheckpointError, LogError, UsageError

#: While a copy to a URL is unfinished, this object has the digest of the log that is being copied.
UNFINISHED = "copying"


def copy_run(source: Path, destination: str | os.PathLike[str]) -> bool:
    """Returns False if the copy is there already. For a URL, ``source`` is a reader's copy."""
    source, target = source.resolve(), writable_folder(destination)
    history, url = History(source), url_of(target)
    if is_open(source):
        raise UsageError(f"{location_of(source)} is running; copy it once it has ended, or fork it")
    if target.is_relative_to(source):
        raise UsageError(f"{target} is inside the run; give a place outside it")
    digest = _digest(source)
    if _is_there(target, digest):
        return False
    draft = target.with_name(f".{target.name}.copy{PARTIAL}")
    lock = FileLock(draft / ".lock")
    try:
        if not lock.acquire():
            raise UsageError(f"another process is copying to {location_of(target)}; wait for it")
        _fill(draft, history, url is not None)
        if is_open(source) or _digest(draft) != digest:
            raise LogError(f"{source} was opened while it was copied; repeat once it has ended")
        if url:
            _send(draft, url, digest)
            shutil.rmtree(draft)
        else:
            draft.rename(target)  # which fails if anything has appeared there
    except StoreError:
        raise
    except OSError as error:
        raise LogError(
            f"cannot copy to {location_of(target)}: {error}; repeat the command to go on"
        ) from None
    finally:
        lock.release()
    return True


def _digest(run_dir: Path) -> bytes:
    """Identifies a run by its log. A URL holds no unfinished line."""
    digest = hashlib.sha256()
    for path in attempt_files(run_dir).values():
        left = fetching.whole_lines(path)
        with path.open("rb") as file:
            while piece := file.read(min(left, 2**20)):
                digest.update(piece)
                left -= len(piece)
    return digest.hexdigest().encode()


def _is_there(target: Path, digest: bytes) -> bool:
    """Raises if the place holds anything but this very run."""
    if url := url_of(target):
        store, target = open_store(url), url.folder("fetched")
        is_run = fetch_view(url)
        is_free = not is_run and (not store.children() or store.read(UNFINISHED) == digest)
    else:
        is_run = bool(attempt_numbers(target))
        is_free = not target.exists() or (target.is_dir() and not os.listdir(target))
    if is_free or (is_run and _digest(target) == digest):
        return not is_free
    what = "holds another run, or another state of this one" if is_run else "is not empty"
    raise UsageError(f"{location_of(target)} {what}; give a new place for the run itself")


def _fill(draft: Path, history: History, is_for_url: bool) -> None:
    source, kept = history.dir, index.read_index(history)
    stored = {file.path: (each, file) for each in kept for file in storage.files_of(each)}
    if url := url_of(source, "fetched"):
        store = open_store(url)
        in_parallel(lambda each: storage.obtain(source, *each), stored.values(), 4)
        in_parallel(lambda path: fetching.fetch_file(source, path), store.sizes(MEDIA_DIR))
        fetching.fetch_other_files(store, source)
    paths = set(_files(source)) - {index.INDEX}
    for path in set(_files(draft)) - paths:  # the run has changed since an earlier try
        (draft / path).unlink()
    for path in sorted(paths):
        # A draft for a URL is only read, so it may share the files. Its log may be added to.
        shares = is_for_url and not path.startswith(f"{LOG_DIR}/")
        _copy_file(inside(source, path), inside(draft, path), shares)
    for path, (checkpoint, file) in stored.items():
        if not storage.matches(draft, file):
            inside(draft, path).unlink(missing_ok=True)
            raise CheckpointError(
                f"{path} of {location_of(source)} is damaged; restore it, or delete "
                f"{checkpoint.path} to copy the run without that checkpoint"
            )
    if kept:
        index.write_index(draft, kept)
    others = [path for path in paths - stored.keys() if path.startswith(f"{storage.FOLDER}/")]
    if is_for_url and others:
        warn(f"{len(others)} files such as {min(others)} stay behind: the run does not list them")


def _files(run_dir: Path, folder: str = "") -> Iterator[str]:
    """Hidden names at the top are locks and caches, which belong to this one folder."""
    with os.scandir(run_dir / folder) as entries:
        for entry in entries:
            path = f"{folder}/{entry.name}" if folder else entry.name
            is_top = folder in ("", storage.FOLDER)
            if entry.name.startswith(".") and (is_top or entry.name.endswith(PARTIAL)):
                continue
            if entry.is_file(follow_symlinks=False):
                yield path
            elif entry.is_dir(follow_symlinks=False) or points_back(Path(entry.path)):
                yield from _files(run_dir, path)
            else:
                warn(f"{entry.path} is not copied: it is a link, or no plain file")


def _copy_file(source: Path, copy: Path, shares: bool) -> None:
    status = source.stat()
    with suppress(FileNotFoundError):
        if (copy.stat().st_size, copy.stat().st_mtime_ns) == (status.st_size, status.st_mtime_ns):
            return
        copy.unlink()
    if shares:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # the cache is on another disk
            os.link(source, copy)
            return
    with source.open("rb") as reading, replacing(copy, durable=not shares) as writing:
        shutil.copyfileobj(reading, writing, 2**20)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def _send(draft: Path, url: Url, digest: bytes) -> None:
    store = open_store(url)
    if not store.create(UNFINISHED, digest) or layout.current_claim(store):
        raise UsageError(f"another process has begun to write to {url}; give a new place")
    # With the same attempt's number as the earlier try, all that it has sent counts.
    store.delete(map(layout.claim_key, layout.claimed(store)))
    publish(url, draft)
    store.discard([UNFINISHED])
