"""Finding state that training depends on and a checkpoint does not hold.

The script's variables are compared with what they were when the loops began, and when the training
pass began. Only a change that has been seen counts, so that a script which is exact gets no warning.
"""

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
from tracker._run.loop.variables import is_users_module, reachable, script_frames, script_variables

_MOST_ROWS = 20_000
#: An integer of any other name that keeps pace with the step is as likely to be a coincidence.
_COUNTER = re.compile(r"(step|iter|batch|update|count)[^.]*$|^(i|n|t|it)$", re.IGNORECASE)
_ATTACH = "pass it to run.attach"
_WRAP = "keep it in an attached object that has state_dict and load_state_dict"
#: For each kind of state, what was seen and what to do about it.
_MESSAGES = {
    "object": f"changes during training and is not attached; {_ATTACH}",
    "random": f"is a random generator of your own; use the global ones, or {_WRAP}",
    "iterator": "is an iterator that would start again; give the data to run.steps instead",
    "order": "is reordered from epoch to epoch; shuffle a fresh copy, or use a DataLoader",
    "buffer": f"collects samples that a resume would lose; {_WRAP}",
    "counter": "counts steps and would start again; use run.step",
    "position": f"keeps a position in the data; {_WRAP}",
    "carried": f"is carried from step to step; {_WRAP}",
}


class _Mark(NamedTuple):
    """What one variable was. ``identity`` is its id, so that nothing is kept alive."""

    kind: str
    identity: int
    value: Any
    #: For a sequence, a summary that does not depend on the order.
    contents: Any = None


class UnsavedState:
    """Owns the earlier marks of the script's variables, and the risks that have been found."""

    def __init__(self) -> None:
        #: Each says why a resume may not be exact, and what to do.
        self.risks: dict[str, None] = {}
        self._before_loops: dict[str, tuple[_Mark, int]] = {}
        self._before_pass: dict[str, _Mark] = {}
        self._passes = 0

    def add(self, risk: str) -> None:
        self.risks[risk] = None

    def begin_loops(self, step: int, saved: Iterable[object]) -> None:
        """``saved`` are the objects whose state a checkpoint holds."""
        for name, mark in _marks(saved).items():
            earlier = self._before_loops.get(name)
            if earlier is None or earlier[0].identity != mark.identity or mark.kind == "number":
                self._before_loops[name] = (mark, step)

    def wants_pass(self) -> bool:
        """Looking takes a millisecond, so passes are sampled: the 1st, 2nd, 4th, 8th and so on."""
        self._passes += 1
        self._before_pass = {}
        return self._passes.bit_count() == 1

    def begin_pass(self, saved: Iterable[object], data: object) -> None:
        self._before_pass = _marks([*saved, data])  # a resume replays the data of this pass

    def end_pass(self, step: int, saved: Iterable[object], data: object) -> None:
        if self._before_pass:
            self.check(step, saved, data)
            self._before_pass = {}

    def check(self, step: int, saved: Iterable[object], data: object) -> None:
        for name, now in _marks(saved).items():
            before, since = self._before_loops.get(name, (None, step))
            kinds = [_change(before, now, step - since)] if before else []
            if (before := self._before_pass.get(name)) and now.kind != "number":
                kinds.append(_change(before, now, 0))
            if (kind := next(filter(None, kinds), None)) and (
                now.identity != id(data) or kind == "order"
            ):
                self.add(f"{name!r} {_MESSAGES[kind]}")

    def check_accumulation(self) -> None:
        """For a loop whose optimizer does not run at every step."""
        names = {
            name for frame in itertools.islice(script_frames(), 1) for name in frame.f_code.co_names
        }
        if "enumerate" in names and "batch" not in names:
            self.add(
                "enumerate starts again on a resume, so count accumulated batches with run.batch"
            )


def _change(before: _Mark, now: _Mark, steps: int) -> str | None:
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


def _marks(saved: Iterable[object]) -> dict[str, _Mark]:
    held = reachable({str(index): each for index, each in enumerate(saved)}).values()
    closed = {id(each) for each in held}
    for module in filter(_is_module, held):
        closed.update(map(id, itertools.chain(module.modules(), module.parameters())))
    for each in held:  # such as the schedulers inside a SequentialLR
        closed.update(map(id, vars(each).get("_schedulers", ()) if _is_stateful(each) else ()))
    marks = {}
    for name, value in reachable(script_variables(), closed).items():
        with suppress(Exception):  # these are the user's objects, and looking must never fail
            if (type(value) is not int or _COUNTER.search(name)) and (mark := _mark(value, closed)):
                marks[name] = mark
    return marks


def _mark(value: Any, closed: set[int]) -> _Mark | None:
    torch, kind, identity = sys.modules["torch"], type(value), id(value)
    if kind is int:
        return _Mark("number", 0, value)
    if (state := _random_state(value)) is not None:
        return _Mark("random", identity, hash(repr(state)))
    if _is_module(value):
        tensors = [t for t in (*value.parameters(), *value.buffers()) if id(t) not in closed]
        own = [] if any(id(each) in closed for each in value.modules()) else tensors[-1:]
        sample = [*(t for t in tensors[:1] if isinstance(t, torch.nn.Parameter)), *own]
        return _Mark("object", identity, digest(sample, read_devices=True))
    if isinstance(value, torch.optim.Optimizer):
        return _Mark("object", identity, digest([*value.state.values()][:1], read_devices=True))
    if _is_stateful(value):
        return _Mark("object", identity, digest(vars(value), read_devices=True))
    if isinstance(value, Iterator):
        return _iterator_mark(value)
    if is_users_module(kind.__module__) and _gives_batches(kind):
        numbers = {k: v for k, v in vars(value).items() if type(v) is int and "epoch" not in k}
        return _Mark("position", identity, numbers)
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


def _iterator_mark(value: Any) -> _Mark | None:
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
        return _Mark("iterator", id(value), place)
    if isinstance(value, io.IOBase):
        return None
    left = operator.length_hint(value, -1)
    taken = getattr(value, "_num_yielded", None)  # a DataLoader's iterator has it
    return _Mark("iterator", id(value), None if taken is None and left < 0 else (taken, left))


def _sequence_mark(value: Any) -> _Mark | None:
    torch, numpy = sys.modules["torch"], sys.modules["numpy"]
    if type(value) in (list, deque):
        last = value[-1] if value else None
        if (
            isinstance(last, tuple)
            and any(hasattr(each, "shape") for each in last)
            and type(value) is deque
        ):
            return _Mark("buffer", id(value), id(last))
        rows = [*map(id, itertools.islice(value, _MOST_ROWS))]
    elif type(value) in (torch.Tensor, numpy.ndarray) and value.ndim and 0 not in value.shape:
        if max(value.shape) == 1:
            return None
        if len(value) <= _MOST_ROWS and not value[0].any() and not value.any():
            return _Mark("zeros", id(value), None)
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
    return _Mark("order", id(value), hash(tuple(rows)), contents)


def _gives_batches(kind: type) -> bool:
    return any(name == "__iter__" or "next" in name or "batch" in name for name in vars(kind))


def _is_module(value: object) -> bool:
    return issubclass(type(value), sys.modules["torch"].nn.Module)


def _is_stateful(value: object) -> bool:
    return all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict", "__dict__"))
