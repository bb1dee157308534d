"""Writing checkpoints in the background, one at a time, and pruning after each."""

import hashlib
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from tracker._checkpoints.index import FOLDER, retained, write_index
from tracker._log.writer import LogWriter
from tracker._shared.files import PARTIAL, inside, replacing
from tracker._shared.text import describe
from tracker.errors import CheckpointError
from tracker.events import Checkpoint, Role, Score

if TYPE_CHECKING:
    from tracker._checkpoints.snapshot import Snapshot


class Saver:
    """``kept`` are the surviving history's checkpoints; ``abandoned`` ones are never pruned."""

    def __init__(
        self,
        run_dir: Path,
        kept: list[Checkpoint],
        abandoned: list[Checkpoint],
        log: LogWriter,
    ) -> None:
        #: As it will be once the save in flight is done.
        self.kept = kept
        self.error: CheckpointError | None = None
        self._dir = run_dir
        self._abandoned = abandoned
        self._log = log
        #: Called on the writer's thread with each checkpoint that has become whole.
        self.announce: Callable[[Checkpoint], None] = lambda checkpoint: None
        self._thread: threading.Thread | None = None

    def clear_partial_files(self) -> None:
        """Removes what a killed save left."""
        leftovers = inside(self._dir, FOLDER).glob(f".*{PARTIAL}")
        self.delete(f"{FOLDER}/{leftover.name}" for leftover in leftovers)

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            if Path(path).parent == Path(FOLDER):  # the index is data: it cannot name other files
                with suppress(OSError):
                    (self._dir / path).unlink()

    def wait(self) -> None:
        """Returns once no save is in flight, or raises the error of the one that failed."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        if self.error is not None:
            error, self.error = self.error, None
            raise error

    def path_for(self, epoch: int, step: int, score: Score | None, final: bool) -> str:
        stem = f"{FOLDER}/epoch={epoch:04d}-step={step:08d}"
        if score:
            name = re.sub(r"[^A-Za-z0-9]+", "_", score.name)[:60]
            stem += f"-{name}={score.value:.6g}"
        stem += "-final" if final else ""
        taken = {checkpoint.path for checkpoint in [*self.kept, *self._abandoned]}
        names = (f"{stem}.pt" if n == 1 else f"{stem}-v{n}.pt" for n in range(1, len(taken) + 2))
        return next(name for name in names if name not in taken)

    @cached_property
    def _snapshot(self) -> "Snapshot":
        from tracker._checkpoints.snapshot import Snapshot

        return Snapshot()

    def release_memory(self) -> None:
        vars(self).pop("_snapshot", None)

    def reserve(self, objects: Mapping[str, Any]) -> None:
        """Gets the memory for saving such state ready, without holding the loop."""
        from tracker._checkpoints.codec import pack

        tensors: list[Any] = []
        for name, state in objects.items():
            pack(state, tensors.append, name)
        self._snapshot.reserve(tensors)

    def save(
        self,
        draft: Checkpoint,
        objects: Mapping[str, Any],
        extra: Mapping[str, Any],
        keep: Mapping[Role, int | None],
    ) -> None:
        """Snapshots ``objects`` and returns. ``extra`` is packed already. Call ``wait`` first."""
        from tracker._checkpoints.codec import pack
        from tracker._checkpoints.state import FORMAT

        snapshot = self._snapshot
        snapshot.begin()
        try:
            contents = {"format": FORMAT, "step": draft.step, "epoch": draft.epoch, **extra}
            contents["objects"] = {
                name: pack(s, snapshot.copy, name) for name, s in objects.items()
            }
        finally:
            snapshot.end()
        before, self.kept = self.kept, retained([*self.kept, draft], keep)
        arguments = (snapshot, contents, draft, before, keep)
        thread = threading.Thread(None, self._write, "tracker-save", arguments, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the interpreter is exiting
            self._write(*arguments)
        else:
            self._thread = thread

    def _write(
        self,
        snapshot: "Snapshot",
        contents: dict[str, Any],
        draft: Checkpoint,
        before: list[Checkpoint],
        keep: Mapping[Role, int | None],
    ) -> None:
        try:
            snapshot.wait()
            whole = draft.model_copy(update=_write_file(inside(self._dir, draft.path), contents))
            # The event goes first: if the index never follows, the resume abandons it again.
            self._log.write(whole)
            self._log.sync()
            kept = retained([*before, whole], keep)
            write_index(self._dir, sorted([*self._abandoned, *kept], key=lambda c: c.position))
        except Exception as error:
            self.kept = before
            self.error = CheckpointError(
                f"could not save {self._dir / draft.path}: {describe(error)}. Earlier checkpoints "
                "are intact: put this right, then run the same command again"
            )
            self.error.__cause__ = error
            return
        self.kept = kept
        self.announce(whole)
        self.delete({c.path for c in [*before, whole]} - {c.path for c in kept})


class _HashingFile:
    def __init__(self, file: BinaryIO) -> None:
        self.digest = hashlib.sha256()
        self.error: OSError | None = None
        self._file = file

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        try:
            return self._file.write(data)
        except OSError as error:
            self.error = self.error or error
            raise

    def flush(self) -> None:
        self._file.flush()


def _write_file(path: Path, contents: dict[str, Any]) -> dict[str, Any]:
    import torch

    with replacing(path, durable=True) as file:
        hashing: Any = _HashingFile(file)
        try:
            torch.save(contents, hashing)
        except RuntimeError as error:  # torch hides a full disk behind "unexpected pos"
            raise hashing.error or error from None
        return {"size": file.tell(), "sha256": hashing.digest.hexdigest()}
