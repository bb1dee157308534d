"""Trying something out on attached objects, and putting them back as they were."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from tracker import Run, checkpoints
from tracker.errors import CheckpointError


@contextmanager
def unchanged(objects: Iterable[Any]) -> Iterator[None]:
    states = [(each, _on_host(each.state_dict())) for each in objects]
    try:
        yield
    finally:
        for each, state in states:
            each.load_state_dict(state)


@contextmanager
def best_weights(run: Run) -> Iterator[None]:
    """The attached objects are as in the best checkpoint for a while, if there is one."""
    with unchanged(run.attached.values()):
        try:
            run.load_best()
        except CheckpointError as error:
            kept = checkpoints.kept(run.dir) if run.rank == 0 else []
            if error.__cause__ or any("best" in each.roles for each in kept):
                raise  # a save has failed, or there is one and it cannot be read
        yield


def _on_host(state: Any) -> Any:
    """A deep copy that takes no device memory."""
    copies: dict[int, Any] = {id(t): t.detach().to("cpu", copy=True) for t in _tensors(state)}
    return copy.deepcopy(state, copies)


def _tensors(state: Any) -> Iterator[Tensor]:
    if isinstance(state, Tensor):
        yield state
    elif isinstance(state, dict | list | tuple):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _tensors(item)
