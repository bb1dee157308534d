"""The sharded tensors of a checkpoint, in a folder that ``torch.distributed.checkpoint`` writes.

The folder is an ordinary DCP checkpoint. Its planners and its file classes are called directly,
because ``dcp.save`` and ``dcp.load`` use collectives, which a background thread must not do.
"""

import os
import pickle
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.tensor import DTensor

from tracker._shared.files import fsync_path, inside
from tracker.errors import CheckpointError

METADATA = ".metadata"


class Written(NamedTuple):
    """What one rank has written. Rank 0 makes the folder's metadata from all of these."""

    plan: SavePlan
    results: list[Any]

    @property
    def file_names(self) -> set[str]:
        return {result.storage_data.relative_path for result in self.results}


def items_to_write(tensors: Mapping[str, DTensor]) -> list[WriteItem]:
    """Lists this rank's shards. Of several ranks that hold the same one, the first writes it."""

    def is_first_replica(tensor: DTensor) -> bool:
        coordinates = tensor.device_mesh.get_coordinate()
        pairs = zip(tensor.placements, coordinates or (), strict=False)
        return coordinates is not None and not any(p.is_replicate() and at for p, at in pairs)

    own = {key: tensor for key, tensor in tensors.items() if is_first_replica(tensor)}
    return [item for key, each in own.items() for item in each.__create_write_items__(key, each)]


class _StagedPlanner(DefaultSavePlanner):
    """Hands the writer the host copy of each shard."""

    def __init__(self, staged: Mapping[str, torch.Tensor]) -> None:
        super().__init__(flatten_state_dict=False)
        self._staged = staged

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._staged[write_item.index.fqn]


def _writer(folder: Path) -> FileSystemWriter:
    # Copying ahead would use a CUDA stream, and the shards are on the host already.
    return FileSystemWriter(folder, per_thread_copy_ahead=0)


def write(
    folder: Path, rank: int, items: list[WriteItem], staged: Mapping[str, torch.Tensor]
) -> Written:
    """Writes and syncs one rank's shards."""
    folder.mkdir(parents=True, exist_ok=True)
    writer = _writer(folder)
    plan = writer.prepare_global_plan([SavePlan(items)] * (rank + 1))[rank]  # which names the file
    return Written(plan, writer.write_data(plan, _StagedPlanner(staged)).wait())


def finish(folder: Path, parts: Sequence[Written]) -> None:
    """Checks that the ranks' shards cover each tensor, and writes the metadata."""
    _, metadata = _StagedPlanner({}).create_global_plan([part.plan for part in parts])
    _writer(folder).finish(metadata, [part.results for part in parts])
    fsync_path(folder)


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

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _metadata(self) -> Metadata:
        path = inside(self._folder, METADATA)
        try:
            with path.open("rb") as file:
                metadata: Metadata = _MetadataUnpickler(file).load()
            for name in {place.relative_path for place in metadata.storage_data.values()}:
                inside(self._folder, name)
        except Exception as error:
            raise CheckpointError(f"{path} is not a checkpoint's metadata: {error}") from error
        return metadata

    def read_into(self, key: str, target: torch.Tensor) -> None:
        planner = DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner({key: target}, self._metadata)
        reader = FileSystemReader(self._folder)
        reader.set_up_storage_reader(self._metadata, False)
        reader.read_data(planner.create_local_plan(), planner).wait()
