"""Which checkpoints stay. Each role has a policy, and a file stays while any policy keeps it."""

from collections.abc import Callable, Mapping, Sequence

from tracker._checkpoints.index import ranked
from tracker.events import Checkpoint, Goal, Role, Score

#: Takes the holders of a role, oldest first, and how many may stay. Returns those that it keeps.
Policy = Callable[[Sequence[Checkpoint], int | None], Sequence[Checkpoint]]


def newest(holders: Sequence[Checkpoint], count: int | None) -> Sequence[Checkpoint]:
    return holders[::-1][:count]


def best(holders: Sequence[Checkpoint], count: int | None) -> Sequence[Checkpoint]:
    return ranked(holders)[:count]


def best_by_each(holders: Sequence[Checkpoint], count: int | None) -> Sequence[Checkpoint]:
    leaders: dict[tuple[str, str], tuple[Score, Checkpoint]] = {}
    for checkpoint in holders:
        for score in checkpoint.candidates:
            if score.beats(leaders.get(key := (score.name, score.mode), (None,))[0]):
                leaders[key] = score, checkpoint
    return [checkpoint for _, checkpoint in leaders.values()]


def ranked_by(checkpoints: Sequence[Checkpoint], goal: Goal) -> list[Checkpoint]:
    """Gives each candidate its score by the goal, and the best of them that role."""

    def scored(each: Checkpoint) -> Checkpoint:
        own = (s for s in each.candidates if (s.name, s.mode) == (goal.name, goal.mode))
        roles = [role for role in each.roles if role != "best"]
        return each.model_copy(update={"score": next(own, None), "roles": roles or ["candidate"]})

    found = [scored(each) if each.candidates else each for each in checkpoints]
    first = ranked(found)[:1]
    return [
        c.model_copy(update={"roles": [*c.roles, "best"]}) if c.candidates and c in first else c
        for c in found
    ]


#: Any other role, such as a plugin's own, keeps its newest.
POLICIES: Mapping[Role, Policy] = {"best": best, "candidate": best_by_each}


def serves_a_resume(checkpoint: Checkpoint) -> bool:
    """Whether the code between two loops needs it, when a later checkpoint is resumed from."""
    return not {"stage", "loaded"}.isdisjoint(checkpoint.roles)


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
