"""What a checkpoint holds. docs/log-format.md describes it for those who read it without tracker."""

from typing import Any, TypedDict

FORMAT = 1


class Contents(TypedDict):
    """Every value is in the packed form of ``codec.py``."""

    format: int
    step: int
    epoch: int
    #: The state of each attached object, by name.
    objects: dict[str, Any]
    #: Each rank's position in the loops, with its random state.
    ranks: list[dict[str, Any]]
    #: The state of each callback, by name.
    plugins: dict[str, Any]
    #: The names that had been recorded, for the rerun filter.
    repeats: Any
