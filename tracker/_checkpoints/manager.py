"""Saving checkpoints in the background, loading them, and pruning. Every rank has a manager."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracker._checkpoints import index, loading, retention, storage
from tracker._checkpoints.contents import Contents, RankState
from tracker._checkpoints.sending import ShardSender
from tracker._log.writer import LogWriter
from tracker._remote.fetching import delete_other_parts
from tracker._shared.text import describe
from tracker._shared.urls import url_of
from tracker.errors import CheckpointError
from tracker.events import Checkpoint, Goal, Position, Role, Score

if TYPE_CHECKING:
    from torch import Tensor

    from tracker._checkpoints.mending import LostTensors
    from tracker._checkpoints.writing import Writer


@dataclass(frozen=True)
class SaveRequest:
    """What a checkpoint is saved as, and where in the run."""

    step: int
    epoch: int
    #: The roles of this checkpoint, each with the number of checkpoints that may have it.
    keep: Mapping[Role, int | None]
    score: Score | None
    candidates: list[Score]
    position: Position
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
        self._sender: ShardSender | None = None
        #: The blanks of the checkpoint that the run resumes from, if a part of that is damaged.
        self.lost: LostTensors | None = None
        if ranks.rank == 0:
            storage.delete_partial_files(run_dir)

    def best(self, until_step: int | None = None) -> Checkpoint:
        """Every rank calls it."""

        def choose(_: object) -> Checkpoint:
            self.wait()
            kept = [each for each in self.kept if until_step is None or each.step <= until_step]
            if (best := index.best_of(kept)) is None:
                raise index.no_best(self._dir, self.kept)
            return best

        return self._ranks.agree_or_raise("run.load_best", None, choose)

    def choose(self, goal: Goal) -> None:
        """Makes the best of the checkpoints that were kept for each candidate score."""
        if any(each.candidates for each in self.kept):
            self.wait()
            self.kept = retention.ranked_by(self.kept, goal)
            if self._ranks.rank == 0:
                index.write_index(self._dir, [*self._abandoned, *self._stale, *self.kept])

    def add_role(self, checkpoint: Checkpoint, role: Role) -> None:
        """The index gets the role with the next save."""
        self.wait()
        self.kept = [
            each.model_copy(update={"roles": [*each.roles, role]})
            if each.path == checkpoint.path and role not in each.roles
            else each
            for each in self.kept
        ]

    def read(self, checkpoint: Checkpoint) -> Contents:
        """Opens a kept checkpoint, which may still be on its way to disk. Every rank calls it."""

        def written(_: object) -> Checkpoint:
            self.wait()
            return next((each for each in self.kept if each.path == checkpoint.path), checkpoint)

        stored = self._ranks.agree_or_raise("reading a checkpoint", None, written)
        if damaged := loading.damaged_on_ranks(self._dir, stored, self._ranks):
            raise storage.damaged(self._dir, damaged[0])
        return loading.read_on_ranks(self._dir, stored, self._ranks)

    def resume_from(self, checkpoint: Checkpoint, lost_parts: Sequence[str]) -> Contents:
        """Opens the verified checkpoint, whose parts later ones go on using. Every rank calls it."""
        if lost_parts:
            from tracker._checkpoints.mending import LostTensors

            own = [
                each
                for each in checkpoint.parts
                if each.path in lost_parts and loading.is_written_by(each.path, self._ranks)
            ]
            self.lost = LostTensors(self._dir, lost_parts, own)
        contents = loading.read_on_ranks(self._dir, checkpoint, self._ranks, self.lost)
        intact = [each for each in checkpoint.parts if each.path not in lost_parts]
        self._writer.adopt(self._dir, intact, contents.get("shared", ()))
        return contents

    def use_shards(self) -> None:
        """From now on every rank writes its own shards. Every rank calls it."""
        if not self.sharded:
            self.wait()
            if not (url := url_of(self._dir)):
                loading.require_shared_storage(self._dir, self._ranks)
            elif loading.ranks_with_other_disks(self._dir, self._ranks, 0.0):
                self._sender = ShardSender(url, self._dir)
            self.sharded = True

    @cached_property
    def _writer(self) -> "Writer":
        from tracker._checkpoints.writing import Writer

        return Writer(self._ranks.rank)

    def reserve(self, states: Callable[[], Mapping[str, Any]], step: int | None) -> None:
        """Gets the memory for a snapshot ready, so that the first save is as quick as later ones."""
        first = self._ranks.rank == 0
        if first or self.sharded:
            state, shards, _ = self._split({"objects": states()})
            self._writer.prepare(state if first else {}, shards, step)

    def copy(self, tensor: "Tensor") -> "Tensor":
        """Returns a host copy that nothing will change, for a checkpoint that may be saved later."""
        return self._writer.plain.lend(tensor.detach())

    def _split(self, state: RankState) -> tuple[RankState, dict[str, Any], list[Any]]:
        if not self.sharded:
            return state, {}, []
        from tracker._checkpoints.sharded import split

        return split(state)

    def close(self, seconds: float) -> None:
        """Frees the snapshots, and gives this rank's shards that long to reach the URL."""
        vars(self).pop("_writer", None)
        if self._sender:
            self._sender.close(seconds)

    def save(
        self,
        request: SaveRequest,
        state: RankState,
        log: LogWriter,
        announce: Callable[[Checkpoint], None],
    ) -> None:
        """Takes a snapshot and returns. Every rank calls it, after ``wait``.

        The background thread calls ``announce`` once the checkpoint is listed in the index.
        """
        from tracker._checkpoints import codec, duplicates

        self._dir, ranks, digests = log.current_dir(), self._ranks, {}
        state, shards, items = self._split(state)
        if ranks.size > 1:
            state = codec.pack(state, lambda tensor: tensor, "the state")
            digests = duplicates.digests_of(state)
            first = ranks.agree("a checkpoint's digests", None, lambda _: {*digests.values()})
            state = duplicates.without(state, digests, first) if ranks.rank else state
        writer = self._writer
        state, shards = writer.plain.take(state), writer.shards.take(shards)

        def decide(are_idle: Sequence[bool]) -> tuple[Checkpoint, bool, list[str]]:
            parts = [p.path for each in self.kept[::-1] for p in each.parts] if self._sender else []
            return self._draft(request), all(are_idle), parts

        is_idle = self._sender is not None and self._sender.is_idle
        draft, is_agreed, needed = ranks.agree("a checkpoint", is_idle, decide)
        before, self.kept = self.kept, retention.retained([*self.kept, draft], request.keep)

        def send() -> list[Any]:
            """Returns on rank 0 each rank's state and its shards' places, or its error's text."""
            try:
                writer.plain.wait()
                writer.shards.wait()
                self._prune_own_shards(needed)
                own = writer.write_shards(self._dir, draft, items, shards) if self.sharded else None
                if self._sender and own:
                    self._sender.add([each.path for each in own.files], is_agreed=is_agreed)
            except Exception as error:
                return ranks.collect(
                    f"rank {ranks.rank} could not write its shards ({describe(error)})"
                )
            return ranks.collect((state, own))

        def write() -> Checkpoint:
            began, reports = time.perf_counter(), send()
            if errors := [each for each in reports if isinstance(each, str)]:
                raise CheckpointError(errors[0])
            states = duplicates.with_shared([each[0] for each in reports], digests)
            places = [each[1] for each in reports if each[1]]
            written = writer.write(self._dir, draft, states, places, before[-1] if before else None)
            return written.model_copy(update={"write_seconds": time.perf_counter() - began})

        commit = partial(self._commit, draft, write, before, request.keep, log, announce)
        self._start(send if ranks.rank else commit)

    def _prune_own_shards(self, needed: list[str]) -> None:
        """Rank 0 cannot prune another node's disk, so there each rank does that for itself."""
        if self._sender:

            def is_own(path: str) -> bool:
                return storage.is_shard(path) and loading.is_written_by(path, self._ranks)

            self._sender.keep_only(filter(is_own, needed))
            spared = {*needed, *(part.path for each in self._abandoned for part in each.parts)}
            for file in (self._dir / storage.PARTS).glob("*.distcp"):
                path = f"{storage.PARTS}/{file.name}"
                if is_own(path) and path not in spared:
                    file.unlink(missing_ok=True)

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
            candidates=request.candidates,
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
        delete_other_parts(self._dir, {p.path for c in (*self._abandoned, *kept) for p in c.parts})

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
