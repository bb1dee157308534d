"""What a checkpoint holds. docs/log-format.md describes it for those who read it without tracker."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NotRequired, TypedDict

from tracker.errors import CheckpointError

#: A checkpoint that needs parts has the second format, which encloses one of the first.
FORMAT, FORMAT_WITH_PARTS = 3, 4
_NOTE = "Some tensors are in the folder 'parts'. Read them with tracker.checkpoints.read."
#: One rank's state: each part's ``state_dict`` by the part's name. ``objects`` has the attached
#: objects' states, and ``held`` may have some of them as they were at an earlier moment.
RankState = dict[str, Any]


class Contents(TypedDict):
    """Every value is in the packed form of ``codec.py``."""

    format: int
    step: int
    epoch: int
    #: The state of each attached object by name, for use outside the run.
    objects: dict[str, Any]
    ranks: list[RankState]
    #: Once it has been read, this has the fields of each ``SharedTensor`` that it uses.
    shared: NotRequired[list[Any]]


def enclosed(contents: Contents, shared: Sequence[Any]) -> Mapping[str, Any]:
    """Leaves no ``objects`` at the top, so that ``torch.load`` cannot give a part of a model."""
    if not shared:
        return contents
    inner = {**contents, "shared": [tuple(each) for each in shared]}
    return {"format": FORMAT_WITH_PARTS, "note": _NOTE, "incomplete": inner}


def opened(stored: Any) -> Contents:
    contents: Contents = stored["incomplete"] if stored["format"] == FORMAT_WITH_PARTS else stored
    return contents


def assemble(step: int, epoch: int, ranks: list[RankState]) -> Contents:
    held = ranks[0].get("held", {})
    objects = joined([each["objects"] for each in ranks])
    objects = objects | joined([each.get("held", {}) for each in ranks]) if held else objects
    return Contents(format=FORMAT, step=step, epoch=epoch, objects=objects, ranks=ranks)


def joined(states: Sequence[Any], depth: int = 3) -> Any:
    """Returns the first state, with the keys that only others have, such as another rank's layers."""
    dicts = list({id(each): each for each in states if isinstance(each, dict)}.values())
    if not depth or len(dicts) < 2 or not isinstance(states[0], dict):
        return states[0]
    result = copy(dicts[0])
    for key in dict.fromkeys(key for each in dicts for key in each):
        result[key] = joined([each[key] for each in dicts if key in each], depth - 1)
    return result


def state_for(contents: Contents, rank: int, size: int) -> RankState:
    """On another number of ranks, a rank borrows a saved one's state, with all ranks' objects."""
    ranks = contents["ranks"]
    if len(ranks) == size:
        return ranks[rank]
    objects = joined([each["objects"] for each in ranks])
    return ranks[rank % len(ranks)] | {"objects": objects, "held": contents["objects"]}


def objects_as_held(contents: Contents, rank: int, size: int) -> Mapping[str, Any]:
    """Returns a rank's objects as they were when they were scored, or when their loop ended."""
    own, first = state_for(contents, rank, size), contents["ranks"][0].get("held", {})
    return {**own["objects"], **(own.get("held") or first)}


def check_format(path: object, version: int) -> None:
    if version > FORMAT_WITH_PARTS:
        raise CheckpointError(
            f"{path} has checkpoint format {version} and this release reads up to format "
            f"{FORMAT_WITH_PARTS}; upgrade tracker to open it"
        )
