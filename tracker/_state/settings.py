"""Where the script has changed, the script wins.

A checkpoint keeps each setting as the script first gave it. On a resume that makes three values:
the first one then, the first one now, and the restored one. Only a setting whose first value has
changed is touched.
"""

import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Container, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from tracker._shared.secrets import is_secret
from tracker._state import values
from tracker._state.values import Path, label

Numbers = dict[Path, Any]

#: A scheduler keeps its progress in these, and takes the last from its optimizer.
_PROGRESS = frozenset({"last_epoch", "_step_count", "_last_lr", "base_lrs", "T_i", "T_cur"})
#: This begins the name of a root that is a scope of variables, and not an attached object.
SCOPE = "in "
_MOST_PLACES = 3000
_RATES = ("initial_lr", "max_lr", "min_lr")
#: What each optimizer's groups held at first sight. A notebook attaches the same one again, after
#: training has changed it.
_first_groups: WeakKeyDictionary[Optimizer, list[dict[str, Any]]] = WeakKeyDictionary()


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a parameter group's settings as plain values."""
    plain = {
        k: v.item() if isinstance(v, Tensor) and v.numel() == 1 else v for k, v in group.items()
    }
    return {k: v for k, v in plain.items() if k != "params" and values.is_plain(v)}


class Settings:
    """Owns each setting as the script first gave it: in this run of it, and in the checkpoint's."""

    def __init__(self, may_set_by_hand: bool) -> None:
        self._may_set_by_hand = may_set_by_hand
        #: Until a resume is live, the variables are saved again as they were, and so are their settings.
        self.is_live = True
        #: These go by the place in the script, since a later stage may attach another optimizer.
        self._now: dict[tuple[int, int], Numbers] = {}
        self._then: dict[tuple[int, int], Numbers] = {}
        #: The groups as ``attach`` left them, and what was set in them before the loops began.
        self._left: Numbers = {}
        self._by_hand: Numbers = {}
        self._then_by_hand: Numbers = {}

    def state_dict(self) -> dict[str, Any]:
        merged = self._then | self._now
        for place, then in () if self.is_live else self._then.items():
            merged[place] = merged[place] | {
                k: v for k, v in then.items() if k[0].startswith(SCOPE)
            }
        first = [(place, list(each.items())) for place, each in merged.items()]
        return {"first": first, "by_hand": list(self._by_hand.items())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._then = {place: dict(numbers) for place, numbers in state["first"]}
        self._then_by_hand, self.is_live = dict(state["by_hand"]), False

    def note_first(
        self, roots: Mapping[str, Any], new: Container[str], place: tuple[int, int]
    ) -> None:
        """Call it before the ``new`` roots are restored."""
        found = {path: value for path, value in first_settings(roots).items() if path[0] in new}
        self._now.setdefault(place, {}).update(found)

    def _compared(self, saved: Mapping[str, Any] | None = None) -> tuple[Numbers, Numbers]:
        earlier = {place: dict(each) for place, each in saved["first"]} if saved else self._then
        then: Numbers = {}
        now: Numbers = {}
        for place in sorted(self._now.keys() & earlier.keys()):
            then |= earlier[place]
            now |= self._now[place]
        return then, now

    @property
    def differ(self) -> bool:
        return _differ(*self._compared())

    def merge(
        self, roots: Mapping[str, Any], config: Container[Any] | None, saved: Any = None
    ) -> list[str]:
        """``saved`` is this part's state in another checkpoint than the one that was resumed from."""
        then, now = self._compared(saved)
        return merge(roots, then, now, config) if _differ(then, now) else []

    def note_attached(self, objects: Mapping[str, Any]) -> None:
        self._left = _groups(objects)

    def note_by_hand(self, objects: Mapping[str, Any], roots: Mapping[str, Any]) -> None:
        """Call it as the loops begin. A rate that a scheduler has given was not set by hand."""
        scheduled = [
            float(rate) for each in _schedulers(roots) for rate in getattr(each, "_last_lr", ())
        ]
        self._by_hand = {
            key: value
            for key, value in _groups(objects).items()
            if self._left.get(key, value) != value and not (key[-1] == "lr" and value in scheduled)
        }

    def apply_by_hand(self, objects: Mapping[str, Any], roots: Mapping[str, Any]) -> list[str]:
        """Only what the script sets differently than before takes effect."""
        lines, first = [], self._compared()[0]
        for (name, index, key), value in self._by_hand.items() if self._may_set_by_hand else ():
            built = first.get((name, name, "param_groups", index, key))
            if value != self._then_by_hand.get((name, index, key), built):
                old = settings_of(objects[name].param_groups[index]).get(key)
                set_by_hand(roots, objects[name], index, key, value)
                lines.append(_line(f"{name}.param_groups[{index}].{key}", value, old))
        if not self._may_set_by_hand:
            self._by_hand = self._then_by_hand
        return lines


def _differ(then: Numbers, now: Numbers) -> bool:
    return any(then[path] != now[path] for path in then.keys() & now.keys())


def _groups(objects: Mapping[str, Any]) -> Numbers:
    return {
        (name, index, key): value
        for name, item in objects.items()
        if isinstance(item, Optimizer)
        for index, group in enumerate(item.param_groups)
        for key, value in settings_of(group).items()
    }


def _line(name: str, new: Any, old: Any) -> str:
    return f"{name} is {_shown(new)} and no longer {_shown(old)}"


def first_settings(roots: Mapping[str, Any]) -> Numbers:
    """The roots are walked in turn, so that an attached object has the same path at any time."""
    found: Numbers = {}
    seen: set[int] = set()
    optimizers: dict[int, tuple[Path, Any]] = {}

    def skip(part: Any) -> bool:
        is_group = type(part) is dict and "params" in part and "lr" in part
        return is_group or isinstance(part, Optimizer) or values.holds_no_optimizer(part)

    for name, root in roots.items():
        in_scheduler: set[Path] = set()
        for path, holder, part in islice(values.walk({name: root}, skip, seen), _MOST_PLACES):
            scheduled, key = path[:-1] in in_scheduler, path[-1]
            if isinstance(part, Optimizer):
                optimizers.setdefault(id(part), (path, part))
            elif isinstance(part, LRScheduler) or (scheduled and key not in _PROGRESS):
                in_scheduler.add(path)
                if isinstance(part, Counter) or (
                    values.is_plain(part) and type(holder) is not tuple
                ):
                    found[path] = _as_setting(part)
            elif (
                type(part) in (int, float)
                and type(key) is str
                and not (scheduled or is_secret(key))
            ):
                found |= {path: part} if abs(part) < 2**64 else {}
    for path, optimizer in optimizers.values():
        found |= _first_of_optimizer(path, optimizer)
    return found


def _first_of_optimizer(path: Path, optimizer: Any) -> Numbers:
    """A scheduled rate counts as the one that its schedule began from."""
    first = _first_groups.setdefault(optimizer, [])
    first += map(settings_of, optimizer.param_groups[len(first) :])
    return {
        (*path, "param_groups", index, key): group.get("initial_lr", value)
        if key == "lr"
        else value
        for index, group in enumerate(first)
        for key, value in group.items()
    }


def _as_setting(part: Any) -> Any:
    if isinstance(part, Counter):  # a scheduler's milestones
        return tuple(sorted(part.elements()))
    return part.item() if isinstance(part, Tensor) and part.numel() == 1 else part


def _place_of(roots: Mapping[str, Any], path: Path) -> tuple[Any, Any, Any]:
    """Returns a setting's holder and value, and the optimizer or scheduler that has it, if any."""
    holder: Any = None
    owner: Any = None
    found = roots[path[0]]
    for key in path[1:]:
        owner = found if isinstance(found, Optimizer | LRScheduler) else owner
        holder = found
        found = (
            owner.param_groups if owner and key == "param_groups" else values.parts_of(found)[key]
        )
    return holder, _as_setting(found), owner


def merge(
    roots: Mapping[str, Any], then: Numbers, now: Numbers, config: Container[Any] | None
) -> list[str]:
    """Gives the restored objects the settings that have changed, and returns a line for each.

    An optimizer's and a scheduler's always count. Another object's number may be a seed or a time,
    so it counts only if the config has changed, whose old and new values are the pairs in ``config``.
    """
    lines: list[str] = []
    optimizers: list[Any] = []
    reshaped: list[Any] = []
    changed = {}
    for path in (path for path in now if then.get(path, now[path]) != now[path]):
        with suppress(LookupError):
            changed[path] = _place_of(roots, path)
    for path, (holder, restored, owner) in changed.items():
        key, old, new = path[-1], then[path], now[path]
        if not owner and (config is None or restored == new or not values.is_plain(restored)):
            continue
        if restored not in (old, new):
            # Training has changed it too, so it goes on as if it had begun from the new value.
            scales = key == "lr" if owner else config is not None and (old, new) in config
            if not (scales and type(restored) is float):
                continue
            new = restored * new / old if old else new
        if owner and key == "lr" and holder.get("initial_lr") != now[path]:
            known = {k for k in _RATES if (*path[:-1], k) in then.keys() & now.keys()}
            _scale_rates(holder, now[path], old, skip=known)
        _assign(holder, key, new)
        (optimizers if isinstance(owner, Optimizer) else reshaped).append(owner)
        by_peak = key == "lr" and (*path[:-1], "max_lr") in changed
        if (key not in _RATES or key == "max_lr") and not by_peak:
            lines.append(_line(label(path), now[path], old))
    for scheduler in _schedulers(roots):
        if any(each in reshaped for each in values.instances_in(scheduler, LRScheduler)):
            follow_schedule(scheduler, reshaped=True)
        elif scheduler.optimizer in optimizers:
            # A floor stays where it is, so such a schedule's rates do not scale with its first.
            inner = values.instances_in(scheduler, LRScheduler)
            follow_schedule(scheduler, reshaped=any(getattr(each, "eta_min", 0) for each in inner))
    return lines


def set_by_hand(roots: Mapping[str, Any], optimizer: Any, index: int, key: str, value: Any) -> None:
    """Sets a value in a group. A schedule goes on from exactly that rate."""
    group = optimizer.param_groups[index]
    if key == "lr":
        _scale_rates(group, value, float(group["lr"]), skip=())
    _assign(group, key, value)
    for scheduler in _schedulers(roots):
        if scheduler.optimizer is optimizer:
            _take_base_rates(scheduler)


def changed_functions(roots: Mapping[str, Any]) -> list[str]:
    """A ``LambdaLR`` saves no function, so a changed one shows only in the rate that it gives."""
    lines = []
    for scheduler in _schedulers(roots):
        if type(scheduler) is lr_scheduler.LambdaLR:
            before = [*map(float, scheduler.get_last_lr())]
            if (rates := _rates_of(scheduler)) and rates != before:
                follow_schedule(scheduler, reshaped=True)
                lines.append(
                    f"the schedule gives the rate {rates[0]:g} and no longer {before[0]:g}"
                )
    return lines


def _schedulers(roots: Mapping[str, Any]) -> list[Any]:
    """Returns those that no other holds."""
    by_id = {id(s): s for root in roots.values() for s in values.instances_in(root, LRScheduler)}
    found = list(by_id.values())
    inner = [each for outer in found for each in getattr(outer, "_schedulers", ())]
    return [each for each in found if each not in inner]


def _scale_rates(group: dict[str, Any], new: float, old: float, skip: Container[str]) -> None:
    for key in _RATES:
        if key in group and key not in skip:
            _assign(group, key, float(group[key]) * new / old if old else new)


def _take_base_rates(scheduler: Any) -> None:
    for each in values.instances_in(scheduler, LRScheduler):
        if hasattr(each, "base_lrs"):
            groups = each.optimizer.param_groups[: len(each.base_lrs)]
            each.base_lrs = [float(group["initial_lr"]) for group in groups]


def follow_schedule(scheduler: Any, *, reshaped: bool) -> None:
    """Sets the rates that the schedule, as it now is, has at its present step."""
    _take_base_rates(scheduler)
    active = scheduler
    if type(scheduler) is lr_scheduler.SequentialLR:
        index = bisect_right(scheduler._milestones, scheduler.last_epoch)
        active = scheduler._schedulers[index]
        active.last_epoch = scheduler.last_epoch - [0, *scheduler._milestones][index]
    groups = scheduler.optimizer.param_groups
    # Without a new shape, the rates that were scaled are right already.
    for group, rate in zip(groups, _rates_of(active) if reshaped else (), strict=False):
        _assign(group, "lr", rate)
    scheduler._last_lr = [float(group["lr"]) for group in groups]


def _rates_of(scheduler: Any) -> list[float]:
    """Returns nothing for a schedule that knows a rate only from the one before."""
    closed = (lr_scheduler.LambdaLR, lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
    direct = isinstance(scheduler, (*closed, lr_scheduler.CosineAnnealingWarmRestarts))
    with suppress(AttributeError, ValueError), warnings.catch_warnings(action="ignore"):
        return [*map(float, scheduler.get_lr() if direct else scheduler._get_closed_form_lr())]
    return []


def _assign(holder: Any, key: Any, value: Any) -> None:
    current: Any = values.parts_of(holder).get(key)
    if isinstance(current, Tensor):
        current.fill_(value)  # a CUDA graph may have captured it
    elif isinstance(current, Counter):
        values.set_part(holder, key, Counter(value))
    else:
        values.set_part(holder, key, value)


def _shown(value: Any) -> str:
    return f"{value:g}" if type(value) is float else repr(value)
