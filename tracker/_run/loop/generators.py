"""The random generators that DataLoaders carry.

A script may keep one for the whole run, make a new one for each epoch, or seed the same one again.
Only the first kind carries its state from epoch to epoch, and after a resume all look alike: they
are freshly seeded. They differ in whether they exist, and stay untouched, once the resume goes live.
"""

import gc
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tracker._run.loop.variables import reachable, script_variables

_MOST_GENERATORS = 16


@dataclass(eq=False)
class _Known:
    generator: Any
    #: Its state when its latest pass began.
    start: Any
    #: It has gone on from one pass to the next, so it is certainly of the first kind.
    carried: bool = False


class Generators:
    """Owns the loaders' generators that passes have shown, and saved states that none has taken."""

    def __init__(self, saved: Sequence[tuple[int, Any]] = (), carried: Sequence[bool] = ()) -> None:
        """``saved`` has seeds and states. A checkpoint without ``carried`` took all to be carried."""
        flags = carried or [True] * len(saved)
        self._unclaimed = [(*pair, flag) for pair, flag in zip(saved, flags, strict=True)]
        self._claimed: list[tuple[Any, Any]] = []
        self._known: list[_Known] = []
        #: The generators that existed on going live, each with the state that it was given then.
        self._existing: list[tuple[Any, Any]] | None = None

    @property
    def known(self) -> list[Any]:
        """The generators whose state a checkpoint holds."""
        return [each.generator for each in self._known] + [each for each, _ in self._existing or ()]

    def see(self, generators: Iterable[Any]) -> None:
        """Takes note of the generators of a pass that is about to begin."""
        self._forget_unused()
        for generator in generators:
            if known := next((each for each in self._known if each.generator is generator), None):
                known.carried = not known.start.equal(generator.get_state())
                known.start = generator.get_state()
            else:
                carried = self._claim(generator)
                known = _Known(generator, generator.get_state(), carried)
                self._known = [*self._known[1 - _MOST_GENERATORS :], known]

    def _claim(self, generator: Any) -> bool:
        marked = [state for each, state in self._existing or () if each is generator]
        untouched = self._existing is None or any(map(generator.get_state().equal, marked))
        # A carried generator that the script makes only when it is needed did not exist yet.
        seeds = {each.initial_seed() for each, _ in self._existing or ()}
        for entry in sorted(self._unclaimed, key=lambda each: not each[2]):
            seed, state, carried = entry
            if seed == generator.initial_seed() and (untouched or (carried and seed not in seeds)):
                self._unclaimed = [each for each in self._unclaimed if each is not entry]
                self._claimed.append((generator, state))
                generator.set_state(state)
                return bool(carried)
        return False

    def go_live(self) -> None:
        """Undoes what catching up drew, and marks the generators that are yet to show up."""
        for generator, state in self._claimed:
            generator.set_state(state)
        self._claimed, self._existing = [], []
        states = {seed: state for seed, state, _ in reversed(self._unclaimed)}
        for generator in _generators_in_script() if states else ():
            if generator.initial_seed() in states and not any(
                k.generator is generator for k in self._known
            ):
                generator.set_state(states[generator.initial_seed()])
                self._existing.append((generator, generator.get_state()))
        seeds = {generator.initial_seed() for generator, _ in self._existing}
        self._unclaimed = [each for each in self._unclaimed if each[0] in seeds or each[2]]

    def saved(self) -> tuple[list[tuple[int, Any]], list[bool]]:
        self._forget_unused()
        known = [
            (g.generator.initial_seed(), g.generator.get_state(), g.carried) for g in self._known
        ]
        entries = (known + self._unclaimed)[:_MOST_GENERATORS]
        return [(seed, state) for seed, state, _ in entries], [flag for _, _, flag in entries]

    def _forget_unused(self) -> None:
        """Drops generators that only this list refers to. They take no weak references."""
        alone = _Known(object(), None)
        least = sys.getrefcount(alone.generator)
        self._known = [each for each in self._known if sys.getrefcount(each.generator) > least]


def generators_of(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    owners = [loader, *(getattr(each, "sampler", None) for each in (loader, batch_sampler))]
    found = [getattr(owner, "generator", None) for owner in owners]
    kind = sys.modules["torch"].Generator
    return list({id(each): each for each in found if isinstance(each, kind)}.values())


def _generators_in_script() -> list[Any]:
    import torch

    loaders = [
        each for each in gc.get_objects() if issubclass(type(each), torch.utils.data.DataLoader)
    ]
    held = {str(id(each)): each for loader in loaders for each in generators_of(loader)}
    found = reachable(script_variables() | held).values()
    return [
        each
        for each in found
        if type(each) is torch.Generator and each is not torch.default_generator
    ]
