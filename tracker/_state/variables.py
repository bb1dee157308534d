"""The variables that the script's loops carry: saving them, and putting them back on a resume.

They are those of the user's running code that have changed, or were first set, since the loops
began. A step's temporaries are first set inside a pass, and are kept only if they are small.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice, product
from typing import Any

from torch import Tensor, nn
from torch.utils import data

from tracker._checkpoints.codec import pack_copy, unpack
from tracker._shared.foreign import ipython_shell
from tracker._shared.secrets import mask_text
from tracker._shared.text import locate, warn
from tracker._state import frames, gradients, inputs, values
from tracker._state.attached import Attached
from tracker._state.baseline import Baseline, Elsewhere
from tracker._state.changes import TOO_LARGE, Change, Comparison
from tracker._state.encoding import Link, link
from tracker._state.frames import Locals, Scope
from tracker._state.restoration import Restoration
from tracker._state.values import Kind, Path, kind_of, label

#: Scopes of our own: the attached objects, the data of the training pass, and that given to ``fit``.
ATTACHED, PASS, GIVEN = "attached", "pass", "given"
_MOST_NOTED, _MOST_ARRAYS = 3000, 8
_NUMBERS = (int, float, bool, type(None))
_CLOCKS = (time.time, time.monotonic, time.perf_counter)
#: A reading that the script took before this module was imported is at most this much older.
_SETUP_SECONDS = 60.0
_FIRST_READINGS = [clock() - _SETUP_SECONDS for clock in _CLOCKS]
_EMPTY: dict[str, Any] = {"changes": [], "table": [], "gradients": [], "unsaved": {}, "clocks": []}
_EMPTY |= {"starts": {}, "inputs": None, "moving": False, "rebound": []}


class Variables:
    """Owns the baseline, what was noted as the epoch and the pass began, and the saved changes."""

    def __init__(
        self, attached: Attached, transient: Collection[str], closed: Iterable[Any]
    ) -> None:
        """``closed`` are objects that save their own state, such as plugins."""
        self.gradients = gradients.Gradients()
        #: A checkpoint's variables, until the resume is live.
        self.saved: dict[str, Any] | None = None
        #: What may have state and is not in the latest checkpoint, each with the reason.
        self.unsaved: dict[str, str] = {}
        #: One of those, such as a simulator, has been seen to change.
        self.loses_state = False
        #: The names in ``transient`` that no variable has had so far.
        self.unmatched = set(transient)
        self._attached, self._transient, self._closed = attached, transient, list(closed)
        self._baseline: Baseline | None = None
        self._inputs = inputs.Inputs(splits=[], copies=[], data=[])
        self._data: dict[str, Any] = {}
        self._links: set[Link] = set()
        #: Each noted state, with the id of the object that had it.
        self._starts: dict[str, dict[Path, tuple[Any, int]]] = {}
        #: The names that existed as each open pass began, and those that were first set in one.
        self._existing: list[set[Path]] = []
        self._temporaries: dict[Path, int] = {}
        self._too_large: set[Path] = set()
        self._arrays: list[Path] = []
        self._built: dict[int, Any] = {}
        self._frozen: dict[str, Any] | None = None

    @property
    def has_baseline(self) -> bool:
        return self._baseline is not None

    def over_the_limit(self) -> list[str]:
        return [name for name, why in self.unsaved.items() if why == TOO_LARGE]

    def close(self) -> None:
        self.gradients.close()
        self._baseline, self._frozen, self._built, self._data = None, None, {}, {}

    def scopes(self) -> dict[str, Scope]:
        given = {
            name: value
            for frame in frames.stack()
            if str(frame.f_globals.get("__name__")).startswith("tracker.training")
            for name, value in Locals(frame).read().items()
            if isinstance(value, data.Dataset | data.DataLoader)
        }
        users = frames.scopes(frozenset(getattr(ipython_shell(), "user_ns_hidden", ())))
        ours = {GIVEN: Scope(given), PASS: Scope(self._data)}
        return {ATTACHED: Scope(self._attached.by_name), **users, **ours}

    def _transient_paths(self) -> dict[Any, str]:
        """A plain name holds anywhere. A dotted one is for that object, under any of its names."""
        found: dict[Any, str] = {name: name for name in self._transient}
        dotted = [name for name in self._transient if "." in name]
        for (scope, variables), name in product(self.scopes().items() if dotted else (), dotted):
            *keys, last = name.split(".")
            found[scope, *keys, last] = name
            with suppress(Exception):
                holder = values.value_at({scope: variables}, (scope, *keys))
                if self._baseline and (known := self._baseline.find(holder)):
                    found[*known.path, last] = name
        return found

    def _elsewhere(self, left_out: Container[Path] = ()) -> Elsewhere:
        attached = self._attached.by_name.values()
        whole = [each for each in attached if not values.has_state_dict(each)]

        names = self._transient_paths()

        def is_transient(path: Path) -> bool:
            ends = (path[:end] for end in range(2, len(path) + 1)) if self._transient else ()
            found = [names.get(end) or names.get(end[-1]) for end in ends]
            self.unmatched.difference_update(found)
            return path in left_out or any(found)

        closed = {*map(id, (*self._closed, *whole))}
        return Elsewhere(self._attached.contents, {*map(id, attached)}, closed, is_transient)

    # The loops say where they are.

    def begin_loop(self) -> None:
        """Takes the baseline. From here on, a checkpoint has only what changes."""
        states, scopes = self._attached.states(), self.scopes()
        self._frozen, self._too_large, self._starts = None, set(), {}
        mask_text("")  # which learns the secrets of the flags and the environment
        self._baseline = baseline = Baseline(scopes, elsewhere := self._elsewhere())
        self._inputs = inputs.describe(baseline, values.leaves(states), elsewhere)
        # What the code between two loops has set is no longer a step's temporary.
        now = {path: id(value) for path, value in _variables(scopes)}
        self._temporaries = {
            p: was for p, was in self._temporaries.items() if now.get(p, was) == was
        }
        if self.saved is None:
            baseline.release()

    def enter_pass(self) -> None:
        self._existing.append({path for path, _ in _variables(self.scopes())})

    def leave_pass(self, *, drop_data: bool) -> None:
        if drop_data:
            self.drop_data()
        existing = self._existing.pop() if self._existing else None
        for path, value in _variables(self.scopes()) if existing is not None else ():
            if path in self._temporaries or path not in (existing or ()):
                self._temporaries[path] = id(value)

    def note_start(self, of: str, batches: Any = None) -> None:
        """Notes numbers, generators, iterators and lengths as an ``epoch`` or a ``pass`` begins.

        A resume repeats the code at the top of the epoch and the pass's finished batches from these.
        """
        self._frozen = None
        self.drop_data()
        self._data.update({} if values.is_plain(batches) else {"data": batches})
        scopes, starts, baseline, elsewhere = self.scopes(), {}, self._baseline, self._elsewhere()
        plugins = {*map(id, self._closed)}

        def skip(part: Any) -> bool:
            large = isinstance(part, nn.Module | Tensor | defaultdict) or values.holds_tensors(part)
            return id(part) in plugins or bool(large and baseline and baseline.find(part))

        self._links = set()
        for roots in ({PASS: scopes.pop(PASS)}, scopes):
            with suppress(Exception):  # such as a dict that another thread is changing
                for path, holder, part in islice(values.walk(roots, skip), _MOST_NOTED):
                    if type(part) not in _NUMBERS:
                        self._links.add(link(holder, path[-1], part, path[0]))
                    state = _start_of(holder, part)
                    if state is not _NOTHING and not elsewhere.is_transient(path):
                        starts[path] = state, id(_owner_of_start(holder, part))
        self._starts[of] = starts

    def drop_data(self) -> None:
        self._data.clear()
        self._starts.pop("pass", None)

    def freeze(self, *, late: bool = False) -> Mapping[str, Any]:
        """Keeps the variables as they are now for any checkpoint before the next loop.

        A resume runs the code after the loop again, so what that code changes must not be saved.
        If that is too ``late``, at least the modes that it has put the models in are left out.
        """
        self._frozen, states = None, self._attached.states()
        self._frozen = frozen = unpack(pack_copy(self.state_dict(), "the variables"))
        if late:
            modes = (("training",), ("requires_grad",))
            frozen["changes"] = [each for each in frozen["changes"] if each[1][-1:] not in modes]
        del states  # the ids in it were needed until now
        return dict(frozen)

    # Saving

    def state_dict(self) -> dict[str, Any]:
        """Call it while the result of the latest ``Attached.states`` is alive."""
        if self.saved is not None:  # nothing has been trained since
            return self.saved | {"gradients": []}
        if self._frozen is not None or self._baseline is None:
            return self._frozen or _EMPTY
        try:
            return self._changes(self._baseline)
        except Exception as error:  # the attached objects are still worth a checkpoint
            warn(f"this checkpoint has none of the script's variables: {locate(error)}")
            return _EMPTY | {"unsaved": {"every variable": type(error).__name__}}

    def _changes(self, baseline: Baseline) -> dict[str, Any]:
        scopes = self.scopes()
        new = {p for p, _ in _variables(scopes) if self._existing and p not in self._existing[0]}
        elsewhere = self._elsewhere(self._passed_settings(scopes, baseline))
        temporaries = new | self._temporaries.keys()
        found = Comparison(baseline, elsewhere, self._links, temporaries, self._too_large)
        found.run(scopes)
        starts = {of: list(_moved(scopes, noted, baseline)) for of, noted in self._starts.items()}
        state = {
            "changes": found.changes,
            "rebound": found.rebound,
            "table": found.encoder.table,
            "gradients": self.gradients.saved(found.learning),
            "unsaved": {name: found.unsaved[name] for name in found.moving} | found.unsaved,
            "moving": bool(found.moving),
            "clocks": _clock_ranges(),
            "starts": starts,
            "inputs": self._inputs,
        }
        self._note_saved(state)
        return state

    def _passed_settings(self, scopes: Mapping[str, Scope], baseline: Baseline) -> set[Path]:
        """An argument that only passes a setting on to a function stays the script's to give."""
        return {
            (name, key)
            for name, scope in scopes.items()
            if isinstance(scope, Locals) and name not in baseline.first_scopes
            for key, value in scope.arguments().items()
            if id(value) in baseline.plain
            and self._starts.get("pass", {}).get((name, key), [value])[0] is value
        }

    def _note_saved(self, state: Mapping[str, Any]) -> None:
        self.unsaved, self.loses_state, self._arrays = (
            state["unsaved"],
            state["moving"],
            [],
        )
        for action, path, node in state["changes"]:
            is_entry = action == "set" and type(node) is list and node[0] == "entry"
            index = node[1] if is_entry else node if action == "fill" else None
            if index is not None and "array" in state["table"][index]:
                self._arrays.append(path)

    def carried_arrays(self) -> dict[str, Any]:
        """State that could not be saved, such as a simulator's, shows in these before the weights."""
        scopes, found = self.scopes() if self.unsaved else {}, {}
        for path in self._arrays[:_MOST_ARRAYS] if self.unsaved else ():
            with suppress(Exception):
                found[f"{label(path)!r} in {path[0]}"] = values.value_at(scopes, path)
        return found

    # Resuming

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.saved = _EMPTY | dict(state)

    def changes_structure_of(self, name: str) -> bool:
        """Whether the loops had given an attached object other layers, buffers or parameter groups."""
        paths = [path for _, path, _ in self.saved["changes"]] if self.saved else []
        return any(
            p[:2] == (ATTACHED, name) and {"_modules", "_buffers", "param_groups"} & {*p[-2:]}
            for p in paths
        )

    def check_inputs(self, saved: Mapping[str, Any]) -> list[str]:
        """Raises if training must not go on. Returns the names of the data that is not as it was."""
        if not (saved["inputs"] and self._baseline):
            return []
        self._inputs["copies"] = saved["inputs"]["copies"]
        restored = {path for _, path, _ in saved["changes"]}
        return inputs.check(saved["inputs"], self._inputs, self._baseline, restored)

    def restore(self, saved: Mapping[str, Any], *, whole: bool) -> dict[str, str]:
        """Returns what could not be put back. Only ``whole`` moves iterators and sets gradients."""
        assert self._baseline is not None
        restoration = Restoration(self._baseline, self.scopes(), saved["table"], self._built)
        skipped = inputs.other_splits(saved["inputs"], self._inputs) if saved["inputs"] else set()
        ranges = list(zip(saved["clocks"], _clock_ranges(), strict=False))

        def is_clock_reading(then: Any, now: Any) -> bool:
            """Another process's reading means nothing here, so this one's stays."""
            floats = type(then) is float and type(now) is float
            return floats and any(a <= then <= b and c <= now <= d for (a, b), (c, d) in ranges)

        for change in map(Change._make, saved["changes"]):
            if change.path not in skipped and (self._data or change.path[:1] != (PASS,)):
                restoration.apply(change, is_clock_reading)
            if change.action == "temporary":
                self._temporaries[change.path] = 0
        restoration.note_renamed(saved.get("rebound", ()))
        if whole:
            restoration.undo_others()
            restoration.decoder.advance_iterators()
            self._restore_gradients(self._baseline, saved["gradients"])
            self._note_saved(saved)
        return restoration.failed

    def _restore_gradients(self, baseline: Baseline, saved: list[tuple[Path, Any]]) -> None:
        pairs = [(baseline.get(path), gradient) for path, gradient in saved]
        had_one = {id(parameter) for parameter, _ in pairs}
        for each in baseline.objects.values():
            if isinstance(each, Tensor) and each.is_leaf and id(each) not in had_one:
                each.grad = None
        for parameter, gradient in pairs:
            is_there = isinstance(parameter, Tensor) and not nn.parameter.is_lazy(parameter)
            if is_there and (gradient is None or gradient.shape == parameter.shape):
                gradients.put_back(parameter, gradient)

    def go_back_to_start(self, of: str) -> Any:
        """Undoes what has moved since the epoch or the pass began. Returns the pass's data."""
        scopes = self.scopes()
        for path, state in self.saved["starts"].get(of, ()) if self.saved else ():
            with suppress(Exception):  # it may be made only later in the repeated code
                part = values.parts_of(holder := values.value_at(scopes, path[:-1]))[path[-1]]
                if kind_of(part) is Kind.GENERATOR:
                    values.set_state(part, state)
                elif kind_of(part) is Kind.ITERATOR:
                    values.advance(part, state)
                elif type(part) is list and type(state) is tuple:
                    del part[state[0] :]
                elif type(state) in _NUMBERS and not (type(state) is float and _is_now(part)):
                    values.set_part(holder, path[-1], state)
        return self._data.get("data")

    def end_resume(self) -> None:
        self.saved, self._built = None, {}
        if self._baseline:
            self._baseline.release()


_NOTHING: Any = object()


def _variables(scopes: Mapping[str, Scope]) -> Iterator[tuple[Path, Any]]:
    users = ((name, scope) for name, scope in scopes.items() if name not in (ATTACHED, PASS, GIVEN))
    return chain.from_iterable(
        [((name, key), value) for key, value in scope.read().items()] for name, scope in users
    )


def _start_of(holder: Any, part: Any) -> Any:
    if type(part) in _NUMBERS:
        fits = type(part) is not int or abs(part) < 2**64
        return part if fits and values.is_keyed(holder) else _NOTHING
    if type(part) is list:
        return (len(part),)
    if (kind := kind_of(part)) is Kind.GENERATOR:
        return values.state_of(part)
    position = values.position_of(part) if kind is Kind.ITERATOR else None
    return _NOTHING if position is None else position


def _owner_of_start(holder: Any, part: Any) -> Any:
    return holder if type(part) in _NUMBERS else part


def _moved(
    scopes: Mapping[str, Scope], noted: Mapping[Path, tuple[Any, int]], baseline: Baseline
) -> Iterator[tuple[Path, Any]]:
    """Yields the noted states, without the numbers that are the same now, which may be settings.

    A name may lead to another of the script's objects by now, which must not get the first one's.
    """
    holders: dict[Path, tuple[Any, Mapping[Any, Any]]] = {}
    for path, (state, owner_id) in noted.items():
        if path[:-1] not in holders:
            holders[path[:-1]] = None, {}
            with suppress(Exception):
                holder = values.value_at(scopes, path[:-1])
                holders[path[:-1]] = holder, values.parts_of(holder)
        holder, parts = holders[path[:-1]]
        now = parts.get(path[-1], state)
        if id(owner := _owner_of_start(holder, now)) != owner_id and baseline.find(owner):
            continue
        now = (len(now),) if type(now) is list else now
        if not (type(now) is type(state) and values.is_plain((state, now)) and now == state):
            yield path, state


def _clock_ranges() -> list[tuple[float, float]]:
    return [(first, clock()) for first, clock in zip(_FIRST_READINGS, _CLOCKS, strict=True)]


def _is_now(value: Any) -> bool:
    return type(value) is float and any(low <= value <= high for low, high in _clock_ranges())
