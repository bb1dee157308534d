"""How an attempt takes over the run at a URL, and how a folder sends what the URL still lacks.

An attempt creates its claim, and only then reads what is there. An older attempt that is still
running looks for a newer claim before it deletes anything, so what was read stays.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tracker._checkpoints.index import INDEX
from tracker._checkpoints.storage import files_of
from tracker._delivery.edits import closing_edit, only_edits_follow
from tracker._delivery.mirror import Mirror, is_noted, mirror_lock, require_current, send_heartbeat
from tracker._delivery.uploads import LogUpload
from tracker._log.format import MEDIA_DIR
from tracker._log.history import History
from tracker._log.liveness import DIED, HEARTBEAT_SECONDS, hostname
from tracker._log.metadata import read_metadata
from tracker._log.reader import attempt_files, attempt_numbers
from tracker._record.summary import summarise
from tracker._remote import cache, fetching, layout
from tracker._remote.layout import Claim, Index, Seal
from tracker._remote.store import Store, StoreError, open_store
from tracker._shared.files import run_path, write_atomically
from tracker._shared.rehearsal import Rehearsal, redirected
from tracker._shared.resume_policy import refusal
from tracker._shared.text import warn
from tracker._shared.urls import Url, cache_folder, url_of
from tracker.errors import UsageError
from tracker.events import Checkpoint, End

#: The follower of the attempt before may still be sending, for as long as the default deadline.
_LOCK_SECONDS = 35.0
#: A live attempt's next heartbeat comes within this time, with room for slow requests.
_SILENT_SECONDS = 2 * HEARTBEAT_SECONDS


def writable_folder(given: str | os.PathLike[str]) -> Path:
    """Returns the folder that a new attempt of this run writes to, which is never a reader's copy."""
    folder = run_path(given).resolve()
    if Rehearsal.from_environment():
        return redirected(url.folder() if (url := url_of(folder)) else folder)
    if url := url_of(folder):
        return url.folder()
    if os.path.isdir(folder / layout.CLAIMS) and any(folder.glob("heartbeat/[0-9]*.json")):
        raise UsageError(f"{folder} holds a run that was written to a URL; give file://{folder}")
    return folder


@contextmanager
def _locked(run_dir: Path) -> Iterator[None]:
    lock = mirror_lock(run_dir)
    if not lock.acquire(_LOCK_SECONDS):
        raise refusal(run_dir, "in_use", holder="a process that is still sending it")
    try:
        yield
    finally:
        lock.release()


def take_over(url: Url, run_dir: Path, check: Callable[[], object]) -> None:
    """Leaves the folder as the URL has it, with the next attempt claimed. The caller has its lock.

    ``check`` sees the folder before anything is claimed, so that a refusal replaces no attempt.
    """
    cache.bound()  # which refuses a bad one now
    store = open_store(url)
    with _locked(run_dir):
        _send_past_edits(store, run_dir)
        before = layout.current_claim(store)
        if before and before != layout.own_claim(run_dir):  # the locks answer for this folder's own
            _refuse_if_live(store, run_dir, before.attempt)
        _send_own_log(store, run_dir, before)
        _reconcile(store, run_dir, before)
        check()
        if before and before != layout.own_claim(run_dir):
            fetching.fetch_other_files(store, run_dir)
        claim = _claim(store, run_dir, 1)
        if (current := layout.current_claim(store)) != before:
            raise refusal(run_dir, "in_use", holder="a process that has just opened it")
        checkpoints, sizes = _reconcile(store, run_dir, current)
        seals = dict.fromkeys(range(1, claim.attempt), Seal())
        if current:
            seals |= current.seals or {}
            seals[current.attempt] = Seal(token=current.token, size=sizes[current.attempt])
        store.write(layout.index_key(claim.attempt), layout.dump(Index(checkpoints=checkpoints)))
        send_heartbeat(store, claim, "open")
        claim = claim.model_copy(update={"seals": seals})
        store.write(layout.claim_key(claim.attempt), layout.dump(claim))
        _fill_gaps(run_dir, claim.attempt - 1)
        layout.note_claim(run_dir, claim, own=True)


def give_up(url: Url, run_dir: Path) -> None:
    """Tells the next start not to wait for an attempt that could not begin."""
    if claim := layout.own_claim(run_dir):
        with suppress(StoreError):
            send_heartbeat(open_store(url), claim, "closed")


def _refuse_if_live(store: Store, run_dir: Path, attempt: int) -> None:
    """Waits for the next heartbeat. Its age proves nothing, since either clock may be off."""
    last, since = layout.read_heartbeat(store, attempt), time.monotonic()
    while last and last.may_go_on() and time.monotonic() < since + _SILENT_SECONDS:
        time.sleep(0.25)
        if (beat := layout.read_heartbeat(store, attempt)) != last:
            if beat and beat.state == "open":
                raise refusal(run_dir, "in_use", holder=f"process {beat.pid} on {beat.host}")
            last, since = beat, time.monotonic()  # its last checkpoint is worth waiting for


def _send_own_log(store: Store, run_dir: Path, current: Claim | None) -> None:
    """If the folder is ahead of the URL, its log must be there before it is sealed."""
    if current and current == layout.own_claim(run_dir) and not is_noted(run_dir, "sent"):
        mirror = Mirror(store, run_dir, current)
        if mirror.finishing_line() is None:
            mirror.send_log()  # the next attempt's follower sends the checkpoints
        else:
            mirror.send_rest()
            mirror.close()


def _send_past_edits(store: Store, run_dir: Path) -> None:
    """An edit from another machine seals an attempt whose end is unsent. This moves that seal.

    Seals belong to a claim, so it takes a new attempt, which is one more edit.
    """
    if not (own := layout.own_claim(run_dir)) or is_noted(run_dir, "sent"):
        return
    if not (current := layout.current_claim(store)) or not only_edits_follow(store, own, current):
        return
    _refuse_if_live(store, run_dir, current.attempt)
    Mirror(store, run_dir, own).send_rest()
    claim = _claim(store, run_dir, 1)
    if layout.current_claim(store) != current:
        raise refusal(run_dir, "in_use", holder="a process that has just opened it")
    chains, there = layout.segments(store), store.sizes(layout.CHECKPOINTS)
    seals = dict.fromkeys(range(1, claim.attempt), Seal()) | (current.seals or {})
    for each in (own, current):
        size = layout.length(chains.get(each.attempt, []))
        seals[each.attempt] = Seal(token=each.token, size=size)
    kept = [  # an edit may have pruned some
        each
        for each in layout.stored_checkpoints(store, own.attempt)
        if all(layout.checkpoint_key(each, file) in there for file in files_of(each))
    ]
    for number in range(own.attempt + 1, claim.attempt):  # an earlier try may have fetched them
        fetching.log_path(run_dir, number).unlink(missing_ok=True)
    summary, before = summarise(run_dir), read_metadata(History(run_dir))
    died = End(step=summary.step, time=summary.updated or 0, status="killed", reason=DIED)
    fetching.fetch_log(store, run_dir, current.model_copy(update={"seals": seals}))
    log = closing_edit(claim, before, read_metadata(History(run_dir)), died)
    store.write(layout.Segment(claim.attempt, 0, len(log)).key, log)
    store.write(layout.index_key(claim.attempt), layout.dump(Index(checkpoints=kept)))
    send_heartbeat(store, claim, "closed")
    claim = claim.model_copy(update={"seals": seals})
    store.write(layout.claim_key(claim.attempt), layout.dump(claim))
    fetching.fetch_log(store, run_dir, claim)
    layout.note_claim(run_dir, claim, own=True)


def _reconcile(
    store: Store, run_dir: Path, current: Claim | None
) -> tuple[list[Checkpoint], dict[int, int]]:
    """Makes the folder agree with the URL. Returns the checkpoints and the logs' sizes there."""
    if not _is_part_of(run_dir, current):
        _set_aside(run_dir, store.url)
    if current is None:
        layout.segments(store)  # which refuses a plain run folder
        return [], {}
    own = current == layout.own_claim(run_dir)
    # The index comes first, because the log that follows it then holds all its events.
    checkpoints = layout.stored_checkpoints(store, current.attempt)
    layout.note_claim(run_dir, current, own=own)
    sizes = fetching.fetch_log(store, run_dir, current)
    if not (own and (run_dir / INDEX).exists()):
        fetching.adopt_index(run_dir, checkpoints)
    return checkpoints, sizes


def _is_part_of(run_dir: Path, current: Claim | None) -> bool:
    """Whether the folder holds nothing but history that the URL has, or is about to get."""
    if not (logs := attempt_files(run_dir)):
        return True
    noted = layout.noted_claim(run_dir)
    if not (current and noted and current.follows(noted)) or max(logs) > current.attempt:
        return False
    seals = (current.seals or {}).items()
    return all(fetching.whole_lines(logs[n]) <= seal.size for n, seal in seals if n in logs)


def _set_aside(run_dir: Path, url: Url) -> None:
    (parent := cache_folder() / "replaced").mkdir(exist_ok=True)
    aside = Path(tempfile.mkdtemp(prefix=f"{run_dir.name[:100]}-", dir=parent))
    for name in (*fetching.HISTORY, MEDIA_DIR):
        if (run_dir / name).exists():
            (run_dir / name).rename(aside / name)
    warn(
        f"{url} has changed since this machine wrote to it, and the URL wins. The local copy, with "
        f"what was never sent, is now {aside}; delete that if you do not need it"
    )


def _claim(store: Store, run_dir: Path, least: int) -> Claim:
    number = max([least, *(taken + 1 for taken in layout.claimed(store))])
    token = os.urandom(8).hex()
    claim = Claim(attempt=number, token=token, host=hostname(), pid=os.getpid(), time=time.time())
    if not store.create(layout.claim_key(number), layout.dump(claim)):
        raise refusal(run_dir, "in_use", holder="a process that has just opened it")
    return claim


def _fill_gaps(run_dir: Path, last: int) -> None:
    """An attempt that died between its claim and its first event has an empty log."""
    for number in set(range(1, last + 1)) - set(attempt_numbers(run_dir)):
        write_atomically(fetching.log_path(run_dir, number), b"")


def send_rest(url: Url, run_dir: Path) -> None:
    """Sends what the latest attempt of a folder that is not open has left unsent."""
    with _locked(run_dir):
        _send_past_edits(store := open_store(url), run_dir)
        if (claim := layout.own_claim(run_dir)) and not is_noted(run_dir, "sent"):
            require_current(store, run_dir, claim)
            mirror = Mirror(store, run_dir, claim)
            mirror.send_rest()
            mirror.close()


def publish(url: Url, source: Path) -> None:
    """Makes a plain folder the run at an empty URL. Readers see all of it, or no run at all."""
    store, target = open_store(url), url.folder()
    claim = _claim(store, target, attempt_numbers(source)[-1])
    if layout.current_claim(store):
        raise refusal(target, "in_use", holder="a process that has just opened it")
    # Segments that a failed fork left here may be another run's.
    store.delete(each.key for chain in layout.segments(store).values() for each in chain)
    _fill_gaps(source, claim.attempt)
    seals = {}
    for number in range(1, claim.attempt):
        log = LogUpload(store, source, number, 0)
        log.send(fetching.whole_lines(log.path))
        seals[number] = Seal(size=log.sent)
    Mirror(store, source, claim).send_rest()
    claim = claim.model_copy(update={"seals": seals})
    store.write(layout.claim_key(claim.attempt), layout.dump(claim))
    with _locked(target):
        _reconcile(store, target, claim)
