"""The sharded tensors of a checkpoint, in a folder that ``torch.distributed.checkpoint`` writes.

The folder is an ordinary DCP checkpoint, whose metadata may point into the run's parts. Its planners
and its file classes are called directly, because ``dcp.save`` and ``dcp.load`` use collectives, which
a background thread must not do.
"""

import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter, _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor

from tracker._checkpoints import storage
from tracker._checkpoints.mending import LostTensors
from tracker._shared.files import fsync_path, inside
from tracker.errors import CheckpointError
from tracker.events import Checkpoint, StoredFile

METADATA = ".metadata"


def items_to_write(tensors: Mapping[str, DTensor]) -> list[WriteItem]:
    """Lists this rank's shards. Of several ranks that hold the same one, the first writes it."""

    def is_first_replica(tensor: DTensor) -> bool:
        coordinates = tensor.device_mesh.get_coordinate()
        pairs = zip(tensor.placements, coordinates or (), strict=False)
        return coordinates is not None and not any(p.is_replicate() and at for p, at in pairs)

    own = {key: tensor for key, tensor in tensors.items() if is_first_replica(tensor)}
    return [item for key, each in own.items() for item in each.__create_write_items__(key, each)]


def finish(run_dir: Path, folder: str, ranks: Sequence[Any]) -> StoredFile:
    """Checks that the ranks' ``RankShards`` cover each tensor, and writes the metadata."""
    plans = [SavePlan(each.items) for each in ranks]
    _, metadata = DefaultSavePlanner(flatten_state_dict=False).create_global_plan(plans)
    results = [
        WriteResult(item.index, length, _StorageInfo(os.path.relpath(path, folder), offset, length))
        for each in ranks
        for item, (path, offset, length) in zip(each.items, each.spans, strict=True)
    ]
    (target := inside(run_dir, folder)).mkdir(parents=True, exist_ok=True)
    FileSystemWriter(target).finish(metadata, [results])
    fsync_path(target)
    return storage.describe_file(run_dir, f"{folder}/{METADATA}")


class _MetadataUnpickler(pickle.Unpickler):
    """DCP's metadata is a pickle. This reads it with only the plain data classes that it needs."""

    _ALLOWED = frozenset(
        {
            *(
                f"torch.distributed.checkpoint.metadata.{name}"
                for name in (
                    *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata"),
                    *("ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
                )
            ),
            "torch.distributed.checkpoint.filesystem._StorageInfo",
            "torch.serialization._get_layout",
            "torch.Size",
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return os.path.join  # this is where it was saved, which nothing uses
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or f"{module}.{name}" in self._ALLOWED:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is not data")


class ShardReader:
    """Reads tensors, or the parts of them that this rank needs. It owns the folder's metadata."""

    def __init__(
        self,
        run_dir: Path,
        checkpoint: Checkpoint,
        open_file: Callable[[str], Any],
        lost: LostTensors | None,
    ) -> None:
        self._dir, self._checkpoint, self._open = run_dir.absolute(), checkpoint, open_file
        self._lost = lost
        self._files = {str(self._dir / each.path): each for each in storage.files_of(checkpoint)}

    @cached_property
    def _metadata(self) -> Metadata:
        folder = storage.shard_folder(self._checkpoint.path)
        try:
            with self._open(f"{folder}/{METADATA}") as file:
                metadata: Metadata = _MetadataUnpickler(file).load()
            places = {place.relative_path for place in metadata.storage_data.values()}
            paths = {
                each: inside(self._dir, os.path.normpath(f"{folder}/{each}")) for each in places
            }
            if unlisted := {*map(str, paths.values())} - self._files.keys():
                raise ValueError(f"it names {min(unlisted)}, which is no file of this checkpoint")
            for key, place in metadata.storage_data.items():
                path = str(paths[place.relative_path])
                metadata.storage_data[key] = _StorageInfo(path, place.offset, place.length)
        except Exception as error:
            name = self._dir / folder / METADATA
            raise CheckpointError(f"{name} is not a checkpoint's metadata: {error}") from error
        return metadata

    def read_into(self, key: str, target: torch.Tensor) -> None:
        planner = DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner({key: target}, self._metadata)
        plan = planner.create_local_plan()
        places = [self._metadata.storage_data[item.storage_index] for item in plan.items]
        for place in places:
            file, lost = self._files[place.relative_path], self._lost
            if lost and file.path in lost.paths:
                if len(places) == 1 and lost.is_in(target, file.path, place.offset):
                    return
                if not storage.matches(self._dir, file):  # it may have been written again
                    raise lost.error(file.path)
            # At a URL, a node has at first only the shards that it has written itself.
            is_here = os.path.exists(place.relative_path)
            if not (is_here or storage.obtain(self._dir, self._checkpoint, file)):
                raise CheckpointError(f"{file.path} is neither on this node nor at the run's URL")
        reader = FileSystemReader(self._dir)
        reader.set_up_storage_reader(self._metadata, False)
        reader.read_data(plan, planner).wait()
