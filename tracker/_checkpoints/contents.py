"""What a checkpoint holds. docs/log-format.md describes it for those who read it without tracker."""

from typing import Any, NotRequired, TypedDict

FORMAT = 1
#: Only a checkpoint with shards has this format, so earlier releases can still read all others.
SHARDED_FORMAT = 2
#: Sharded gradients are saved like an attached object of this name, which no keyword can have.
GRADIENTS = "pending gradients"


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
    #: In format 2, the sharded gradients that each optimizer has not applied yet.
    gradients: NotRequired[dict[str, list[Any]]]
    #: In format 2, for each rank, the buffers of each sharded model that differ from rank 0's.
    buffers: NotRequired[list[dict[str, dict[str, Any]]]]
