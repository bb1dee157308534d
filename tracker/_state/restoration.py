"""Making a checkpoint's changes to the variables of another run of the script."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import optim

from tracker._state import values
from tracker._state.baseline import CONTENTS, Baseline, Known
from tracker._state.changes import Change
from tracker._state.decoding import Decoder
from tracker._state.encoding import Entry, Unsavable
from tracker._state.frames import Scope
from tracker._state.values import Path, label

_GONE = "the script has no such variable now"


class Restoration:
    """Owns one restore of the variables, and the list of what it could not put back."""

    def __init__(
        self,
        baseline: Baseline,
        scopes: Mapping[str, Scope],
        table: list[Entry],
        built: dict[int, Any],
    ) -> None:
        self.failed: dict[str, str] = {}
        self.decoder = Decoder(table, baseline, built)
        self._baseline, self._scopes = baseline, scopes

    def apply(self, change: Change, keep_current: Callable[[Any, Any], bool]) -> None:
        """``keep_current`` is asked with the saved and the present value of a part."""
        action, path, data = change
        try:
            if action in ("set", "temporary", "drop"):
                self._change_part(action, path, data, keep_current)
            elif action == "seeded":
                self._restore_by_seed(dict(reversed(data)))
            else:
                self._change_object(action, self._baseline.at(path), data)
        except LookupError:
            problem = _GONE
        except Exception as error:
            problem = f"{error} cannot be built" if isinstance(error, Unsavable) else repr(error)
        else:
            return
        if action != "temporary":
            self.failed[label(path)] = problem

    def note_renamed(self, rebound: Iterable[Path]) -> None:
        """A module takes any name, so only the baseline shows that a global one has gone."""
        for scope, name in rebound:
            if name not in self._baseline.scope(scope).parts:
                self.failed.setdefault(name, _GONE)

    def _restore_by_seed(self, states: Mapping[int, Any]) -> None:
        for known, value in self._baseline.objects.items():
            if type(value) is torch.Generator and value.initial_seed() in states:
                known.changed.add(CONTENTS)
                value.set_state(states[value.initial_seed()])

    def _change_part(
        self, action: str, path: Path, node: Any, keep_current: Callable[[Any, Any], bool]
    ) -> None:
        if len(path) == 2:
            known, holder = self._baseline.scope(path[0]), self._scopes[path[0]]
        else:
            known = self._baseline.at(path[:-1], unwrapped=True)
            holder = self._baseline.objects[known]
        key = path[-1]
        known.changed.add(key)
        parts = values.parts_of(holder)
        if action == "drop":
            values.drop_part(holder, key)
        elif key not in parts:
            values.set_part(holder, key, self.decoder.value(node))
        elif not keep_current(node, parts[key]):
            values.set_part(holder, key, self.decoder.value(node, parts[key]))

    def _change_object(self, action: str, known: Known, data: Any) -> None:
        value = self._baseline.objects[known]
        if action == "order":
            for key in (key for key in data if key in value):
                value[key] = value.pop(key)
            return
        if action == "class":
            if issubclass(cls := getattr(optim, data, object), optim.Optimizer):
                value.__class__ = cls
                vars(value).pop("step", None)  # a scheduler has wrapped the old class's
            return
        known.changed.add(CONTENTS)
        if action == "state":
            values.set_state(value, data)
        elif action == "permute":
            value[:] = [known.items[index] for index in data.tolist()]
        else:
            self.decoder.fill(data, value)

    def undo_others(self) -> None:
        """Puts back the plain values that were as at first in the checkpoint, and are not now."""
        holders = [(self._baseline.scopes.get(name), scope) for name, scope in self._scopes.items()]
        for known, holder in (*holders, *self._baseline.objects.items()):
            if (
                known
                and known.parts
                and known.keyed
                and CONTENTS not in known.changed
                and values.is_keyed(holder)
            ):
                now = values.parts_of(holder)
                for key, before in known.parts.items():
                    plain = type(before) is not Known and key not in known.changed
                    if plain and key in now and not self._baseline.is_same(before, now[key]):
                        values.set_part(holder, key, before)
