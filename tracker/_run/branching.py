"""Rewinding and forking a run that is not open. Either leaves a run that the next start resumes."""

import os
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path

from tracker._checkpoints import index, retention, storage
from tracker._delivery import takeover
from tracker._log.format import encode, file_of
from tracker._log.history import History
from tracker._log.liveness import RunLock, hostname
from tracker._log.metadata import config_at, read_metadata
from tracker._log.reader import attempt_numbers
from tracker._log.writer import LogWriter
from tracker._record.finding import local_run
from tracker._remote.fetching import with_file
from tracker._remote.store import StoreError
from tracker._remote.views import fetch_view
from tracker._run.arguments import integer
from tracker._run.config import write_config_file
from tracker._shared.files import inside
from tracker._shared.text import encodable
from tracker._shared.urls import url_of
from tracker.errors import LogError, ResumeError
from tracker.events import Checkpoint, End, Parent, Start


def rewind(run_dir: Path, step: int) -> Checkpoint:
    if not (url := url_of(run_dir)):
        History(run_dir)  # refuses a folder that is no run before the lock file is made in it
    lock = RunLock(run_dir)
    try:
        if url:
            takeover.take_over(url, run_dir, lambda: _intact_checkpoint(History(run_dir), step))
        history = History(run_dir)
        checkpoint = _intact_checkpoint(history, step)
        _write_rewind(history, run_dir.name, checkpoint, None)
        if url:
            takeover.send_rest(url, run_dir)
    finally:
        lock.release()
    return checkpoint


def fork(
    source: str | os.PathLike[str], dir: str | os.PathLike[str], *, step: int | None = None
) -> Path:
    """Makes ``dir`` a new run with the history of ``source`` up to its checkpoint at ``step``.

    The default is the latest checkpoint. Open the fork with ``tracker.start(dir)``, where the config
    may differ. If ``dir`` is that fork already nothing happens, so a script can be run again.
    Either may be a URL. The fork's local folder is returned, which ``start`` takes for its URL.
    """
    history = History(local_run(source).resolve())
    target = takeover.writable_folder(dir)
    first = read_metadata(history).start
    parent_id = first.run_id if first else ""
    if url := url_of(target):
        in_use = fetch_view(url)
        there = url.folder("fetched") if in_use else None
    else:
        in_use = target.exists() and (not target.is_dir() or any(target.iterdir()))
        there = target if attempt_numbers(target) else None
    parent = read_metadata(History(there)).parent if there else None
    if parent and parent.run_id == parent_id and step in (None, parent.step):
        return target
    if in_use:
        raise ResumeError(f"{url or target} is in use; fork into a new or empty folder")

    checkpoint = _intact_checkpoint(history, None if step is None else integer("step", step, 0))
    draft = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        copy_up_to(history, checkpoint, draft, name=target.name)
        if url:
            takeover.publish(url, draft)
        else:
            draft.replace(target)
    except StoreError:
        raise
    except OSError as error:
        raise LogError(f"cannot make the fork {target}: {error}; check the folder") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return target


def _intact_checkpoint(history: History, step: int | None) -> Checkpoint:
    if step is None:
        if not (kept := history.surviving(index.read_index(history))):
            raise index.not_found(history.dir, "to fork from", kept)
        step = kept[-1].step
    return storage.require_intact(history.dir, index.at_step(history, step))


def copy_up_to(
    history: History, checkpoint: Checkpoint, draft: Path, *, name: str = "", to_redo: bool = False
) -> None:
    """Makes a fork. One ``to_redo`` has no media, and has the checkpoints that callbacks keep.

    The log is copied byte for byte, so the positions in it and in checkpoints stay true.
    """
    last, cut = checkpoint.position
    for attempt in history.attempts.values():
        if attempt.number <= last:
            copy = _copy_file(history.dir, str(attempt.path.relative_to(history.dir)), draft)
            if attempt.number == last:
                os.truncate(copy, min(cut, attempt.size))
                with copy.open("ab") as file:
                    file.write(encode(checkpoint))  # its own event came after the cut
    inherited = History(draft)
    for event in () if to_redo else inherited.events(metrics=False):
        with suppress(LogError):  # an event's path is data, and may lead out of the folder
            if (path := file_of(with_file(history.dir, event))) and inside(
                history.dir, path
            ).is_file():
                _copy_file(history.dir, path, draft)
    earlier = [c for c in index.read_index(history) if c.position < checkpoint.position]
    earlier = inherited.surviving(earlier)
    best = index.best_of([*earlier, checkpoint])

    def is_needed(each: Checkpoint) -> bool:
        is_callbacks = to_redo and bool({*each.roles} - {"last", "best", "periodic", "final"})
        return each == best or is_callbacks or retention.serves_a_resume(each)

    kept = [*filter(is_needed, earlier), checkpoint]
    for each in kept[:-1] if url_of(history.dir) else ():
        storage.require_intact(history.dir, each)  # which fetches it
    for path in {stored.path for each in kept for stored in storage.files_of(each)}:
        _copy_file(history.dir, path, draft)
    index.write_index(draft, kept)
    first, source = read_metadata(history).start, encodable(history.dir.name)
    parent = Parent(run_id=first.run_id if first else "", name=source, step=checkpoint.step)
    _write_rewind(History(draft), name or draft.name, checkpoint, parent)


def _copy_file(source: Path, relative: str, draft: Path) -> Path:
    target = inside(draft, relative)
    target.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copyfile(inside(source, relative), target))


def _write_rewind(
    history: History, name: str, checkpoint: Checkpoint, parent: Parent | None
) -> None:
    """Writes an attempt that does nothing but go back to the checkpoint."""
    metadata, now = read_metadata(history), time.time()
    before = None if parent else metadata.start
    first = Start(
        step=checkpoint.step,
        time=now,
        run_id=before.run_id if before else uuid.uuid4().hex,
        attempt=history.end.attempt + 1,
        name=encodable(name),
        host=hostname(),
        pid=os.getpid(),
        sinks=before.sinks if before else [],
        parent=parent,
        from_position=checkpoint.position,
    )
    writer = LogWriter(history.dir, first, metadata)
    config = config_at(history, checkpoint.position)
    if config and config.values != metadata.config:
        writer.write(config.model_copy(update={"step": checkpoint.step, "time": now}))
    write_config_file(history.dir, metadata)
    reason = f"{'forked at' if parent else 'rewound to'} step {checkpoint.step}"
    writer.write(End(step=checkpoint.step, time=now, status="killed", reason=reason))
    writer.close()
