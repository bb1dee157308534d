"""Who the ranks are, and how they agree: each reports to rank 0, which decides and answers."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tracker.errors import UsageError

_Result = TypeVar("_Result")


class Ranks:
    """A single process. ``Star`` is the same for several."""

    rank = 0
    size = 1

    def meet(self, place: str, report: Any, decide: Callable[[Sequence[Any]], _Result]) -> _Result:
        """Every rank must come with the same ``place``; each gets what rank 0's ``decide`` gave."""
        return decide([report])

    def meet_during(
        self, serial: int, place: str, report: Any, decide: Callable[[Sequence[Any]], _Result]
    ) -> _Result | None:
        """The same, within a pass: None, and at once, if some rank has left that pass."""
        return decide([report])

    def leave(self, serial: int) -> None:
        """Tells the others not to wait for us in that pass. Safe in a finalizer: it never blocks."""

    def casualty(self, patience: float = 0.0) -> str | None:
        """Which rank has died or failed, if one has."""
        return None

    def close(self, status: str, reason: str) -> None:
        pass


def join(distributed: bool | None, timeout: float) -> Ranks:
    dist = sys.modules.get("torch.distributed")
    initialised = dist is not None and dist.is_available() and dist.is_initialized()
    if dist is not None and initialised:
        size = dist.get_world_size()
    else:
        size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    if distributed and not initialised and "RANK" not in os.environ:
        raise UsageError(
            "distributed=True needs torchrun or torch.distributed.init_process_group; "
            "leave it out to detect them"
        )
    if distributed is False or size == 1:
        return Ranks()
    from tracker._run.star import Star

    return Star(timeout)
