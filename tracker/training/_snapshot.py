"""Trying something out on attached objects, and putting them back as they were."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor


@contextmanager
def unchanged(objects: Iterable[Any]) -> Iterator[None]:
    states = [(each, _on_host(each.state_dict())) for each in objects]
    try:
        yield
    finally:
        for each, state in states:
            each.load_state_dict(state)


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
