"""Opening a checkpoint of either kind: in one process, or on all the ranks of a job."""

import io
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import IO, TYPE_CHECKING, Any, Protocol, TypeVar, cast

from tracker._checkpoints import storage
from tracker._checkpoints.contents import Contents, check_format, opened
from tracker._shared.files import PARTIAL, inside, write_atomically
from tracker._shared.text import describe
from tracker._shared.urls import url_of
from tracker.errors import CheckpointError
from tracker.events import Checkpoint

if TYPE_CHECKING:
    from tracker._checkpoints.mending import LostTensors

_Result = TypeVar("_Result")
_Decide = Callable[[Sequence[Any]], _Result]
#: A network file system may take this long to show a new file to another node.
_VISIBLE_SECONDS = 5.0


class Group(Protocol):
    """The ranks of the job, as ``tracker._run.distributed.ranks`` provides them."""

    rank: int
    size: int

    def agree(self, label: str, report: Any, decide: _Decide[_Result]) -> _Result: ...

    def agree_or_raise(self, label: str, report: Any, decide: _Decide[_Result]) -> _Result: ...

    def collect(self, report: _Result) -> list[_Result]: ...


def read(
    run_dir: Path,
    checkpoint: Checkpoint,
    sent: Mapping[str, bytes] = MappingProxyType({}),
    lost: "LostTensors | None" = None,
) -> Contents:
    """Opens a verified checkpoint on the CPU. Sharded tensors stay on disk until they are restored.

    ``sent`` has files that this node lacks. The tensors of the ``lost`` parts are left blank.
    """
    import torch

    from tracker._checkpoints.upgrade import upgraded

    def open_file(path: str) -> io.BufferedIOBase:
        return io.BytesIO(sent[path]) if path in sent else inside(run_dir, path).open("rb")

    def load(path: str) -> Any:
        with open_file(path) as file:
            return torch.load(cast(IO[bytes], file), map_location="cpu", weights_only=True)

    try:
        version = (stored := load(checkpoint.path))["format"]
        rest = load(checkpoint.parts[-1].path) if checkpoint.repeats else {}
    except Exception as error:
        path = run_dir / checkpoint.path
        raise CheckpointError(f"{path} is not a checkpoint: {describe(error)}") from error
    check_format(run_dir / checkpoint.path, version)
    contents = upgraded(opened(stored))
    if rest:
        pairs = zip(rest["ranks"], contents["ranks"], strict=True)
        contents["ranks"] = [own | {"objects": earlier["objects"]} for own, earlier in pairs]
        contents["shared"] = rest["shared"]
    if contents.get("shared"):
        _read_parts(checkpoint, contents, open_file, lost)
    if checkpoint.shards:
        from tracker._checkpoints.sharded import open_shards

        open_shards(run_dir, checkpoint, contents, open_file, lost)
    return contents


def _read_parts(
    checkpoint: Checkpoint,
    contents: Contents,
    open_file: Callable[[str], io.BufferedIOBase],
    lost: "LostTensors | None",
) -> None:
    import torch

    from tracker._checkpoints import tensor_files
    from tracker._checkpoints.codec import map_leaves, tag_of
    from tracker._checkpoints.sharing import SharedTensor

    listed = {each.path for each in checkpoint.parts if not storage.is_shard(each.path)}
    shared = {each[1]: SharedTensor(*each) for each in contents["shared"] if each[2] in listed}
    if lost:
        lost.tensors = [SharedTensor(*each) for each in contents["shared"] if each[2] in lost.paths]

    @cache  # what was one tensor is one again, and equal ones stay apart
    def tensor(_: int, digest: str, shape: Any, dtype: Any) -> Any:
        if digest not in shared:
            raise CheckpointError(f"{checkpoint.path} needs a part that its index does not list")
        if lost and shared[digest].path in lost.paths:
            blank = torch.empty(shape, dtype=dtype, device="cpu")
            lost.blanks[id(blank)] = blank, shared[digest]
            return blank
        with open_file(shared[digest].path) as file:
            return tensor_files.read(file, shared[digest].span)

    def fill(_: object, value: Any) -> Any:
        if tag_of(value) == "part":
            return tensor(*value["arguments"])
        return (
            value | {"arguments": map_leaves(value["arguments"], fill)} if tag_of(value) else value
        )

    contents["objects"] = map_leaves(contents["objects"], fill)
    contents["ranks"] = map_leaves(contents["ranks"], fill)


def is_written_by(path: str, ranks: Group) -> bool:
    """Whether this rank looks after a file. On fewer ranks than wrote them, each takes several."""
    return storage.writer_of(path) % ranks.size == ranks.rank


def damaged_on_ranks(run_dir: Path, checkpoint: Checkpoint, ranks: Group) -> list[str]:
    """Returns the damaged files. Every rank calls it, and checks those that it has written."""
    if checkpoint.shards and not url_of(run_dir):
        require_shared_storage(run_dir, ranks)
    files = storage.files_of(checkpoint)
    own = [each for each in files if is_written_by(each.path, ranks)]
    damaged = [each.path for each in own if not storage.obtain(run_dir, checkpoint, each)]
    return ranks.agree("checking a checkpoint", damaged, lambda lists: [*chain(*lists)])


def read_on_ranks(
    run_dir: Path,
    checkpoint: Checkpoint,
    ranks: Group,
    lost: "LostTensors | None" = None,
) -> Contents:
    """Opens a verified checkpoint on every rank. Rank 0 sends its files to a rank that lacks them."""

    def send(wanted: Sequence[list[str]]) -> dict[str, bytes]:
        return {path: inside(run_dir, path).read_bytes() for path in {*chain(*wanted)}}

    lacking = [
        each.path
        for each in (storage.files_of(checkpoint) if ranks.rank else ())
        if not (storage.is_shard(each.path) or (lost and each.path in lost.paths))
        and not storage.matches(run_dir, each)
    ]
    return read(run_dir, checkpoint, ranks.agree("loading a checkpoint", lacking, send), lost)


def ranks_with_other_disks(run_dir: Path, ranks: Group, seconds: float) -> list[int]:
    """Returns the ranks that do not see, within that time, a file that rank 0 has just written."""

    def write_probe(_: object) -> str:
        name = f"{storage.FOLDER}/.{os.urandom(8).hex()}{PARTIAL}"
        try:
            write_atomically(inside(run_dir, name), b"", durable=True)
        except OSError as error:
            raise CheckpointError(f"cannot write to {run_dir}: {error.strerror}") from None
        return name

    def check(seen: Sequence[bool]) -> list[int]:
        probe.unlink()
        return [rank for rank, found in enumerate(seen) if not found]

    if ranks.size == 1:
        return []
    probe = run_dir / ranks.agree_or_raise("checking the storage", None, write_probe)
    deadline = time.monotonic() + seconds
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
        with suppress(OSError):
            os.listdir(probe.parent)  # which makes an NFS client ask its server again
    return ranks.agree("checking the storage", probe.exists(), check)


def require_shared_storage(run_dir: Path, ranks: Group) -> None:
    if blind := ranks_with_other_disks(run_dir, ranks, _VISIBLE_SECONDS):
        raise CheckpointError(
            f"rank {', '.join(map(str, blind[:20]))} cannot see the files that rank 0 writes in "
            f"{run_dir}, and each rank writes its own shards; put the run on storage that all "
            "nodes share, or at a URL"
        )
