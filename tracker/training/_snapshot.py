"""Changes attached objects temporarily, and restores their state afterwards."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tracker import Run, checkpoints
from tracker._shared.models import tensors_in
from tracker.errors import CheckpointError


@contextmanager
def restoring(objects: Iterable[Any]) -> Iterator[None]:
    states = [
        (each, _on_host(each.state_dict())) for each in objects if hasattr(each, "state_dict")
    ]
    try:
        yield
    finally:
        for each, state in states:
            each.load_state_dict(state)


@contextmanager
def best_weights(run: Run) -> Iterator[None]:
    """Loads the best checkpoint, if there is one, for the duration of the block."""
    with restoring(run.attached.values()):
        try:
            run.load_best()
        except CheckpointError as error:
            kept = checkpoints.kept(run.dir) if run.rank == 0 else []
            if error.__cause__ or any("best" in each.roles for each in kept):
                raise  # a save has failed, or there is one and it cannot be read
        yield


def _on_host(state: Any) -> Any:
    """Makes a deep copy that takes no device memory."""
    copies: dict[int, Any] = {id(t): t.detach().to("cpu", copy=True) for t in tensors_in(state)}
    return copy.deepcopy(state, copies)
