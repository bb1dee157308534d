"""Opening a checkpoint of either kind: in one process, or on all the ranks of a job."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

from tracker._checkpoints import storage
from tracker._checkpoints.contents import Contents
from tracker._shared.files import PARTIAL, inside, write_atomically
from tracker.errors import CheckpointError
from tracker.events import Checkpoint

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


def read(run_dir: Path, checkpoint: Checkpoint, data: bytes | None = None) -> Contents:
    """Opens a verified checkpoint. Sharded tensors stay on disk until they are restored."""
    contents = storage.read(run_dir, checkpoint, data)
    if checkpoint.shards:
        from tracker._checkpoints.sharded import open_shards

        open_shards(run_dir, checkpoint, contents)
    return contents


def verify_on_ranks(run_dir: Path, checkpoint: Checkpoint, ranks: Group) -> bool:
    """Whether the checkpoint is intact. Every rank calls it, and checks its share of the files."""
    if checkpoint.shards:
        require_shared_storage(run_dir, ranks)
    files = storage.files_of(checkpoint)[ranks.rank :: ranks.size]
    intact = all(storage.obtain(run_dir, checkpoint, file) for file in files)
    return ranks.agree("checking a checkpoint", intact, all)


def read_on_ranks(run_dir: Path, checkpoint: Checkpoint, ranks: Group) -> Contents:
    """Opens a verified checkpoint on every rank.

    Nodes need no shared disk for a plain one, so rank 0 sends the file if a rank cannot see it.
    """

    def send_if_needed(have_it: Sequence[bool]) -> bytes | None:
        return None if all(have_it) else inside(run_dir, checkpoint.path).read_bytes()

    has_it = ranks.rank == 0 or storage.matches(run_dir, storage.files_of(checkpoint)[0])
    data = ranks.agree("loading a checkpoint", has_it, send_if_needed)
    return read(run_dir, checkpoint, None if has_it else data)


def require_shared_storage(run_dir: Path, ranks: Group) -> None:
    """Raises on every rank unless all of them see a file that rank 0 has just written."""

    def write_probe(_: object) -> str:
        name = f"{storage.FOLDER}/.{os.urandom(8).hex()}{PARTIAL}"
        try:
            write_atomically(inside(run_dir, name), b"", durable=True)
        except OSError as error:
            raise CheckpointError(f"cannot write to {run_dir}: {error.strerror}") from None
        return name

    def check(seen: Sequence[bool]) -> None:
        probe.unlink()
        if blind := [str(rank) for rank, found in enumerate(seen) if not found]:
            raise CheckpointError(
                f"rank {', '.join(blind[:20])} cannot see the files that rank 0 writes in {run_dir}, "
                "and each rank writes its own shards; put the run on storage that all nodes share"
            )

    if ranks.size == 1:
        return
    probe = run_dir / ranks.agree_or_raise("checking the storage", None, write_probe)
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
        with suppress(OSError):
            os.listdir(probe.parent)  # which makes an NFS client ask its server again
    ranks.agree_or_raise("checking the storage", probe.exists(), check)
