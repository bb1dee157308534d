"""Saving checkpoints in the background, loading them, and pruning. Every rank has a manager."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracker._checkpoints import index, loading, retention, storage
from tracker._checkpoints.contents import FORMAT, Contents
from tracker._log.writer import LogWriter
from tracker._shared.text import describe
from tracker.errors import CheckpointError
from tracker.events import Checkpoint, Position, Role, Score

if TYPE_CHECKING:
    from tracker._checkpoints.snapshot import Snapshot

#: Returns the attached objects' state dicts. Only a rank that writes them calls it.
States = Callable[[], Mapping[str, Any]]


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
    #: When the loop stopped for this save, by ``time.perf_counter``.
    began: float


class CheckpointManager:
    """Owns the list of checkpoints, the save in flight and its memory. Rank 0 keeps the index."""

    def __init__(
        self,
        run_dir: Path,
        ranks: loading.Group,
        kept: Sequence[Checkpoint] = (),
        abandoned: Sequence[Checkpoint] = (),
        stale: Sequence[Checkpoint] = (),
    ) -> None:
        """``abandoned`` checkpoints are never pruned, and ``stale`` ones go with the next save."""
        #: The surviving history's checkpoints, as they will be once the save in flight is done.
        self.kept = list(kept)
        #: The failure of the last save, until ``wait`` has raised it.
        self.error: CheckpointError | None = None
        self.sharded = self._swept = False
        self._dir, self._ranks = run_dir, ranks
        self._abandoned, self._stale = abandoned, stale
        self._thread: threading.Thread | None = None
        if ranks.rank == 0:
            storage.delete_partial_files(run_dir)

    def read_best(self) -> tuple[Checkpoint, Contents]:
        def choose(_: object) -> Checkpoint:
            self.wait()
            if (best := index.best_of(self.kept)) is None:
                raise index.not_found(self._dir, "with a watched value", self.kept)
            return best

        best = self._ranks.agree_or_raise("run.load_best", None, choose)
        return best, self.read(best)

    def read(self, checkpoint: Checkpoint) -> Contents:
        """Opens a kept checkpoint, which may still be on its way to disk. Every rank calls it."""

        def written(_: object) -> Checkpoint:
            self.wait()
            return next((each for each in self.kept if each.path == checkpoint.path), checkpoint)

        stored = self._ranks.agree_or_raise("reading a checkpoint", None, written)
        if not loading.verify_on_ranks(self._dir, stored, self._ranks):
            raise storage.damaged(self._dir, stored)
        return loading.read_on_ranks(self._dir, stored, self._ranks)

    def use_shards(self) -> None:
        """From now on every rank writes its own shards. Every rank calls it."""
        if not self.sharded:
            self.wait()
            loading.require_shared_storage(self._dir, self._ranks)
            self.sharded = True

    @cached_property
    def _snapshot(self) -> "Snapshot":
        from tracker._checkpoints.snapshot import Snapshot

        return Snapshot()

    def reserve(self, states: States) -> None:
        """Gets the memory for a snapshot ready, so that the first save is as quick as later ones."""
        self._snapshot.reserve(self._own_part(states)[0])

    def _own_part(self, states: States) -> tuple[Mapping[str, Any], list[Any]]:
        """Returns what this rank must copy to the host, and the list of its shards."""
        if not self.sharded:
            return (states() if self._ranks.rank == 0 else {}), []
        from tracker._checkpoints.sharded import split

        return split(states(), self._ranks.rank)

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
        self._dir = log.current_dir()
        tensors, items = self._own_part(states)
        staged = self._snapshot.take(tensors)

        def begin(loops: Sequence[dict[str, Any]]) -> str:
            contents = Contents(
                format=FORMAT,
                step=request.step,
                epoch=request.epoch,
                ranks=list(loops),
                repeats=request.repeats,
                plugins=request.plugins,
                objects=staged["objects"] if self.sharded else staged,
            )
            draft, before = self._draft(request), self.kept
            self.kept = retention.retained([*before, draft], request.keep)
            write = partial(self._write_files, draft, contents, items, staged)
            self._start(partial(self._commit, draft, write, before, request.keep, log, announce))
            return draft.path

        path = self._ranks.agree("a checkpoint", request.loop, begin)
        if self.sharded and self._ranks.rank != 0:
            self._start(partial(self._write_shards, path, items, staged))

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
            seconds=time.perf_counter() - request.began,
            size=0,
            sha256="",
        )

    def _start(self, write: Callable[[], object]) -> None:
        thread = threading.Thread(target=write, name="tracker-save", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the interpreter is exiting
            write()
        else:
            self._thread = thread

    def _write_shards(self, path: str, items: list[Any], staged: Any) -> list[Any]:
        """Returns on rank 0 what each rank has written, or the text of its error."""
        from tracker._checkpoints.sharded import write_part

        rank = self._ranks.rank
        try:
            self._snapshot.wait()
            part: object = write_part(self._dir, path, rank, items, staged)
        except Exception as error:
            part = f"rank {rank} could not write its shards ({describe(error)})"
        return self._ranks.collect(part)

    def _write_files(
        self, draft: Checkpoint, contents: Contents, items: list[Any], staged: Any
    ) -> Checkpoint:
        if not self.sharded:
            self._snapshot.wait()
            return storage.write(self._dir, draft, contents)
        from tracker._checkpoints import sharded

        parts = self._write_shards(draft.path, items, staged)
        if errors := [part for part in parts if isinstance(part, str)]:
            raise CheckpointError(errors[0])
        return sharded.write(self._dir, draft, contents, parts)

    def _commit(
        self,
        draft: Checkpoint,
        write: Callable[[], Checkpoint],
        before: list[Checkpoint],
        keep: Mapping[Role, int | None],
        log: LogWriter,
        announce: Callable[[Checkpoint], None],
    ) -> None:
        try:
            self._dir = log.current_dir()
            if not log.is_in_place:
                raise FileNotFoundError("the run's folder was deleted, or moved to another disk")
            written = write()
            # The event goes first. If the index never follows, the resume abandons it again.
            log.write(written)
            log.sync()
            kept = retention.retained([*before, written], keep)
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
        if not self._swept:
            self._swept = True
            storage.delete_unlisted(self._dir, {each.path for each in (*self._abandoned, *kept)})
        announce(written)
        staying = {each.path for each in kept}
        for each in (*stale, *before, written):
            if each.path not in staying:
                storage.delete(self._dir, each.path)

    def wait(self) -> None:
        """Returns once this rank has no save in flight, or raises the error of one that failed."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        if self.error is not None:
            error, self.error = self.error, None
            raise error

    def wait_on_all_ranks(self, label: str) -> None:
        self._ranks.agree_or_raise(label, None, lambda _: self.wait())
