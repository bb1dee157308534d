"""What the script's variables were when its loops began, and how they have changed since.

Every run of the script makes these objects again, so a checkpoint needs only the changes. An object
that is still the same one is filled in place, which keeps its aliases. Any other is bound anew.
"""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from tracker._shared.digests import Digest
from tracker._state import marks, values
from tracker._state.frames import Scope
from tracker._state.values import LONG, Kind, Path, kind_of

#: Arrays are read whole until they add up to this, and from there on by a sample.
MOST_READ_BYTES = 2**24
#: The same goes for the values inside the items of long containers.
_MOST_READ_PARTS = 100_000
_MOST_OBJECTS = 100_000
#: In ``Known.changed``, this stands for the contents that are not parts by key.
CONTENTS = ("contents",)


@dataclass(frozen=True)
class Elsewhere:
    """What is saved with the attached objects, or not at all."""

    #: What identifies each container and array in the attached objects' states.
    contents: Container[int] = ()
    #: The ids of the attached objects themselves.
    objects: Container[int] = ()
    #: The ids of the objects that are not looked into, and a test for such paths.
    closed: Container[int] = ()
    is_transient: Callable[[Path], bool] = lambda path: False

    def __contains__(self, key: object) -> bool:
        return key in self.contents or key in self.objects


@dataclass(eq=False, slots=True)
class Known:
    """One object as it was. Nothing here keeps a tensor alive."""

    path: Path
    type: type
    #: Lists and dicts take no weak reference, so they are known by their id alone.
    reference: Callable[[], Any] | None
    #: Each part is a plain value or a ``Known``.
    parts: dict[Any, Any] = field(default_factory=dict)
    keyed: bool = True
    #: A shallow copy of a long container, and all that its items held if that is not too much.
    items: Any = None
    inside_items: list[Any] | None = None
    mark: Any = None
    #: For a variable that cannot be saved, this tells whether it has moved on.
    inside: str | None = None
    #: The keys that have been seen to differ. They stay changed, since a later run may begin with
    #: other values there.
    changed: set[Any] = field(default_factory=set)

    def has_unchanged_items(self) -> bool:
        """Whether the items that a long container had are as they were, wherever they are now."""
        inside = self.inside_items
        return bool(self.mark == marks.digest_of_items(self.items)) and (
            inside is None or inside == marks.inside_items(self.items, len(inside))
        )


class Baseline:
    """Owns the description of every object that the variables reached when it was taken."""

    def __init__(self, scopes: Mapping[str, Scope], elsewhere: Elsewhere) -> None:
        self.scopes = {name: Known((name,), Scope, None) for name in scopes}
        self.first_scopes = frozenset(scopes)
        #: The ids of the plain values.
        self.plain: set[int] = set()
        #: Every known object, until ``release``. A restore needs them, wherever they are by then.
        self.objects: dict[Known, Any] = {}
        self._by_id: dict[int, Known] = {}
        self._by_storage: dict[int, Known] = {}
        self._texts: dict[int, Path] = {}
        self._unread_bytes, self._unread_parts = MOST_READ_BYTES, _MOST_READ_PARTS
        waiting = deque((self.scopes[name], scope) for name, scope in scopes.items())
        # A dict with objects as keys, as an optimizer has, gives paths that depend on its order.
        last: deque[tuple[Known, Any]] = deque()
        while (waiting or last) and len(self._by_id) < _MOST_OBJECTS:
            known, value = (waiting or last).popleft()
            with suppress(Exception):  # one odd object must not hide the others
                self._describe(known, value, elsewhere)
                for found, part in self._add_parts(known, value, elsewhere):
                    by_object = isinstance(part, dict) and not values.is_keyed(part)
                    (last if by_object else waiting).append((found, part))

    def _add_parts(self, known: Known, value: Any, elsewhere: Elsewhere) -> Iterator[Any]:
        for key, part in values.parts_of(value).items():
            path = (*known.path, key)
            if kind_of(part) is Kind.PLAIN:
                known.parts[key] = part
                self.plain.add(id(part))
                if isinstance(part, str | PurePath) and known.keyed:
                    self._texts.setdefault(id(part), path)
            elif found := self.find(part):
                known.parts[key] = found
            else:
                found = known.parts[key] = Known(path, type(part), _reference_to(part))
                self._by_id[id(part)], self.objects[found] = found, part
                if id(part) not in elsewhere.closed and not elsewhere.is_transient(path):
                    yield found, part

    def _describe(self, known: Known, value: Any, elsewhere: Elsewhere) -> None:
        kind, known.keyed = kind_of(value), values.is_keyed(value)
        if kind is Kind.CONTAINER and len(value) > LONG:
            known.items, known.mark = copy.copy(value), marks.digest_of_items(value)
            known.inside_items = marks.inside_items(known.items, self._unread_parts)
            self._unread_parts -= len(known.inside_items or ())
        elif kind is Kind.ARRAY:
            if isinstance(value, Tensor) and values.is_dense(value):
                self._by_storage.setdefault(value.untyped_storage().data_ptr(), known)
            if values.address_of(value) not in elsewhere.contents:
                on_host = values.is_dense(value) and getattr(value, "is_cpu", True)
                whole = on_host and value.nbytes <= self._unread_bytes
                self._unread_bytes -= value.nbytes if whole else 0
                known.mark = marks.mark_of(value, whole=whole or value.nbytes <= marks.SMALL_BYTES)
        elif id(value) not in elsewhere.objects:
            known.mark = own_mark(value)
            if known.mark is None and values.hides_state(value) and len(known.path) <= 3:
                known.inside = marks.digest_of_inside(value)

    def release(self) -> None:
        self.objects = {}

    def find(self, value: Any) -> Known | None:
        known = self._by_id.get(id(value))
        if known is None or known.reference is None:
            return known if known and known.type is type(value) else None
        return known if known.reference() is value else None

    def loaders(self) -> Iterator[Any]:
        known = (each for each in self._by_id.values() if issubclass(each.type, DataLoader))
        return filter(
            lambda each: each is not None, (each.reference and each.reference() for each in known)
        )

    def scope(self, name: str) -> Known:
        """A function that was called only later had no variables at first."""
        return self.scopes.setdefault(name, Known((name,), Scope, None))

    def at(self, path: Path, *, unwrapped: bool = False) -> Any:
        """Returns the ``Known`` or the plain value that was there. Raises ``LookupError``.

        A model's wrappers, such as DDP, may differ between two runs, so a path goes through them.
        """
        found, keys = self.scopes[path[0]], deque(path[1:])
        while keys or (unwrapped and _wrapped_in(found)):
            if type(found) is not Known:
                raise KeyError(keys[0])
            inner, enters = _wrapped_in(found), len(keys) > 1 and keys[1] in values.WRAPPED
            if inner and not enters and list(keys) != ["_modules"]:
                found = inner
            elif enters and keys[0] == "_modules" and keys[1] not in found.parts[keys[0]].parts:
                keys = deque([*keys][2:])
            else:
                found = found.parts[keys.popleft()]
        return found

    def value_at(self, path: Path) -> Any:
        return self.objects[found] if type(found := self.at(path)) is Known else found

    def get(self, path: Path) -> Any:
        with suppress(LookupError):
            return self.value_at(path)
        return None

    def node_for(self, value: Any) -> list[Any] | None:
        """Refers to a known object, to a view of a known tensor, or to a known text.

        A text that is only passed on, such as a folder or a key, thus stays the script's to give.
        """
        if known := self.find(value):
            return ["known", known.path]
        if isinstance(value, str | PurePath):
            return ["known", self._texts[id(value)]] if id(value) in self._texts else None
        if type(value) is Tensor and values.is_dense(value) and not value.requires_grad:
            known = self._by_storage.get(address := value.untyped_storage().data_ptr())
            base = known.reference() if known and known.reference else None
            same = base is not None and base.untyped_storage().data_ptr() == address
            if known and address and same and base.dtype == value.dtype:  # type: ignore[union-attr]
                offset = value.storage_offset()
                return ["known", known.path, tuple(value.shape), value.stride(), offset]
        return None

    def is_same(self, before: Any, now: Any) -> bool:
        """Whether a part is the same object, or an equal plain value."""
        if type(before) is Known:
            return self.find(now) is before
        return before is now or (type(before) is type(now) and bool(before == now))

    def has_new_contents(self, known: Known, value: Any, parts: Mapping[Any, Any]) -> bool:
        """Whether an array, a state or a container that changes as a whole is not what it was."""
        if CONTENTS in known.changed:
            return True
        if known.items is not None:
            return not (_is_equal(value, known.items) and known.has_unchanged_items())
        if isinstance(value, Tensor | np.ndarray):
            return not known.mark or known.mark != marks.mark_of(value, whole=known.mark.whole)
        if known.keyed and values.is_keyed(value):
            return known.mark is not None and known.mark != own_mark(value)
        if len(value) > LONG or known.parts.keys() != parts.keys():
            return True
        return not all(map(self.is_same, known.parts.values(), parts.values()))


def _wrapped_in(known: Any) -> Any:
    is_wrapper = type(known) is Known and known.parts.keys() == {"_modules"}
    return next(iter(known.parts["_modules"].parts.values()), None) if is_wrapper else None


def own_mark(value: Any) -> Any:
    """Sums up the state that a value has beside its parts, if it has any."""
    kind = kind_of(value)
    if kind is Kind.ITERATOR:
        return values.position_of(value)
    if kind is Kind.GENERATOR or values.uses_state_dict(value):
        return Digest(values.state_of(value), sampled=kind is not Kind.GENERATOR).hex()
    return None


def _is_equal(container: Any, before: Any) -> bool:
    """Python compares items by identity first, so an untouched container is quick."""
    try:
        is_reordered = isinstance(container, dict) and list(container) != list(before)
        return not is_reordered and bool(container == before)
    except (RuntimeError, ValueError):  # two different arrays have no single answer
        return False


def _reference_to(value: Any) -> Callable[[], Any] | None:
    if isinstance(value, tuple | frozenset):
        return lambda: value  # it cannot be filled, so another must never be taken for it
    try:
        return weakref.ref(value)
    except TypeError:
        return None
