"""Storage for state that is sharded across ranks: a ``.pt`` file and a folder of shards beside it.

The file is a plain checkpoint in which a placeholder stands for each sharded tensor. Rank 0 writes
it last, once every rank's shards are on disk.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from tracker._checkpoints import shards, storage
from tracker._checkpoints.codec import StoredTensor, TreePath, map_leaves, tag_of, tagged
from tracker._checkpoints.contents import Contents, RankState
from tracker._shared.files import inside
from tracker.errors import CheckpointError
from tracker.events import Checkpoint, StoredFile


class RankPart(NamedTuple):
    """What a rank tells rank 0 when its shards are on disk."""

    written: shards.Written
    files: list[StoredFile]


def split(state: RankState) -> tuple[RankState, dict[str, torch.Tensor], list[Any]]:
    """Returns the state with placeholders, this rank's shards, and DCP's description of those."""
    found: dict[str, DTensor] = {}

    def take_out(path: TreePath, value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        key = ".".join(map(str, path[path[0] == "objects" :]))
        if key in found or any(placement.is_partial() for placement in value.placements):
            raise CheckpointError(
                f"{key} is a partial sum or has another's name; it cannot be saved"
            )
        found[key] = value
        dims = [getattr(placement, "dim", None) for placement in value.placements]
        return tagged("sharded", key, value.shape, value.dtype, dims)

    plain = map_leaves(state, take_out)
    items = shards.items_to_write(found)
    return plain, {item.index.fqn: found[item.index.fqn].to_local() for item in items}, items


def write_part(run_dir: Path, path: str, rank: int, items: list[Any], staged: Any) -> RankPart:
    """Writes this rank's shards. ``staged`` is the host copy of them."""
    folder = storage.shard_folder(path)
    written = shards.write(inside(run_dir, folder), rank, items, staged)
    files = [storage.describe_file(run_dir, f"{folder}/{name}") for name in written.file_names]
    return RankPart(written, files)


def finish(run_dir: Path, path: str, parts: Sequence[RankPart]) -> list[StoredFile]:
    """Completes the folder on rank 0, and returns all of its files."""
    folder = storage.shard_folder(path)
    shards.finish(inside(run_dir, folder), [part.written for part in parts])
    files = [file for part in parts for file in part.files]
    return [*files, storage.describe_file(run_dir, f"{folder}/{shards.METADATA}")]


def open_shards(run_dir: Path, checkpoint: Checkpoint, contents: Contents) -> None:
    """Puts a ``StoredTensor`` in the place of each placeholder."""
    reader = shards.ShardReader(inside(run_dir, storage.shard_folder(checkpoint.path)))

    def bind(_: TreePath, value: Any) -> Any:
        if tag_of(value) != "sharded":
            return value
        key, *layout = value["arguments"]
        return StoredTensor(partial(reader.read_into, key), *layout)

    contents["objects"] = map_leaves(contents["objects"], bind)
    contents["ranks"] = map_leaves(contents["ranks"], bind)
