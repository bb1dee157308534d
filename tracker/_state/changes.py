"""Listing how the variables differ from their baseline."""

from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tracker._state import marks, values
from tracker._state.baseline import CONTENTS, Baseline, Elsewhere, Known
from tracker._state.encoding import Encoder, Link, TooLarge, link
from tracker._state.frames import Scope
from tracker._state.values import Kind, Path, kind_of, label

#: The most that a checkpoint holds of what is not attached, and of one temporary.
MOST_BYTES, MOST_TEMPORARY_BYTES = 2**30, 2**12
TOO_LARGE = "over the limit of 1 GiB"


class Change(NamedTuple):
    #: ``set``, ``temporary`` and ``drop`` are for the part at the path. ``fill``, ``state``,
    #: ``order`` and ``permute`` are for the object there. An upgraded checkpoint may also have
    #: ``class``, for an optimizer, and ``seeded``, for generators that are known only by their seeds.
    action: str
    path: Path
    data: Any = None


class Comparison:
    """Owns one walk through the variables, and the changes that it has found."""

    def __init__(
        self,
        baseline: Baseline,
        elsewhere: Elsewhere,
        links: Container[Link],
        temporaries: Container[Path],
        too_large: set[Path],
    ) -> None:
        """``too_large`` has the paths that are not worth trying again, and gets this walk's."""
        self.changes: list[Change] = []
        self.unsaved: dict[str, str] = {}
        #: Those of them whose arrays or generators have been seen to change.
        self.moving: list[str] = []
        #: The global variables that existed before the loops, and are bound to something else now.
        self.rebound: list[Path] = []
        #: The tensors that have a gradient.
        self.learning: list[tuple[Path, Tensor]] = []
        self.encoder = Encoder(links, self, elsewhere, MOST_BYTES)
        self._baseline, self._elsewhere = baseline, elsewhere
        self._temporaries, self._too_large = temporaries, too_large
        self._waiting: deque[tuple[Known, Any]] = deque()
        self._seen: set[Known] = set()
        #: The ids of the attributes of the objects that have a ``state_dict``.
        self._owned: set[int] = set()

    def run(self, scopes: Mapping[str, Scope]) -> None:
        for name, scope in scopes.items():
            self._waiting.append((self._baseline.scope(name), scope))
        while self._waiting:
            known, value = self._waiting.popleft()
            try:
                self._compare(known, value)
            except Exception as error:  # such as a dict that another thread is changing
                self.unsaved[label(known.path)] = f"unreadable: {type(error).__name__}"

    def value_at(self, path: Path) -> Any:
        return self._baseline.value_at(path)

    def loaders(self) -> Iterator[Any]:
        return self._baseline.loaders()

    def node_for(self, value: Any) -> list[Any] | None:
        if known := self._baseline.find(value):
            self._visit(known, value)
        elif id(value) in self._elsewhere.closed:
            return ["opaque", type(value).__name__]
        return self._baseline.node_for(value)

    def _visit(self, known: Known, value: Any) -> None:
        if known not in self._seen:
            self._seen.add(known)
            if id(value) not in self._elsewhere.closed and not self._elsewhere.is_transient(
                known.path
            ):
                self._waiting.append((known, value))

    def _compare(self, known: Known, value: Any) -> None:
        kind, elsewhere, parts = kind_of(value), self._elsewhere, values.parts_of(value)
        if kind is Kind.OBJECT and values.has_state_dict(type(value)):
            self._owned.update(map(id, parts.values()))
        saved = id(value) in elsewhere.contents or self._is_attached(value)
        if kind is Kind.ARRAY:
            saved = saved or values.address_of(value) in elsewhere.contents
            if isinstance(value, Tensor) and value.is_leaf and value.grad is not None:
                self.learning.append((known.path, value))
        elif known.mark is None and values.hides_state(value) and id(value) not in elsewhere:
            self.unsaved[label(known.path)] = type(value).__name__
            if known.inside and known.inside != marks.digest_of_inside(value):
                self.moving.append(label(known.path))
        keyed = known.keyed and values.is_keyed(value)
        # FSDP swaps a module's parameters while it computes, and the state dict holds the real ones.
        if keyed and (kind is Kind.ARRAY or not saved) and known.path[-1] != "_parameters":
            self._compare_parts(known, value, parts)
        else:
            for part in parts.values():
                if found := self._baseline.find(part):
                    self._visit(found, part)
        frozen = isinstance(value, tuple | frozenset)
        if not (saved or frozen) and self._baseline.has_new_contents(known, value, parts):
            known.changed.add(CONTENTS)
            self._add_contents(known, value)

    def _compare_parts(self, known: Known, holder: Any, parts: Mapping[Any, Any]) -> None:
        before, baseline, is_scope = known.parts, self._baseline, known.type is Scope
        for key, part in parts.items():
            if key in before and key not in known.changed:
                if (old := before[key]) is part:
                    continue
                if baseline.is_same(old, part):
                    if type(old) is Known:
                        self._visit(old, part)
                    continue
            path = (*known.path, key)
            if self._elsewhere.is_transient(path) or (not is_scope and self._is_attached(part)):
                continue
            known.changed.add(key)
            at = link(holder, key, part, known.path[0])
            action = "temporary" if path in self._temporaries else "set"
            self._add(action, path, lambda: self.encoder.node(part, at))  # noqa: B023
            if type(holder) is Scope and action == "set" and key in before:
                self.rebound.append(path)
        if not is_scope and list(before) != list(parts):
            gone = [key for key in before if key not in parts]
            self.changes += [Change("drop", (*known.path, key)) for key in gone]
            if isinstance(holder, dict):
                self.changes.append(Change("order", known.path, list(parts)))

    def _is_attached(self, part: Any) -> bool:
        """Whether its owner's ``state_dict`` gave this container, or a copy with the same items."""
        if id(part) not in self._owned or kind_of(part) is not Kind.CONTAINER:
            return False
        contents = self._elsewhere.contents
        return id(part) in contents or values.identity_of_items(part) in contents

    def _add_contents(self, known: Known, value: Any) -> None:
        kind = kind_of(value)
        if kind is Kind.ARRAY and not values.is_dense(value):
            self.unsaved[label(known.path)] = type(value).__name__
        elif kind in (Kind.OBJECT, Kind.FOREIGN):
            self._add("state", known.path, lambda: self.encoder.state(value))
        elif (order := _as_permutation(known, value)) is not None:
            self.changes.append(Change("permute", known.path, order))
        else:
            self._add("fill", known.path, lambda: self.encoder.add(value))

    def _add(self, action: str, path: Path, encode: Callable[[], Any]) -> None:
        encoder, temporary = self.encoder, action == "temporary"
        entries, size, left_out = len(encoder.table), encoder.size, len(encoder.left_out)
        encoder.most_bytes = size + MOST_TEMPORARY_BYTES if temporary else MOST_BYTES
        try:
            if path in self._too_large:
                raise TooLarge
            data = encode()
        except Exception as error:
            encoder.undo_after(entries, size)
            if isinstance(error, TooLarge) and not temporary:
                self._too_large.add(path)
            problem = TOO_LARGE if isinstance(error, TooLarge) else type(error).__name__
        else:
            problem = next(iter(encoder.left_out[left_out:]), "")
            if not (action in ("set", "temporary") and type(data) is list and data[0] == "opaque"):
                self.changes.append(Change(action, path, data))
        if problem and not temporary:
            self.unsaved[label(path)] = problem


def _as_permutation(known: Known, value: Any) -> Any:
    """A long list that was only shuffled is saved as its order, and not as its samples."""
    if type(known.items) is not list or not value or type(value[0]) in (int, float):
        return None
    if not known.has_unchanged_items():
        return None
    places = {id(item): index for index, item in enumerate(known.items)}
    order = [places.get(id(item), -1) for item in value]
    return None if -1 in order else np.array(order)
