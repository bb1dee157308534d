"""The random state of a process, and of the generators that its DataLoaders carry."""

import random
import sys
from collections.abc import Iterable, Mapping
from typing import Any

#: The state of each global generator, by library.
RandomState = Mapping[str, Any]

_MOST_GENERATORS = 16


def capture() -> RandomState:
    """Returns the state of Python's, NumPy's and torch's global generators, importing nothing."""
    state: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state_all()
        elif torch.backends.mps.is_available():
            state["mps"] = torch.mps.get_rng_state()
    return state


def restore(state: RandomState) -> None:
    import numpy
    import torch

    random.setstate(state["python"])
    if "numpy" in state:
        numpy.random.set_state(state["numpy"])
    if "torch" in state:
        torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])


class Generators:
    """Owns the list of the loaders' own generators, which carry state from epoch to epoch.

    After a resume they appear one by one, as passes begin, and are recognised by their seeds.
    """

    def __init__(self, saved: Iterable[tuple[int, Any]] = ()) -> None:
        self._unclaimed = list(saved)
        self._claimed: list[tuple[Any, Any]] = []
        self._known: list[Any] = []

    def see(self, generators: Iterable[Any]) -> None:
        for generator in generators:
            if any(generator is known for known in self._known):
                continue
            self._known = [*self._known[1 - _MOST_GENERATORS :], generator]
            for index, (seed, state) in enumerate(self._unclaimed):
                if seed == generator.initial_seed():
                    del self._unclaimed[index]
                    self._claimed.append((generator, state))
                    generator.set_state(state)
                    break

    def restore(self) -> None:
        """Undoes what catching up drew from them."""
        for generator, state in self._claimed:
            generator.set_state(state)

    def saved(self) -> list[tuple[int, Any]]:
        known = [(generator.initial_seed(), generator.get_state()) for generator in self._known]
        return (known + self._unclaimed)[:_MOST_GENERATORS]
