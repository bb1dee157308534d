"""Sends each part of a run folder to its URL. ``mirror.py`` decides when, and in what order."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from tracker._checkpoints import index, retention, storage
from tracker._log.format import MEDIA_DIR
from tracker._log.stamps import Stamp, stamp_of
from tracker._remote import layout
from tracker._remote.fetching import HISTORY, log_path, note_stamps, noted_stamps, stored_files
from tracker._remote.layout import Claim, Index, Segment
from tracker._remote.store import Store, in_parallel
from tracker._shared.files import inside
from tracker.events import Checkpoint, Position, Role, StoredFile

_LARGEST_SEGMENT = 2**25
#: This many segments are merged into one, twice over, so no byte is sent more than three times.
_MERGED = 32
#: The built-in sinks make these again from the log.
_REBUILT = ("tensorboard", "Stats")
_FIRST_RESEND_SECONDS = 10.0
_FILES_AT_ONCE = 4


class LogUpload:
    """Owns the list of one attempt's segments at the URL."""

    def __init__(self, store: Store, run_dir: Path, attempt: int, sent: int) -> None:
        self.sent = sent
        self.path = log_path(run_dir, attempt)
        self._store, self._attempt = store, attempt
        #: The segments as they were first sent, and those that were merged once.
        self._tiers: tuple[list[Segment], list[Segment]] = [], []

    def send(self, size: int) -> None:
        """Sends the log up to ``size``, which is the end of a line."""
        while self.sent < size:
            data = self._read(self.sent, min(size, self.sent + _LARGEST_SEGMENT))
            data = data[: data.rfind(b"\n") + 1] or data
            segment = Segment(self._attempt, self.sent, self.sent + len(data))
            self._store.write(segment.key, data)
            self._tiers[0].append(segment)
            self.sent = segment.end

    def merge(self) -> None:
        """Keeps the objects few. Readers never lack a byte, since the pieces are deleted last."""
        for tier, higher in zip(self._tiers, (self._tiers[1], []), strict=True):
            if len(tier) < _MERGED:
                continue
            pieces, whole = list(tier), Segment(self._attempt, tier[0].start, tier[-1].end)
            small = whole.end - whole.start <= _LARGEST_SEGMENT
            if small:
                self._store.write(whole.key, self._read(whole.start, whole.end))
            tier.clear()
            higher.append(whole)
            self._store.discard(piece.key for piece in pieces if small)

    def _read(self, start: int, end: int) -> bytes:
        with self.path.open("rb") as file:
            return os.pread(file.fileno(), end - start, start)


class FileUpload:
    """Owns the record of which media and other files the URL has, and when each was sent."""

    def __init__(self, store: Store, run_dir: Path, claim: Claim) -> None:
        self._store, self._dir, self._claim = store, run_dir, claim
        self._media = set(store.sizes(MEDIA_DIR))
        stored = stored_files(store)
        #: Each file's stamp as it was sent or fetched, by this attempt or an earlier one.
        self._stamps = {path: s for path, s in noted_stamps(run_dir).items() if path in stored}
        #: When each file may go again, and the pause after that.
        self._turns: dict[str, tuple[float, float]] = {}

    def send_media(self) -> None:
        def send(path: str) -> None:
            self._upload(path, path)
            self._media.add(path)

        in_parallel(send, set(self._files(MEDIA_DIR)) - self._media)

    def send_others(self, *, everything: bool) -> None:
        """A file that keeps changing waits twice as long each time, so that its bytes stay linear."""
        before = dict(self._stamps)
        try:
            for path in self._files(""):
                with suppress(FileNotFoundError):
                    self._send_if_due(path, list(stamp_of(self._dir / path)), everything)
        finally:
            if self._stamps != before:
                with suppress(OSError):  # without the note they are only sent again
                    note_stamps(self._dir, self._stamps)

    def _send_if_due(self, path: str, stamp: list[int], now: bool) -> None:
        due, pause = self._turns.get(path, (0.0, _FIRST_RESEND_SECONDS))
        if self._stamps.get(path) != stamp and (now or time.monotonic() >= due):
            self._upload(f"{layout.FILES}/{self._claim.attempt:04d}/{path}", path)
            self._stamps[path], self._turns[path] = stamp, (time.monotonic() + pause, 2 * pause)

    def _upload(self, key: str, path: str) -> None:
        with suppress(FileNotFoundError), inside(self._dir, path).open("rb") as file:
            self._store.upload(key, file)

    def _files(self, folder: str) -> Iterator[str]:
        with suppress(FileNotFoundError), os.scandir(inside(self._dir, folder)) as entries:
            for entry in entries:
                path = f"{folder}/{entry.name}" if folder else entry.name
                if entry.name.startswith(".") or path in (*HISTORY, *_REBUILT, MEDIA_DIR):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    yield from self._files(path)
                elif entry.is_file(follow_symlinks=False):
                    yield path


def _may_be_elsewhere(file: StoredFile) -> bool:
    return storage.is_part(file.path) and storage.is_shard(file.path)


def _identity(checkpoint: Checkpoint) -> tuple[Position, str]:
    """A checkpoint stays the same one when it loses a role."""
    return checkpoint.position, checkpoint.sha256


class CheckpointUpload:
    """Owns the list of checkpoints whose files are at the URL, and the attempt's index there."""

    def __init__(self, store: Store, run_dir: Path, attempt: int) -> None:
        self._store, self._dir, self._attempt = store, run_dir, attempt
        self._published = layout.stored_checkpoints(store, attempt)
        self._stored = {_identity(each): each for each in self._published}
        self._pruned = False
        #: Those whose files from this node are sent, while other nodes' shards are still to come.
        self._awaited: dict[tuple[Position, str], Checkpoint] = {}
        self._local: list[Checkpoint] = []
        self._local_stamp: Stamp | None = None

    def local(self) -> list[Checkpoint]:
        """Returns the folder's index. A cache that is deleted must not take the URL's with it."""
        with suppress(FileNotFoundError):
            if (stamp := stamp_of(self._dir / index.INDEX)) != self._local_stamp:
                self._local, self._local_stamp = index.listed_in(self._dir), stamp
        return self._local or self._published

    def missing(self, local: list[Checkpoint]) -> list[Checkpoint]:
        """Returns those that the URL lacks and that this folder can supply, newest first."""
        known = self._stored.keys() | self._awaited.keys()
        return [
            each
            for each in reversed(local)
            if _identity(each) not in known and self._has_files(each)
        ]

    def _has_files(self, checkpoint: Checkpoint) -> bool:
        try:
            files = [each for each in storage.files_of(checkpoint) if not _may_be_elsewhere(each)]
            return all(inside(self._dir, each.path).stat().st_size == each.size for each in files)
        except FileNotFoundError:
            return False

    def send(self, checkpoint: Checkpoint, go_on: Callable[[], bool], *, ending: bool) -> None:
        """Opens every file first, so that the trainer may prune them while they are on their way."""
        wanted = {layout.checkpoint_key(checkpoint, f): f for f in storage.files_of(checkpoint)}
        with ExitStack() as stack:
            files = {}
            for key, each in wanted.items():
                try:
                    files[key] = stack.enter_context(inside(self._dir, each.path).open("rb"))
                except FileNotFoundError:
                    if not _may_be_elsewhere(each):
                        return  # it was pruned just now
            there = self._store.sizes(layout.CHECKPOINTS) if checkpoint.parts else {}
            unsent = {key for key, each in wanted.items() if there.get(key) != each.size}
            # Where nodes have their own disks, each rank sends its shards while it lives.
            is_theirs = len(files) < len(wanted) and not ending
            own = {
                k for k in unsent & files.keys() if not (is_theirs and _may_be_elsewhere(wanted[k]))
            }
            in_parallel(lambda key: self._store.upload(key, files[key], go_on), own, _FILES_AT_ONCE)
        if go_on() and own == unsent:
            self._stored = self._stored | {_identity(checkpoint): checkpoint}
        elif go_on():
            self._awaited = self._awaited | {_identity(checkpoint): checkpoint}

    def awaits_shards(self, local: list[Checkpoint]) -> bool:
        """Counts those whose shards have all arrived. Returns whether a kept one still lacks any."""
        there = self._store.sizes(layout.PARTS) if self._awaited else {}
        for identity, each in list(self._awaited.items()):
            if all(there.get(part.path) == part.size for part in each.parts):
                self._stored = self._stored | {identity: self._awaited.pop(identity)}
        kept, newest = set(map(_identity, local)), max(self._stored, default=None)
        self._awaited = {
            identity: each
            for identity, each in self._awaited.items()
            if identity in kept or newest is None or identity > newest
        }
        return not kept.isdisjoint(self._awaited)

    def index_for(self, local: list[Checkpoint]) -> list[Checkpoint]:
        """Returns what the URL should list while the folder lists ``local``."""
        stored = dict(self._stored)
        listed = [each for each in local if stored.pop(_identity(each), None)]
        if len(listed) < len(local):
            # Pruned ones stand in, one for each role, until those that replaced them have arrived.
            pruned = sorted(stored.values(), key=_identity)
            roles: dict[Role, int | None] = {role: 1 for each in pruned for role in each.roles}
            listed += retention.retained(pruned, roles)
        return sorted(listed, key=_identity)

    def is_published(self, listed: list[Checkpoint]) -> bool:
        return listed == self._published

    def publish(self, listed: list[Checkpoint]) -> None:
        self._store.write(layout.index_key(self._attempt), layout.dump(Index(checkpoints=listed)))
        self._published, self._pruned = listed, False
        self._stored = {_identity(each): each for each in listed}

    def prune(self, local: list[Checkpoint]) -> None:
        """Deletes what the index no longer lists, and what killed uploads left behind."""
        if self._pruned:
            return
        wanted = {
            layout.checkpoint_key(each, file)
            for each in (*self._published, *local, *self._awaited.values())
            for file in storage.files_of(each)
        }
        there = [*filter(layout.CHECKPOINT_KEY.fullmatch, self._store.sizes(layout.CHECKPOINTS))]
        # Another node may have sent its shards of a checkpoint that the folder does not list yet.
        newest = self._attempt, max((each.step for each in local[-1:]), default=0)
        parts = filter(None, map(layout.PART.fullmatch, there))
        unwanted = set(there) - wanted - {p[0] for p in parts if (int(p[1]), int(p[2])) >= newest}
        # An attempt that claims the run after this check reads the index that is there by now.
        if unwanted and layout.claimed(self._store)[-1:] == [self._attempt]:
            self._store.discard(unwanted)
        self._pruned = True
