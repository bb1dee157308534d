"""Storage for state that is sharded across ranks: a ``.pt`` file and a folder of shards beside it.

The file is a plain checkpoint in which a placeholder stands for each sharded tensor. Rank 0 writes
it last, once every rank's shards are on disk.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tracker._checkpoints import shards
from tracker._checkpoints.codec import StoredTensor, TreePath, map_leaves, tag_of, tagged
from tracker._checkpoints.contents import Contents, RankState
from tracker._checkpoints.mending import LostTensors
from tracker.errors import CheckpointError
from tracker.events import Checkpoint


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


def open_shards(
    run_dir: Path,
    checkpoint: Checkpoint,
    contents: Contents,
    open_file: Callable[[str], Any],
    lost: LostTensors | None,
) -> None:
    """Puts a ``StoredTensor`` in the place of each placeholder."""
    reader = shards.ShardReader(run_dir, checkpoint, open_file, lost)

    def bind(_: TreePath, value: Any) -> Any:
        if tag_of(value) != "sharded":
            return value
        key, *layout = value["arguments"]
        return StoredTensor(partial(reader.read_into, key), *layout)

    contents["objects"] = map_leaves(contents["objects"], bind)
    contents["ranks"] = map_leaves(contents["ranks"], bind)
