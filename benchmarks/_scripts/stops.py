"""Where and how a script is stopped."""

import math
import random
from dataclasses import dataclass

from benchmarks._scripts.part import Outcome
from benchmarks._scripts.text import Draft

WAYS = ("SIGTERM", "SIGKILL", "exception")
PLACES = {
    "step": "stop in a step",
    "evaluation": "stop in an evaluation",
    "epoch": "stop at an epoch's end",
    "stage": "stop between stages",
}
#: State that no checkpoint holds can be found only by training this many steps twice.
_EVIDENCE = 3


@dataclass(frozen=True)
class Stop:
    how: str
    place: str
    step: int
    #: The last step that was over at the stop, and the steps that its loop had yet to begin.
    finished: int
    left: int

    def __str__(self) -> str:
        return f"{self.how} {self.place} {self.step}"

    def repeatable(self, resumed_from: int) -> int:
        """The steps that can be trained twice. After a signal, the run may train on for that."""
        return self.left if self.how == "SIGTERM" else self.finished - resumed_from


def _all_stops(draft: Draft, per_epoch: int) -> list[Stop]:
    ends = [epoch * per_epoch for epoch in draft.stages.stages or (4,)]
    stops = []
    for step in range(1, ends[-1] + 1):
        places = ["step"]
        if step % per_epoch == 0:
            places += ["epoch", *["evaluation"] * ('"evaluation"' in draft.lines("after_epoch"))]
        if step in ends[:-1]:
            places.append("stage")
        left = min(end for end in ends if end >= step) - step
        for place in places:
            finished = step - (place == "step" or not draft.stages.stages)
            stops += [Stop(how, place, step, finished, left) for how in WAYS]
    return stops


def choose(draft: Draft, rng: random.Random) -> tuple[Stop, ...]:
    batches = min(part.batches for part in draft.parts)
    per_epoch = math.ceil(batches / max(part.accumulate for part in draft.parts))
    stops = _all_stops(draft, per_epoch)
    excuses = {excuse for part in draft.parts for excuse in part.excuses}
    if excuses or not all(part.seeded for part in draft.parts):
        # With no checkpoint yet, such a script would rightly begin another experiment.
        stops = [stop for stop in stops if stop.step > per_epoch]
    if Outcome.MARKED in excuses:
        return (_one_of([stop for stop in stops if _leaves_evidence(stop, per_epoch)], rng),)
    first = _one_of(stops, rng)
    later = [stop for stop in stops if stop.step > first.step + 1]
    return (first, _one_of(later, rng)) if later and rng.random() < 0.3 else (first,)


def _leaves_evidence(stop: Stop, per_epoch: int) -> bool:
    """It is for a script that saves once an epoch, which it may do as soon as the pass ends."""
    saved = (stop.step - 1) // per_epoch * per_epoch
    return (stop.how == "SIGTERM" or stop.place == "step") and stop.repeatable(saved) >= _EVIDENCE


def _one_of(stops: list[Stop], rng: random.Random) -> Stop:
    """The place is drawn first, or nearly every stop would be in a step."""
    places = sorted({stop.place for stop in stops})
    (place,) = rng.choices(places, [3 if each == "step" else 1 for each in places])
    return rng.choice([stop for stop in stops if stop.place == place])
