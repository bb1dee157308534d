"""From a seed to a script: its text, its stops, and what a resume of it may come to."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from benchmarks._scripts import stops
from benchmarks._scripts.limits import LIMITS
from benchmarks._scripts.part import Outcome, Part
from benchmarks._scripts.sources import COUNT, SOURCES
from benchmarks._scripts.state import OBJECTS, VARIABLES
from benchmarks._scripts.text import LAYOUTS, Draft, write
from benchmarks._scripts.training import (
    EVALUATIONS,
    OPTIMIZERS,
    STAGES,
    STEPS_ONLY,
    TIMINGS,
    UPDATES,
)

_Item = TypeVar("_Item")
#: One script in this many has a part that may keep it from being exact.
_LIMIT_EVERY = 6
#: Some names suggest what the value is, and the others nothing or the opposite.
_NAMES = {
    "COUNTER": ("global_step", "steps_done", "k", "it", "tokens", "elapsed"),
    "WEIGHT": ("epsilon", "kl_weight", "beta", "time_scale", "mem_decay"),
    "TIMING": ("step_time", "dt", "speed", "q", "loss_wait", "lr_cost"),
}
_PARTS = (
    *(*LIMITS, *SOURCES, *VARIABLES, *OBJECTS, *UPDATES, *OPTIMIZERS),
    *(*STAGES, STEPS_ONLY, *EVALUATIONS, *TIMINGS),
)
_TWO_STOPS, _OPTIONAL, _BY_STEPS = "two stops", "more attached", "saves in mid-epoch"
TRAITS = frozenset(
    {part.name for part in _PARTS}
    | {*LAYOUTS, *stops.WAYS, *stops.PLACES.values(), _TWO_STOPS, _OPTIONAL, _BY_STEPS}
)


@dataclass(frozen=True)
class Script:
    seed: int
    text: str
    traits: tuple[str, ...]
    stops: tuple[stops.Stop, ...]
    allowed: frozenset[Outcome]
    #: The name under which it logs a timing, if it does.
    timing: str

    def __str__(self) -> str:
        return (
            f"# Seed {self.seed}: {'; '.join(self.traits)}\n"
            f"# Run it with {', then '.join(f'STOP={str(stop)!r}' for stop in self.stops)}, "
            f"and then with no STOP.\n{self.text}"
        )


def _dealt(items: Sequence[_Item], turn: int) -> list[_Item]:
    """All the items, in an order that puts each first once in any round of as many turns.

    So a few dozen seeds have every trait, which independent draws would need hundreds for.
    """
    round_, place = divmod(turn, len(items))
    order = random.Random(f"{items[0]} {round_}").sample(items, len(items))
    return order[place:] + order[:place]


def _choose_parts(seed: int, rng: random.Random) -> tuple[list[Part], Part]:
    """Returns the parts, and which of them gives the stages."""
    parts: list[Part] = []

    def add(candidates: Sequence[Part]) -> Part | None:
        taken = {word for part in parts for word in part.claims.split()}
        if any(Outcome.MARKED in part.excuses for part in parts):
            taken.add("batches")  # shorter epochs would leave too few steps to train twice
        free = (c for c in candidates if c not in parts and taken.isdisjoint(c.claims.split()))
        if chosen := next(free, None):
            parts.append(chosen)
        return chosen

    limits, place = divmod(seed, _LIMIT_EVERY)
    turn = seed - limits
    if place == _LIMIT_EVERY - 1:
        add(_dealt(LIMITS, limits))
    if not any(part.data for part in parts):
        add(_dealt(SOURCES, turn))
    add(_dealt(VARIABLES, turn))
    add(_dealt(OBJECTS, turn))
    no_epochs = any(part.data == COUNT for part in parts) and rng.random() < 0.6
    stages = add([STEPS_ONLY] * no_epochs + _dealt(STAGES, turn))
    assert stages
    if not any(part.update for part in parts):
        add(_dealt(UPDATES, turn))
    if not any(part.optimizer for part in parts):
        add(_dealt(OPTIMIZERS, turn))
    add(_dealt(EVALUATIONS, turn))
    add(_dealt(TIMINGS, turn))
    add(rng.sample(VARIABLES, rng.randrange(2)))
    return parts, stages


def generate(seed: int) -> Script:
    rng = random.Random(seed)
    parts, stages = _choose_parts(seed, rng)
    excuses = {excuse for part in parts for excuse in part.excuses}

    optional = [part.may_attach for part in parts if part.may_attach and rng.random() < 0.3]
    attached = ["model", "optimizer", *" ".join(part.attach for part in parts).split(), *optional]
    left_out = " ".join(part.never_attach for part in parts).split()
    # Frequent saves would leave a kill too few steps to train twice.
    save_every = None if Outcome.MARKED in excuses else rng.choice((None, 2, 3, 4))
    draft = Draft(
        parts,
        [name for name in attached if name not in left_out],
        stages,
        save_every or (None if stages.stages else 5),
    )

    layout = _dealt(list(LAYOUTS), seed)[0]
    text = write(draft, layout)
    names = {word: rng.choice(choices) for word, choices in _NAMES.items()}
    for word, name in names.items():
        text = text.replace(word, name)
    chosen = stops.choose(draft, rng)
    traits = [layout, *(part.name for part in parts)]
    traits += [word for stop in chosen for word in (stop.how, stops.PLACES[stop.place])]
    flags = {_TWO_STOPS: len(chosen) > 1, _OPTIONAL: optional, _BY_STEPS: draft.save_every}
    traits += [trait for trait, holds in flags.items() if holds]
    allowed = frozenset({Outcome.EXACT, *excuses})
    return Script(seed, text, tuple(dict.fromkeys(traits)), chosen, allowed, names["TIMING"])
