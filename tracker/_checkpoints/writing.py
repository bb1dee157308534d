"""Turning a snapshot into files, without writing again what an earlier checkpoint has."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracker._checkpoints import storage, tensor_files
from tracker._checkpoints.codec import map_leaves, pack, tagged
from tracker._checkpoints.contents import Contents, RankState, assemble, enclosed, opened
from tracker._checkpoints.sharing import LEAST_BYTES, KnownFiles, SharedTensor, Sharing
from tracker._checkpoints.snapshot import Buffer, Snapshot, is_plain
from tracker._checkpoints.tensor_files import Span
from tracker._shared.files import fsync_path, inside
from tracker._shared.urls import url_of
from tracker.events import Checkpoint, StoredFile


class RankShards(NamedTuple):
    """What a rank tells rank 0 when its shards are on disk."""

    items: list[Any]
    spans: list[Span]
    files: list[StoredFile]
    shared: list[SharedTensor]


class Writer:
    """Owns one rank's snapshots, and what it knows of the files that it may use again."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.plain, self.shards = Snapshot(), Snapshot()
        self._plain_sharing, self._shard_sharing = Sharing(), Sharing()
        self._shard_files = KnownFiles()
        self._last_shards: tuple[list[Buffer], list[Span]] = [], []

    def prepare(self, state: Any, shards: Any, step: int | None) -> None:
        """Reserves memory. With ``step``, it also notes how the tensors look before training."""
        for snapshot, sharing, value in (
            (self.plain, self._plain_sharing, state),
            (self.shards, self._shard_sharing, shards),
        ):
            tensors: list[Tensor] = []
            pack(value, tensors.append, "the state")
            snapshot.reserve(tensors)
            if step is not None:
                sharing.note(tensors, step)

    def adopt(self, run_dir: Path, files: Sequence[StoredFile], shared: Sequence[Any]) -> None:
        tensors = [SharedTensor(*each) for each in shared]
        for sharing, of_shards in ((self._plain_sharing, False), (self._shard_sharing, True)):
            own = [each for each in files if storage.is_shard(each.path) == of_shards]
            sharing.adopt(run_dir, own, tensors)

    def write_shards(
        self, run_dir: Path, draft: Checkpoint, items: list[Any], staged: dict[str, Tensor]
    ) -> RankShards:
        # Buffers compare with the previous snapshot, so a save that fails must leave no file here.
        previous, self._last_shards = self._last_shards, ([], [])
        name = storage.shard_name(self._rank)
        new_path = _part_paths(draft, name)
        places, files = self._shard_sharing.share(
            run_dir, self.shards.buffers, draft.step, new_path
        )
        tensors = [staged[item.index.fqn] for item in items]
        rest = {id(each): each for each in tensors if id(each) not in places}
        # At a URL a part has a key of its own, so that each node can send its files by itself.
        in_folder = f"{storage.shard_folder(draft.path)}/{name}"
        path = storage.new_part(draft, name) if url_of(run_dir) else in_folder
        buffers = {id(each.tensor): each for each in self.shards.buffers}
        own = [buffers.get(key) or Buffer(tensor) for key, tensor in rest.items()]
        file, spans = self._unchanged_shards(run_dir, path, own, *previous) or tensor_files.write(
            run_dir, path, rest.values()
        )
        self._last_shards = own, spans
        self._shard_files.add(run_dir, file)
        found = dict(zip(rest, spans, strict=True)) | {k: each.span for k, each in places.items()}
        return RankShards(
            items,
            [found[id(t)] for t in tensors],
            [file, *files],
            self._shard_sharing.tensors_in(files),
        )

    def _unchanged_shards(
        self,
        run_dir: Path,
        path: str,
        buffers: list[Buffer],
        before: list[Buffer],
        spans: list[Span],
    ) -> tuple[StoredFile, list[Span]] | None:
        """Takes the previous file again if it has just these shards, as at the end of training."""
        is_same = buffers == before and all(each.is_unchanged for each in buffers)
        file = self._shard_files.intact(run_dir).get(spans[0].path) if spans and is_same else None
        if file is None or file.size < LEAST_BYTES:
            return None
        if storage.is_part(file.path):
            return file, spans
        if not _link(run_dir, file.path, path):
            return None
        return file.model_copy(update={"path": path}), [each._replace(path=path) for each in spans]

    def write(
        self,
        run_dir: Path,
        draft: Checkpoint,
        states: list[RankState],
        shards: Sequence[RankShards],
        previous: Checkpoint | None,
    ) -> Checkpoint:
        """Completes the checkpoint on rank 0."""
        new_path = _part_paths(draft, ".tensors")
        places, files = self._plain_sharing.share(run_dir, self.plain.buffers, draft.step, new_path)
        shared = self._plain_sharing.tensors_in(files) + [t for rank in shards for t in rank.shared]
        if shards:
            from tracker._checkpoints.shards import finish

            files += [file for rank in shards for file in rank.files]
            files.append(finish(run_dir, storage.shard_folder(draft.path), shards))
        numbers = {key: number for number, key in enumerate(places)}

        def refer(_: object, leaf: Any) -> Any:
            if not (isinstance(leaf, Tensor) and id(leaf) in places):
                return leaf
            return tagged(
                "part", numbers[id(leaf)], places[id(leaf)].digest, leaf.shape, leaf.dtype
            )

        states = map_leaves(states, refer, into_tags=True) if places else states
        contents, distinct = assemble(draft.step, draft.epoch, states), {f.path: f for f in files}
        draft = draft.model_copy(
            update={
                "parts": [each for path, each in distinct.items() if storage.is_part(path)],
                "shards": [each for path, each in distinct.items() if not storage.is_part(path)],
            }
        )
        is_repeat = previous and _has_same_objects(run_dir, previous, draft, contents)
        if previous and is_repeat and _link(run_dir, previous.path, draft.path):
            return _as_repeat(run_dir, draft, previous, contents, shared)
        main = storage.write(run_dir, draft.path, enclosed(contents, shared))
        return draft.model_copy(update={"size": main.size, "sha256": main.sha256})


def _part_paths(draft: Checkpoint, ending: str) -> Callable[[bool], str]:
    if "final" in draft.roles:
        return lambda _: ""
    return lambda is_initial: storage.new_part(draft, storage.INITIAL * is_initial + ending)


def _link(run_dir: Path, source: str, path: str) -> bool:
    target = inside(run_dir, path)
    with suppress(OSError):  # some file systems have no hard links
        target.parent.mkdir(exist_ok=True)
        target.unlink(missing_ok=True)
        os.link(inside(run_dir, source), target)
        fsync_path(target.parent)
        return True
    return False


def _has_same_objects(
    run_dir: Path, previous: Checkpoint, draft: Checkpoint, contents: Contents
) -> bool:
    def place(each: Checkpoint) -> tuple[int, ...]:
        return each.step, each.epoch, each.position.attempt

    def objects(of: Contents) -> list[Any]:
        return [of["objects"], *(each["objects"] for each in of["ranks"])]

    if place(previous) != place(draft) or previous.size < LEAST_BYTES:
        return False
    with suppress(Exception):  # a file that cannot be read is not used again
        load = partial(torch.load, map_location="cpu", weights_only=True, mmap=True)
        is_same = _is_same(objects(opened(load(inside(run_dir, previous.path)))), objects(contents))
        return is_same and storage.matches(run_dir, storage.files_of(previous)[0])
    return False


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, Tensor):
        return is_plain(one) and is_plain(other) and tensor_files.have_same_bytes(one, other)
    if isinstance(one, dict):
        return [*one] == [*other] and all(map(_is_same, one.values(), other.values()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return repr(one) == repr(other)


def _as_repeat(
    run_dir: Path,
    draft: Checkpoint,
    previous: Checkpoint,
    contents: Contents,
    shared: list[SharedTensor],
) -> Checkpoint:
    """The file stays one that ``torch.load`` reads, and a small part has the rest of the state."""
    ranks = [{k: v for k, v in each.items() if k != "objects"} for each in contents["ranks"]]
    rest = {"ranks": ranks, "shared": [tuple(each) for each in shared]}
    part = storage.write(run_dir, storage.new_part(draft, ".pt"), rest)
    same = {"size": previous.size, "sha256": previous.sha256}
    origin = {"repeats": previous.repeats or previous.path, "parts": [*draft.parts, part]}
    return draft.model_copy(update=same | origin)
