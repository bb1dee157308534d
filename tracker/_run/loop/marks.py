"""Summing up each of a script's variables in a small mark, and telling what a changed mark means."""

import io
import itertools
import operator
import random
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import GeneratorType
from typing import Any, NamedTuple

from tracker._run.loop.digest import digest
from tracker._run.loop.variables import is_users_module, reachable, script_variables

_MOST_ROWS = 20_000
#: An integer of any other name that keeps pace with the step is as likely to be a coincidence.
_COUNTER = re.compile(r"(step|iter|batch|update|count)[^.]*$|^(i|n|t|it)$", re.IGNORECASE)


class Mark(NamedTuple):
    """What one variable was. ``identity`` is its id, so that nothing is kept alive."""

    kind: str
    identity: int
    value: Any
    #: For a sequence, a summary that does not depend on the order.
    contents: Any = None


def change_of(before: Mark, now: Mark, steps: int) -> str | None:
    """Returns the kind of state that the variable has proved to be, if any."""
    same_object = before.identity == now.identity
    if before.kind == "zeros":
        return "carried" if now.kind == "order" and not same_object else None
    if before.kind != now.kind and now.kind != "buffer":
        return None
    if now.kind == "number":
        return "counter" if steps > 2 and now.value - before.value == steps else None
    if now.kind == "order":
        comparable = same_object if now.contents is None else now.contents == before.contents
        return "order" if comparable and now.value != before.value else None
    changed = now.value is None or now.value != before.value
    return now.kind if changed and (same_object or now.kind in ("iterator", "position")) else None


def script_marks(saved: Iterable[object]) -> dict[str, Mark]:
    """Marks the variables that the ``saved`` objects do not hold. Looking never ends a run."""
    try:
        return _marks(saved)
    except Exception:
        return {}


def _marks(saved: Iterable[object]) -> dict[str, Mark]:
    held = reachable({str(index): each for index, each in enumerate(saved)}).values()
    closed = {id(each) for each in held}
    for module in filter(_is_module, held):
        closed.update(map(id, itertools.chain(module.modules(), module.parameters())))
    for each in held:  # such as the schedulers inside a SequentialLR
        closed.update(map(id, getattr(each, "_schedulers", ()) if _is_stateful(each) else ()))
    marks = {}
    for name, value in reachable(script_variables(), closed).items():
        with suppress(Exception):  # one odd object must not hide the others
            if (type(value) is not int or _COUNTER.search(name)) and (mark := _mark(value, closed)):
                marks[name] = mark
    return marks


def _mark(value: Any, closed: set[int]) -> Mark | None:
    torch, kind, identity = sys.modules["torch"], type(value), id(value)
    if kind is int:
        return Mark("number", 0, value)
    if (state := _random_state(value)) is not None:
        return Mark("random", identity, hash(repr(state)))
    if _is_module(value):
        tensors = [t for t in (*value.parameters(), *value.buffers()) if id(t) not in closed]
        own = [] if any(id(each) in closed for each in value.modules()) else tensors[-1:]
        sample = [*(t for t in tensors[:1] if isinstance(t, torch.nn.Parameter)), *own]
        return Mark("object", identity, digest(sample, read_devices=True))
    if isinstance(value, torch.optim.Optimizer):
        return Mark("object", identity, digest([*value.state.values()][:1], read_devices=True))
    if _is_stateful(value):
        return Mark("object", identity, digest(vars(value), read_devices=True))
    if isinstance(value, Iterator):
        return _iterator_mark(value)
    if is_users_module(kind.__module__) and _gives_batches(kind):
        numbers = {k: v for k, v in vars(value).items() if type(v) is int and "epoch" not in k}
        return Mark("position", identity, numbers)
    return _sequence_mark(value)


def _random_state(value: Any) -> object:
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
    if isinstance(value, torch.Generator) and value is not torch.default_generator:
        return value.get_state().numpy().tobytes()
    if numpy and isinstance(value, numpy.Generator):
        return value.bit_generator.state
    if numpy and isinstance(value, numpy.RandomState) and value is not numpy.mtrand._rand:
        return digest(value.get_state())
    return value.getstate() if type(value) is random.Random and value is not random._inst else None


def _iterator_mark(value: Any) -> Mark | None:
    """The value is None for an iterator that does not show how far it has got."""
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        if value.gi_running or (frame and frame.f_globals["__name__"].startswith("tracker.")):
            return None
        place = (
            (frame.f_lasti, [*map(id, frame.f_locals.values())], digest(frame.f_locals))
            if frame
            else 0
        )
        return Mark("iterator", id(value), place)
    if isinstance(value, io.IOBase):
        return None
    left = operator.length_hint(value, -1)
    taken = getattr(value, "_num_yielded", None)  # a DataLoader's iterator has it
    return Mark("iterator", id(value), None if taken is None and left < 0 else (taken, left))


def _sequence_mark(value: Any) -> Mark | None:
    torch, numpy = sys.modules["torch"], sys.modules["numpy"]
    if type(value) in (list, deque):
        last = value[-1] if value else None
        if (
            isinstance(last, tuple)
            and any(hasattr(each, "shape") for each in last)
            and type(value) is deque
        ):
            return Mark("buffer", id(value), id(last))
        rows = [*map(id, itertools.islice(value, _MOST_ROWS))]
    elif type(value) in (torch.Tensor, numpy.ndarray) and value.ndim and 0 not in value.shape:
        if max(value.shape) == 1:
            return None
        if len(value) <= _MOST_ROWS and not value[0].any() and not value.any():
            return Mark("zeros", id(value), None)
        rows = [
            *map(
                hash,
                value[
                    (slice(_MOST_ROWS), *[value.shape[i] // 2 for i in range(1, value.ndim)])
                ].tolist(),
            )
        ]
    else:
        return None
    contents = (len(rows), sum(rows)) if len(value) <= _MOST_ROWS else None
    return Mark("order", id(value), hash(tuple(rows)), contents)


def _gives_batches(kind: type) -> bool:
    return any(name == "__iter__" or "next" in name or "batch" in name for name in vars(kind))


def _is_module(value: object) -> bool:
    return issubclass(type(value), sys.modules["torch"].nn.Module)


def _is_stateful(value: object) -> bool:
    return all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict", "__dict__"))
