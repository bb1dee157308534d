"""How often the guard's detector is wrong, on seeded curves of several kinds."""

import math
import random
from collections.abc import Callable

from benchmarks._figures import Figure
from benchmarks._harness import Bench, Results
from tracker_plugins.guard._detector import SpikeDetector

_STEPS, _SPIKES, _CHECK_EVERY = 2000, (400, 1000, 1600), 10
Curve = Callable[[random.Random, int], float]


def _falling(step: int) -> float:
    return 0.1 + 2 * 0.995**step


#: Each kind of curve, and how many times its level a spike in it is.
KINDS: dict[str, tuple[Curve, float]] = {
    "language model": (lambda r, s: 2.5 + 8.5 * 0.97**s + r.gauss(0, 0.05), 2),
    "regression, batch of 4": (lambda r, s: _falling(s) * r.gammavariate(2, 0.5), 100),
    "exponential noise": (lambda r, s: _falling(s) * r.expovariate(1), 100),
    "restarts of the rate": (
        lambda r, s: _falling(s) + 0.2 * 0.98 ** (s % 300) + r.gauss(0, 0.02),
        20,
    ),
    "crossing zero": (lambda r, s: 1 - s / 800 + r.gauss(0, 0.1) + 0.1 * math.sin(s / 30), 0),
    "harder data from step 700": (lambda r, s: (1 + 4 * (s >= 700)) * r.lognormvariate(0, 0.1), 20),
    "5% hard batches from step 700": (
        lambda r, s: r.gauss(1, 0.05) + 3 * (s >= 700 and r.random() < 0.05),
        30,
    ),
}


def spikes_found(kind: str, seed: int, spikes: tuple[int, ...] = ()) -> list[int]:
    """As in the guard, the steps between a spike and the next check are not looked at."""
    (curve, height), draw, detector = KINDS[kind], random.Random(seed), SpikeDetector(4.0)
    found: list[int] = []
    for step in range(1, _STEPS + 1):
        loss = curve(draw, step)
        if step in spikes:
            loss = detector.usual * height if height else detector.usual + 5
        undone = found and step <= math.ceil(found[-1] / _CHECK_EVERY) * _CHECK_EVERY
        if not undone and detector.is_spike(loss):
            found.append(step)
    return found


def measure(bench: Bench) -> Results:
    """False alarms and misses of the guard."""
    seeds = range(bench.size(50, 1))
    for kind in KINDS:
        alarms = sum(len(spikes_found(kind, seed)) for seed in seeds)
        misses = sum(len({*_SPIKES} - {*spikes_found(kind, seed, _SPIKES)}) for seed in seeds)
        yield Figure(f"{kind.capitalize()}: false alarms", [alarms], "recoveries")
        yield Figure(f"{kind.capitalize()}: misses", [misses], "spikes")
    yield f"Each kind has {len(seeds)} curves of {_STEPS:,} steps, with no spike and with three."
