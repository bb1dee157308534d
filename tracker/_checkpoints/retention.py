"""Which checkpoints stay. Each role has a policy, and a file stays while any policy keeps it."""

from collections.abc import Callable, Mapping, Sequence

from tracker._checkpoints.index import ranked
from tracker.events import Checkpoint, Role

#: Takes the holders of a role, oldest first, and how many may stay. Returns those that it keeps.
Policy = Callable[[Sequence[Checkpoint], int | None], Sequence[Checkpoint]]


def newest(holders: Sequence[Checkpoint], count: int | None) -> Sequence[Checkpoint]:
    return holders[::-1][:count]


def best(holders: Sequence[Checkpoint], count: int | None) -> Sequence[Checkpoint]:
    return ranked(holders)[:count]


#: Any other role, such as a plugin's own, keeps its newest.
POLICIES: Mapping[Role, Policy] = {"best": best}


def retained(
    checkpoints: Sequence[Checkpoint], keep: Mapping[Role, int | None]
) -> list[Checkpoint]:
    """Leaves each role in ``keep`` to that many checkpoints, and drops those with no role left."""
    roles = {checkpoint.path: list(checkpoint.roles) for checkpoint in checkpoints}
    for role, count in keep.items():
        holders = [checkpoint for checkpoint in checkpoints if role in checkpoint.roles]
        staying = POLICIES.get(role, newest)(holders, count)
        for path in {c.path for c in holders} - {c.path for c in staying}:
            roles[path].remove(role)
    return [c.model_copy(update={"roles": roles[c.path]}) for c in checkpoints if roles[c.path]]
