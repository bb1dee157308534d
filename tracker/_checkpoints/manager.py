"""Saving checkpoints in the background, loading them, and pruning. Every rank has a manager."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from tracker._checkpoints import index, storage
from tracker._checkpoints.contents import FORMAT, Contents
from tracker._log.writer import LogWriter
from tracker._shared.files import inside
from tracker._shared.text import describe
from tracker.errors import CheckpointError
from tracker.events import Checkpoint, Position, Role, Score

if TYPE_CHECKING:
    from tracker._checkpoints.snapshot import Snapshot

_Result = TypeVar("_Result")
#: Returns the attached objects' state dicts. Only a rank that writes them calls it.
States = Callable[[], Mapping[str, Any]]


class Group(Protocol):
    """The ranks of the job, as ``tracker._run.distributed.ranks`` provides them."""

    rank: int

    def agree(
        self, label: str, report: Any, decide: Callable[[Sequence[Any]], _Result]
    ) -> _Result: ...

    def agree_or_raise(
        self, label: str, report: Any, decide: Callable[[Sequence[Any]], _Result]
    ) -> _Result: ...


@dataclass(frozen=True)
class SaveRequest:
    """One rank's part of a checkpoint, apart from the attached objects. The state is packed."""

    step: int
    epoch: int
    #: The roles of this checkpoint, each with the number of checkpoints that may have it.
    keep: Mapping[Role, int | None]
    score: Score | None
    position: Position
    loop: dict[str, Any]
    repeats: Any
    plugins: dict[str, Any]


class CheckpointManager:
    """Owns the list of checkpoints, the save in flight and its memory. Rank 0 keeps the index."""

    def __init__(
        self,
        run_dir: Path,
        ranks: Group,
        kept: Sequence[Checkpoint] = (),
        abandoned: Sequence[Checkpoint] = (),
        stale: Sequence[Checkpoint] = (),
    ) -> None:
        """``abandoned`` checkpoints are never pruned, and ``stale`` ones go with the next save."""
        #: The surviving history's checkpoints, as they will be once the save in flight is done.
        self.kept = list(kept)
        #: The failure of the last save, until ``wait`` has raised it.
        self.error: CheckpointError | None = None
        self._dir, self._ranks = run_dir, ranks
        self._abandoned, self._stale = abandoned, stale
        self._thread: threading.Thread | None = None
        if ranks.rank == 0:
            storage.delete_partial_files(run_dir)

    def read(self, checkpoint: Checkpoint) -> Contents:
        """Loads a checkpoint that rank 0 has verified. Every rank calls it.

        Nodes need not share a disk, so rank 0 sends the file if another rank cannot see it.
        """

        def send_if_needed(have_it: Sequence[bool]) -> bytes | None:
            return None if all(have_it) else inside(self._dir, checkpoint.path).read_bytes()

        has_it = self._ranks.rank == 0 or storage.is_intact(self._dir, checkpoint)
        data = self._ranks.agree("loading a checkpoint", has_it, send_if_needed)
        return storage.read(self._dir, checkpoint, None if has_it else data)

    def read_best(self) -> Contents:
        def choose(_: object) -> Checkpoint:
            self.wait()
            if (best := index.best_of(self.kept)) is None:
                raise index.not_found(self._dir, "with a watched value", self.kept)
            return storage.require_intact(self._dir, best)

        return self.read(self._ranks.agree_or_raise("run.load_best", None, choose))

    @cached_property
    def _snapshot(self) -> "Snapshot":
        from tracker._checkpoints.snapshot import Snapshot

        return Snapshot()

    def reserve(self, states: States) -> None:
        """Gets the memory for a snapshot ready, so that the first save is as quick as later ones."""
        if self._ranks.rank == 0:
            self._snapshot.reserve(states())

    def release_memory(self) -> None:
        vars(self).pop("_snapshot", None)

    def save(
        self,
        request: SaveRequest,
        states: States,
        log: LogWriter,
        announce: Callable[[Checkpoint], None],
    ) -> None:
        """Takes a snapshot and returns. Every rank calls it, after ``wait``.

        The background thread calls ``announce`` once the checkpoint is listed in the index.
        """

        def begin(loops: Sequence[dict[str, Any]]) -> None:
            contents = Contents(
                format=FORMAT,
                step=request.step,
                epoch=request.epoch,
                ranks=list(loops),
                repeats=request.repeats,
                plugins=request.plugins,
                objects=self._snapshot.take(states()),
            )
            draft, before = self._draft(request), self.kept
            self.kept = index.retained([*before, draft], request.keep)
            self._start(partial(self._write, draft, contents, before, request.keep, log, announce))

        self._ranks.agree("a checkpoint", request.loop, begin)

    def _draft(self, request: SaveRequest) -> Checkpoint:
        taken = {each.path for each in (*self.kept, *self._abandoned, *self._stale)}
        final = "final" in request.keep
        return Checkpoint(
            step=request.step,
            time=time.time(),
            path=storage.new_path(request.epoch, request.step, request.score, final, taken),
            epoch=request.epoch,
            roles=list(request.keep),
            score=request.score,
            position=request.position,
            size=0,
            sha256="",
        )

    def _start(self, write: Callable[[], None]) -> None:
        thread = threading.Thread(target=write, name="tracker-save", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the interpreter is exiting
            write()
        else:
            self._thread = thread

    def _write(
        self,
        draft: Checkpoint,
        contents: Contents,
        before: list[Checkpoint],
        keep: Mapping[Role, int | None],
        log: LogWriter,
        announce: Callable[[Checkpoint], None],
    ) -> None:
        try:
            self._snapshot.wait()
            written = storage.write(self._dir, draft, contents)
            # The event goes first. If the index never follows, the resume abandons it again.
            log.write(written)
            log.sync()
            kept = index.retained([*before, written], keep)
            index.write_index(self._dir, [*self._abandoned, *kept])
        except Exception as error:
            self.kept = before
            self.error = CheckpointError(
                f"could not save {self._dir / draft.path}: {describe(error)}. Earlier checkpoints "
                "are intact: put this right, then run the same command again"
            )
            self.error.__cause__ = error
            return
        self.kept, stale, self._stale = kept, self._stale, ()
        announce(written)
        staying = {each.path for each in kept}
        for each in (*stale, *before, written):
            if each.path not in staying:
                storage.delete(self._dir, each)

    def wait(self) -> None:
        """Returns once this rank has no save in flight, or raises the error of one that failed."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        if self.error is not None:
            error, self.error = self.error, None
            raise error

    def wait_on_all_ranks(self, label: str) -> None:
        self._ranks.agree(label, None, lambda _: self.wait())
