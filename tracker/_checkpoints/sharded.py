"""Storage for state that is sharded across ranks: a ``.pt`` file and a folder of shards beside it.

The file is a plain checkpoint in which a placeholder stands for each sharded tensor. Rank 0 writes
it last, once every rank's shards are on disk.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from tracker._checkpoints import shards, storage
from tracker._checkpoints.codec import StoredTensor, TreePath, map_leaves, tag_of, tagged
from tracker._checkpoints.contents import GRADIENTS, SHARDED_FORMAT, Contents
from tracker._shared.files import inside
from tracker.errors import CheckpointError
from tracker.events import Checkpoint, StoredFile

Buffers = dict[str, dict[str, torch.Tensor]]


class RankPart(NamedTuple):
    """What a rank tells rank 0 when its shards are on disk."""

    written: shards.Written
    files: list[StoredFile]
    buffers: Buffers


def split(states: Mapping[str, Any], rank: int) -> tuple[dict[str, Any], list[Any]]:
    """Returns what this rank must copy to the host, and DCP's description of its shards."""
    found: dict[str, DTensor] = {}

    def take_out(path: TreePath, value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        key = ".".join(map(str, path))
        if key in found or any(placement.is_partial() for placement in value.placements):
            raise CheckpointError(
                f"{key} is a partial sum or has another's name; it cannot be saved"
            )
        found[key] = value
        dims = [getattr(placement, "dim", None) for placement in value.placements]
        return tagged("sharded", key, value.shape, value.dtype, dims)

    objects = map_leaves(dict(states), take_out)
    items = shards.items_to_write(found)
    # FSDP does not keep buffers such as BatchNorm's in step, so each rank's own are saved.
    buffers = {
        name: {key: value for key, value in state.items() if type(value) is torch.Tensor}
        for name, state in states.items()
        if isinstance(state, Mapping) and any(isinstance(each, DTensor) for each in state.values())
    }
    local = {item.index.fqn: found[item.index.fqn].to_local() for item in items}
    return {"objects": {} if rank else objects, "shards": local, "buffers": buffers}, items


def write_part(run_dir: Path, path: str, rank: int, items: list[Any], staged: Any) -> RankPart:
    """Writes this rank's shards. ``staged`` is the host copy of what ``split`` returned."""
    folder = storage.shard_folder(path)
    written = shards.write(inside(run_dir, folder), rank, items, staged["shards"])
    files = [storage.describe_file(run_dir, f"{folder}/{name}") for name in written.file_names]
    return RankPart(written, files, staged["buffers"])


def write(
    run_dir: Path, draft: Checkpoint, contents: Contents, parts: Sequence[RankPart]
) -> Checkpoint:
    """Completes the checkpoint on rank 0."""
    folder = storage.shard_folder(draft.path)
    shards.finish(inside(run_dir, folder), [part.written for part in parts])
    files = [file for part in parts for file in part.files]
    files.append(storage.describe_file(run_dir, f"{folder}/{shards.METADATA}"))
    contents["format"] = SHARDED_FORMAT
    contents["gradients"] = contents["objects"].pop(GRADIENTS, {})
    contents["buffers"] = [_differing(part.buffers, parts[0].buffers) for part in parts]
    return storage.write(run_dir, draft.model_copy(update={"shards": files}), contents)


def _differing(own: Buffers, first: Buffers) -> Buffers:
    return {
        name: {key: value for key, value in state.items() if not value.equal(first[name][key])}
        for name, state in own.items()
    }


def open_shards(run_dir: Path, checkpoint: Checkpoint, contents: Contents) -> None:
    """Puts a ``StoredTensor`` in the place of each placeholder."""
    reader = shards.ShardReader(inside(run_dir, storage.shard_folder(checkpoint.path)))

    def bind(_: TreePath, value: Any) -> Any:
        if tag_of(value) != "sharded":
            return value
        key, *layout = value["arguments"]
        return StoredTensor(partial(reader.read_into, key), *layout)

    contents["objects"] = map_leaves(contents["objects"], bind)
    contents["gradients"] = map_leaves(contents["gradients"], bind)
