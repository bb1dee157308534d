"""Reading a run's checkpoints from outside the run: for inference, or to start another from."""

import os
from pathlib import Path
from typing import Any

from tracker._checkpoints import index, loading, storage
from tracker._log.history import History
from tracker._log.metadata import read_metadata
from tracker._record.finding import local_run
from tracker._shared import inputs
from tracker._shared.text import encodable
from tracker.errors import CheckpointError
from tracker.events import Checkpoint, Input

__all__ = ["find", "kept", "read", "restore"]


def kept(dir: str | os.PathLike[str]) -> list[Checkpoint]:
    """Returns the checkpoints of the run's surviving history, oldest first."""
    history = History(local_run(dir))
    return history.surviving(index.read_index(history))


def find(dir: str | os.PathLike[str], which: str | int = "last") -> Checkpoint:
    """Finds the ``"last"``, ``"best"`` or ``"final"`` one, or one by its step or file name."""
    run_dir = local_run(dir)
    if isinstance(which, int):
        return index.at_step(History(run_dir), which)
    there = kept(run_dir)
    if which == "last":
        matches = there
    elif which == "best":
        matches = index.ranked(there)[:1]
    else:
        matches = [c for c in there if which in (*c.roles, c.path, Path(c.path).name)]
    if not matches and which == "best" and any(each.candidates for each in there):
        raise index.no_best(run_dir, there)
    if not matches:
        raise index.not_found(run_dir, repr(which), there)
    return matches[-1]


def _objects(dir: str | os.PathLike[str], which: str | int) -> dict[str, Any]:
    run_dir = local_run(dir)
    checkpoint = storage.require_intact(run_dir, find(run_dir, which))
    objects = loading.read(run_dir, checkpoint)["objects"]
    if inputs.listeners:
        start = read_metadata(History(run_dir)).start
        used = Input(
            kind="checkpoint",
            name=checkpoint.path,
            run_id=start.run_id if start else "",
            run_name=encodable(run_dir.name),
            source_step=checkpoint.step,
            sha256=checkpoint.sha256,
        )
        inputs.announce(run_dir, used)
    return objects


def read(dir: str | os.PathLike[str], which: str | int = "last") -> dict[str, Any]:
    """Returns the state dicts in a checkpoint, on the CPU, by the names they were attached under.

    Sharded tensors come back whole and plain, so this needs no process group.
    """
    from tracker._checkpoints.codec import unpack
    from tracker._state.objects import laid_out, readable

    states = laid_out(unpack(_objects(dir, which)))
    return {name: readable(state) for name, state in states.items()}


def restore(dir: str | os.PathLike[str], which: str | int = "last", /, **objects: Any) -> None:
    """Loads a checkpoint into objects. A model may be plain, DDP-wrapped, compiled or sharded."""
    from tracker._state.objects import restore as restore_object

    saved = _objects(dir, which)
    if absent := sorted(objects.keys() - saved.keys()):
        raise CheckpointError(
            f"the checkpoint holds no {', '.join(absent)}; it holds {', '.join(saved)}"
        )
    for name, target in objects.items():
        restore_object(name, target, saved[name])
