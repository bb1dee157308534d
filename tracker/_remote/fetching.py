"""Brings a local folder up to a URL. Checkpoints and media are fetched only when they are needed."""

import json
import os
import shutil
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tracker._log.format import LOG_DIR, MAX_LINE, MEDIA_DIR, file_name, file_of
from tracker._log.stamps import stamp_of
from tracker._remote import cache, layout
from tracker._remote.layout import CHECKPOINTS, FILES, NOTES, Claim, Index, Segment
from tracker._remote.store import Store, StoreError, in_parallel, open_store
from tracker._shared.files import PARTIAL, inside, read_small, replacing, write_atomically
from tracker._shared.urls import url_of
from tracker.errors import LogError
from tracker.events import Checkpoint, Event, StoredFile

#: What in a local folder depends on which history it holds.
HISTORY = (NOTES, LOG_DIR, CHECKPOINTS, "sinks", ".cache")
_TRIES = 3
_STAMPS = f"{NOTES}/files.json"


def log_path(run_dir: Path, attempt: int) -> Path:
    return inside(run_dir, f"{LOG_DIR}/{file_name(attempt)}")


def whole_lines(path: Path) -> int:
    """Returns the size of a log file without an unfinished last line."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        for reach in (2**12, MAX_LINE + 1):
            start = file.seek(max(0, size - reach))
            if found := file.read(size - start).rfind(b"\n") + 1:
                return start + found
    return 0


def fetch_log(store: Store, run_dir: Path, claim: Claim) -> dict[int, int]:
    """Makes the local log what the claim says, and returns the size of each attempt's file."""
    for _ in range(_TRIES):  # a writer that merges segments deletes them under a reader
        if sizes := _try_log(store, run_dir, claim):
            return sizes
    raise StoreError(f"a part of the log of {store.url} is missing; restore it from a copy")


def _try_log(store: Store, run_dir: Path, claim: Claim) -> dict[int, int] | None:
    chains = layout.segments(store)
    sizes = {number: seal.size for number, seal in (claim.seals or {}).items()}
    sizes[claim.attempt] = layout.length(chains.get(claim.attempt, []))
    if any(layout.length(chains.get(number, [])) < size for number, size in sizes.items()):
        return None

    def fetch(number: int) -> bool:
        path, chain = log_path(run_dir, number), chains.get(number, [])
        if path.exists() and path.stat().st_size == sizes[number]:
            return True
        with path.open("r+b") if path.exists() else replacing(path) as file:
            return _extend(store, file, chain, sizes[number])

    # Those who follow the folder take a new file to mean that the earlier ones are complete.
    there = {number for number in sizes if log_path(run_dir, number).exists()}
    if any(log_path(run_dir, n).stat().st_size < sizes[n] for n in there if n < max(there)):
        remove(inside(run_dir, ".cache"))  # an attempt's end has arrived after an edit
    whole = all(map(fetch, there)) and all(in_parallel(fetch, sorted(sizes.keys() - there)))
    return sizes if whole else None


def _extend(store: Store, file: BinaryIO, chain: list[Segment], size: int) -> bool:
    if file.seek(0, os.SEEK_END) > size:
        file.seek(file.truncate(size))
    for segment in chain:
        if file.tell() < min(segment.end, size):
            data = store.read(segment.key)
            if data is None or len(data) != segment.end - segment.start:
                return False
            file.write(data[file.tell() - segment.start : size - segment.start])
    return True


def adopt_index(run_dir: Path, checkpoints: list[Checkpoint]) -> None:
    """Makes these the folder's checkpoints, and removes its copies of those that were pruned."""
    folder = inside(run_dir, CHECKPOINTS)
    write_atomically(folder / "index.json", layout.dump(Index(checkpoints=checkpoints)))
    stems = {Path(each.path).stem for each in checkpoints}
    for path in folder.glob("epoch=*"):
        if path.stem not in stems:
            remove(path)
    delete_other_parts(run_dir, {part.path for each in checkpoints for part in each.parts})


def delete_other_parts(run_dir: Path, needed: Container[str]) -> None:
    for file in inside(run_dir, layout.PARTS).glob("*"):
        if layout.PART.fullmatch(path := f"{layout.PARTS}/{file.name}") and path not in needed:
            with suppress(OSError):
                file.unlink()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def fetch_checkpoint_file(run_dir: Path, checkpoint: Checkpoint, file: StoredFile) -> bool:
    """Returns False if the folder has no URL, or the URL has no such file."""
    if not (url := url_of(run_dir)) or not file.path.startswith(f"{CHECKPOINTS}/"):
        return False
    target = inside(run_dir, file.path)
    found = open_store(url).download(layout.checkpoint_key(checkpoint, file), target)
    cache.trim(run_dir)
    return found


def stored_files(store: Store) -> dict[str, tuple[str, int]]:
    """Maps the path of each file under ``files/`` to the key and size of its newest version."""
    versions = [(key.split("/", 2), key, size) for key, size in store.sizes(FILES).items()]
    numbered = [(int(p[1]), p[2], key, size) for p, key, size in versions if _is_file(p)]
    return {path: (key, size) for _, path, key, size in sorted(numbered)}


def _is_file(parts: list[str]) -> bool:
    """A key is data, and must not stand in for the log or for the folder's own notes."""
    if len(parts) < 3 or not parts[1].isdecimal() or parts[2].endswith(PARTIAL):
        return False
    return not parts[2].startswith((".", "/")) and parts[2].partition("/")[0] not in HISTORY


def fetch_other_files(store: Store, run_dir: Path) -> None:
    """Fetches what the script and its plugins had put in the folder."""

    def fetch(item: tuple[str, tuple[str, int]]) -> None:
        store.download(item[1][0], inside(run_dir, item[0]))

    in_parallel(fetch, (stored := stored_files(store)).items())
    there = [path for path in stored if (run_dir / path).exists()]
    note_stamps(run_dir, {path: list(stamp_of(run_dir / path)) for path in there})


def note_stamps(run_dir: Path, stamps: dict[str, list[int]]) -> None:
    """Notes the stamp that each of the other files had when it was the same as at the URL."""
    write_atomically(inside(run_dir, _STAMPS), json.dumps(stamps).encode())


def noted_stamps(run_dir: Path) -> dict[str, list[int]]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(read_small(inside(run_dir, _STAMPS))))
    return {}


def fetch_file(run_dir: Path, path: str) -> None:
    """Fetches a file that an event names, if the folder lacks it and has a URL that holds it."""
    try:
        target = inside(run_dir, path)
    except LogError:
        return  # whoever opens it reports that
    if os.path.exists(target) or not (url := url_of(run_dir)):
        return
    store = open_store(url)
    if path.startswith(f"{MEDIA_DIR}/"):
        store.download(path, target)
    elif found := stored_files(store).get(path):
        store.download(found[0], target)


def with_file(run_dir: Path, event: Event) -> Event:
    """Returns the event once its file, if it has one, has been fetched."""
    if event.type != "metrics" and (path := file_of(event)):
        fetch_file(run_dir, path)
    return event
