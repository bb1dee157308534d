"""A learning rate that the script has changed since the checkpoint, which would overwrite it.

A schedule changes the rate too, so the saved rate says nothing about the script. Each checkpoint
therefore keeps the rates that the script itself gave, and only a change in those counts.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

#: For each group, the rate that it was built with, and any that was set between attach and the loops.
Given = list[tuple[float, float | None]]


class Rates:
    """Owns the rates that the script gave each attached optimizer."""

    def __init__(self, may_change: bool) -> None:
        self._may_change = may_change
        self.given: dict[str, Given] = {}
        #: The rates as the latest ``attach`` left them. It is None once the loops have begun.
        self._left: dict[str, list[float]] | None = {}

    def note_built(self, name: str, optimizer: Any) -> None:
        """Call it before the optimizer is restored."""
        groups = optimizer.param_groups
        self.given[name] = [(float(each.get("initial_lr", _rate(each))), None) for each in groups]

    def note_attached(self, optimizers: Mapping[str, Any]) -> None:
        if self._left is not None:
            self._left = {name: list(map(_rate, o.param_groups)) for name, o in optimizers.items()}
        self.given = {name: given for name, given in self.given.items() if name in optimizers}

    def end_setup(self, objects: Mapping[str, Any]) -> None:
        for name, left in (self._left or {}).items():
            now = map(_rate, objects[name].param_groups)
            self.given[name] = [
                (built, None if rate == before else rate)
                for (built, _), before, rate in zip(self.given[name], left, now, strict=False)
            ]
        self._left = None

    def restore(
        self, name: str, saved: Given | None, objects: Mapping[str, Any], *, same_stage: bool
    ) -> list[str]:
        """Follows the optimizer's own restoring. Returns a line for each rate that has changed."""
        # An older checkpoint has no given rates, so only one that is set after attach counts.
        saved = saved or [(built, None) for built, _ in self.given[name]]
        if self._may_change and same_stage:
            return list(dict.fromkeys(self._apply(name, saved, objects)))
        self.given[name] = saved
        return []

    def _apply(self, name: str, saved: Given, objects: Mapping[str, Any]) -> Iterator[str]:
        """Changes the restored rates where the script's differ from ``saved``, and describes that."""
        optimizer = objects[name]
        schedulers = list(_schedulers_of(optimizer, objects.values()))
        groups = zip(optimizer.param_groups, self.given[name], saved, strict=False)
        for index, (group, (built, set_to), (was_built, was_set_to)) in enumerate(groups):
            old = _rate(group)
            if set_to is not None and set_to != was_set_to:
                new, factor = set_to, set_to / old if old else 1.0
            elif built != was_built and "lr" in group:
                base = float(group.get("initial_lr", 0))
                factor = built / base if base else 1.0
                new = old * factor if "initial_lr" in group else built
            else:
                continue
            if (new, factor) == (old, 1):
                continue  # `fit` has its optimizer keep the new settings itself
            _set(group, "lr", new)
            for key in group.keys() & {"initial_lr", "max_lr", "min_lr"}:
                _set(group, key, float(group[key]) * factor)
            for scheduler in schedulers:
                for rates in filter(None, map(vars(scheduler).get, ("base_lrs", "max_lrs"))):
                    rates[index] = rates[index] * factor
            yield f"{name!r} goes on with the script's new learning rate: {new:g} and not {old:g}"


def _rate(group: Mapping[str, Any]) -> float:
    return float(group.get("lr") or 0)


def _set(group: dict[str, Any], key: str, rate: float) -> None:
    """A rate may be a tensor that a CUDA graph has captured."""
    group[key] = group[key].fill_(rate) if hasattr(group[key], "fill_") else rate


def _schedulers_of(optimizer: Any, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if getattr(item, "optimizer", None) is optimizer:
            yield item
            yield from _schedulers_of(optimizer, getattr(item, "_schedulers", ()))
