"""Keeps a run's URL up to date with its local folder.

One thread sends the log and the heartbeat, so that they never wait for a large file. Another sends,
in this order, a checkpoint's files, the media, the log up to there, the index, and last the deletions.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Literal

from tracker._checkpoints import index
from tracker._delivery import requests
from tracker._delivery.edits import only_edits_follow
from tracker._delivery.uploads import CheckpointUpload, FileUpload, LogUpload
from tracker._log.liveness import HEARTBEAT_SECONDS
from tracker._record.remote_summary import send_summary
from tracker._remote import cache, layout
from tracker._remote.fetching import whole_lines
from tracker._remote.layout import NOTES, Claim, Heartbeat
from tracker._remote.store import Store, StoreError, open_store
from tracker._shared.files import FileLock, inside, read_small, write_atomically
from tracker._shared.text import describe, warn
from tracker._shared.urls import Url
from tracker.errors import ResumeError, TrackerError
from tracker.events import Checkpoint

_Outcome = Literal["sent", "replaced"]
_POLL_SECONDS = 0.2
#: With the time for a request, a pause of this long still leaves the log under 15 seconds behind.
_LONGEST_PAUSE = 5.0
_FAILURES_BEFORE_WARNING = 2


class Replaced(ResumeError):
    """The URL has gone on without this folder."""


class Edited(Replaced):
    """Only edits have followed this folder's attempt, so the rest of it can still be sent."""


def require_current(store: Store, run_dir: Path, claim: Claim) -> None:
    """Only another attempt's claim ends the sending. A missing one may be a disk or store at fault."""
    current = layout.current_claim(store)
    if current and current.token == claim.token:
        return
    if current is None or claim.follows(current):
        raise StoreError(f"{store.url} does not show this run; it was deleted, or is out of reach")
    if only_edits_follow(store, claim, current):
        raise Edited(
            f"{store.url} was edited while this attempt could not reach it, so the rest of the "
            f"attempt waits in {run_dir} for `tracker sync` or the next start on this machine"
        )
    raise Replaced(
        f"nothing more is sent to {store.url}, because attempt {current.attempt} has taken it "
        f"over; what this attempt has recorded since stays in {run_dir}"
    )


def mirror_lock(run_dir: Path) -> FileLock:
    """Only its holder may send from the folder, or bring the folder up to the URL."""
    return FileLock(inside(run_dir, ".mirror.lock"))


def is_noted(run_dir: Path, outcome: _Outcome) -> bool:
    """Whether the folder's latest attempt has sent everything, or has found itself replaced."""
    claim, path = layout.own_claim(run_dir), inside(run_dir, f"{NOTES}/{outcome}")
    return bool(claim and path.exists() and read_small(path) == claim.token.encode())


def _note(run_dir: Path, claim: Claim, outcome: _Outcome) -> None:
    write_atomically(inside(run_dir, f"{NOTES}/{outcome}"), claim.token.encode())


def send_heartbeat(store: Store, claim: Claim, state: Literal["open", "ending", "closed"]) -> None:
    pid = claim.pid if state == "open" else os.getpid()  # the follower may outlive the trainer
    beat = Heartbeat(host=claim.host, pid=pid, time=time.time(), state=state)
    store.write(layout.heartbeat_key(claim.attempt), layout.dump(beat))


class Mirror:
    """Owns the uploads of one attempt, and their order. Every method may be repeated if it fails."""

    def __init__(self, store: Store, run_dir: Path, claim: Claim) -> None:
        self.store, self.claim, self._dir = store, claim, run_dir
        sent = layout.length(layout.segments(store).get(claim.attempt, []))
        self._log = LogUpload(store, run_dir, claim.attempt, sent)
        self._log_lock = threading.Lock()
        self._checkpoints = CheckpointUpload(store, run_dir, claim.attempt)
        self._files = FileUpload(store, run_dir, claim)
        self._files_due = 0.0
        self._newest_went_last = False
        #: Whether a kept checkpoint lacks shards that another node is to send.
        self.awaits_shards = False

    def finishing_line(self) -> int | None:
        """Returns where the log's last line begins, if that line says that the run is finished."""
        return self._log_end()[1]

    def _log_end(self) -> tuple[int, int | None]:
        if not self._log.path.exists():
            return 0, None
        size = whole_lines(self._log.path)
        with self._log.path.open("rb") as file:
            tail = file.read(size - file.seek(max(0, size - 2**12)))
        line = tail[tail.rfind(b"\n", 0, -1) + 1 :]
        finished = line.startswith(b'{"type":"end",') and b'"status":"finished"' in line
        return size, size - len(line) if finished else None

    def send_log(self, *, finishing: bool = False) -> None:
        """Holds back the line that finishes the run, which no start would resume for its weights."""
        with self._log_lock:
            size, last_line = self._log_end()
            self._log.send(size if finishing or last_line is None else last_line)

    def merge_log(self) -> None:
        with self._log_lock:
            self._log.merge()

    def send_checkpoint(self, ending: Callable[[], bool]) -> bool:
        """Sends one checkpoint, and makes it count. Returns whether there may be more to send."""
        missing = self._checkpoints.missing(local := self._checkpoints.local())
        if missing:
            # Every other turn goes to an older one, or a slow store would never get the best.
            older = self._newest_went_last and not ending()
            chosen = (index.best_of(missing[::-1]) or missing[-1]) if older else missing[0]
            self._newest_went_last = chosen == local[-1]
            self._send_unless_overtaken(chosen, ending)
        self.awaits_shards = self._checkpoints.awaits_shards(local := self._checkpoints.local())
        listed = self._checkpoints.index_for(local)
        if not self._checkpoints.is_published(listed):
            self._files.send_media()
            self.send_log()
            self._checkpoints.publish(listed)
        if not (ending() and self._checkpoints.missing(local)):
            self._checkpoints.prune(local)
        return bool(missing)

    def _send_unless_overtaken(self, checkpoint: Checkpoint, ending: Callable[[], bool]) -> None:
        """At the end of the run the last checkpoint waits for no other, not even for a hung one."""
        upload: Future[None] = Future()
        overtaken = threading.Event()

        def send() -> None:
            try:
                self._checkpoints.send(checkpoint, lambda: not overtaken.is_set(), ending=ending())
                upload.set_result(None)
            except Exception as error:
                upload.set_exception(error)

        threading.Thread(target=send, name="tracker-upload", daemon=True).start()
        while not wait([upload], _POLL_SECONDS).done:
            if ending() and (local := self._checkpoints.local()):
                newest = self._checkpoints.missing(local[-1:])
                if newest and newest[0].path != checkpoint.path:
                    overtaken.set()
                    return
        upload.result()

    def send_files(self) -> None:
        if time.monotonic() >= self._files_due:
            self._files.send_media()
            self._files.send_others(everything=False)
            self._files_due = time.monotonic() + HEARTBEAT_SECONDS

    def send_rest(self) -> None:
        """Sends all that is left of an attempt that has ended."""
        while self.send_checkpoint(ending=lambda: True):
            pass
        self._files.send_media()
        self._files.send_others(everything=True)
        self.send_log(finishing=True)
        send_summary(self.store, self._dir, self.claim, self._log.sent)

    def close(self) -> None:
        send_heartbeat(self.store, self.claim, "closed")
        _note(self._dir, self.claim, "sent")


class MirrorThreads:
    """Owns the threads that mirror a live run, and the timing of their retries."""

    def __init__(self, url: Url, run_dir: Path, claim: Claim) -> None:
        self._url, self._dir, self._claim = url, run_dir, claim
        self._ending, self._sent, self._done = (threading.Event() for _ in range(3))
        self._wake = threading.Event()
        #: Whether the URL showed this attempt's claim when it was last asked. Else nothing is written.
        self._claim_seen = True
        self._lock = mirror_lock(run_dir)
        self._warned = False
        self._requests: set[str] = set()
        self._start(self._send_log_and_heartbeat)

    def finish(self) -> None:
        """Tells the threads to send what is left, with the newest checkpoint first."""
        self._ending.set()
        self._wake.set()

    def wait(self, seconds: float) -> None:
        self._done.wait(max(0.0, seconds))

    def _start(self, work: Callable[[], None]) -> None:
        threading.Thread(target=work, name="tracker-mirror", daemon=True).start()

    def _send_log_and_heartbeat(self) -> None:
        def connect() -> bool:
            if not self._lock.acquire(HEARTBEAT_SECONDS):
                return True
            try:
                require_current(store := open_store(self._url), self._dir, self._claim)
                self._mirror = Mirror(store, self._dir, self._claim)
            except BaseException:
                self._lock.release()
                raise
            return False

        def beat() -> bool:
            mirror, ending = self._mirror, self._ending.is_set()
            try:
                require_current(mirror.store, self._dir, self._claim)
            except Exception:
                self._claim_seen = False
                raise
            self._claim_seen = True
            if self._sent.is_set():
                mirror.close()
                return False
            send_heartbeat(mirror.store, self._claim, "ending" if ending else "open")
            mirror.send_log()
            if not ending:
                requests.fetch(mirror.store, self._dir, self._claim.attempt, self._requests)
                mirror.merge_log()
            self._wake.wait(HEARTBEAT_SECONDS)
            self._wake.clear()
            return True

        self._repeat(connect)
        self._start(self._send_files)
        self._start(lambda: cache.trim(self._dir))
        self._repeat(beat)
        self._done.set()

    def _send_files(self) -> None:
        def send() -> bool:
            if not self._claim_seen:
                time.sleep(_POLL_SECONDS)
                return True
            if self._ending.is_set():
                if self._mirror.send_checkpoint(lambda: True) or self._mirror.awaits_shards:
                    time.sleep(_POLL_SECONDS * self._mirror.awaits_shards)
                    return True
                self._mirror.send_rest()
                return False
            busy = self._mirror.send_checkpoint(self._ending.is_set)
            if not self._ending.is_set():
                self._mirror.send_files()
            pause = 5 * _POLL_SECONDS if self._mirror.awaits_shards else _POLL_SECONDS
            self._ending.wait(0 if busy else pause)
            return True

        self._repeat(send)
        self._sent.set()
        self._wake.set()

    def _repeat(self, step: Callable[[], bool]) -> None:
        """Calls ``step`` until it returns False. A store may come back after any kind of refusal."""
        failures = 0
        while not self._done.is_set():
            try:
                if not step():
                    return
                failures = 0
            except Replaced as error:
                warn(str(error))
                with suppress(OSError):
                    if not isinstance(error, Edited):
                        _note(self._dir, self._claim, "replaced")
                self._done.set()
            except Exception as error:
                failures += 1
                if failures == _FAILURES_BEFORE_WARNING and not self._warned:
                    self._warned = True
                    cause = str(error) if isinstance(error, TrackerError) else describe(error)
                    warn(f"{cause}. Training goes on, and {self._dir} keeps everything; retrying")
                if self._ending.is_set():
                    time.sleep(_POLL_SECONDS)
                else:
                    self._ending.wait(min(_LONGEST_PAUSE, _POLL_SECONDS * 2 ** min(failures, 10)))
