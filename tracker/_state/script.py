"""All of the script's own state: its attached objects, its variables and its settings."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tracker._checkpoints.codec import pack, unpack
from tracker._state import readings, settings, values
from tracker._state.attached import Attached, Place
from tracker._state.trained import Trained
from tracker._state.variables import ATTACHED, PASS, Variables
from tracker.errors import CheckpointError

#: The old and the new value of each config key that has changed, or None if none has.
ConfigChanges = Container[Any] | None
#: Beside the weights, the end of a loop keeps the attached objects up to this size.
_MOST_HELD_BYTES = 2**28


class Script:
    """Restores its three parts in the order that they need. It owns the saved objects' states."""

    def __init__(
        self,
        objects: dict[str, Any],
        transient: Collection[str],
        plugins: Iterable[Any],
        config_changes: Callable[[Any], ConfigChanges],
        copy_tensor: Callable[[Tensor], Tensor],
        *,
        may_set_by_hand: bool,
    ) -> None:
        """``config_changes`` compares the present config with the one in a checkpoint."""
        self.attached = Attached(objects)
        self.variables = Variables(self.attached, transient, plugins)
        self.settings = settings.Settings(may_set_by_hand)
        #: The state of each object that is yet to be restored, and the config that trained them.
        self.saved: dict[str, Any] = {}
        self.saved_config: Any = None
        self.trained = Trained(objects)
        self._config_changes, self._copy_tensor = config_changes, copy_tensor

    def _roots(self, names: Iterable[str] | None = None) -> dict[str, Any]:
        objects = self.attached.by_name
        roots = {name: {name: objects[name]} for name in (objects if names is None else names)}
        scopes = self.variables.scopes() if names is None else {}
        return roots | {
            settings.SCOPE + k: scope for k, scope in scopes.items() if k not in (ATTACHED, PASS)
        }

    def attach(
        self, objects: Mapping[str, Any], place: Place, *, restore: bool, staged: bool
    ) -> None:
        """``staged`` says that the checkpoint is from a later loop than the script's first."""
        attached = self.attached
        new = {
            name: item for name, item in objects.items() if attached.by_name.get(name) is not item
        }
        roots = self._roots(attached.by_name) | {name: {name: item} for name, item in new.items()}
        self.settings.note_first(roots, new, place)
        for name, item in objects.items():
            if restore or name not in attached.by_name:
                self._restore_attaching(name, item, place, staged)
            attached.add(name, item, place)
        if restore and self.settings.differ:
            # A changed rate is scaled, so all that steers it must first be as it was saved.
            for name, item in attached.by_name.items():
                self._restore_attaching(name, item, place, staged)
            self.settings.merge(roots, self._config_changes(self.saved_config))
        if self.variables.saved is None:
            self.saved = {name: state for name, state in self.saved.items() if name not in objects}
        self.settings.note_attached(attached.by_name)

    def _restore_attaching(self, name: str, item: Any, place: Place, staged: bool) -> None:
        """What does not fit yet may fit once the script has reached the checkpoint's place."""
        earlier = self.attached.is_replaced_after(name, place)
        if not (earlier and isinstance(item, Optimizer | LRScheduler)):
            must_fit = not (earlier or staged or self.variables.changes_structure_of(name))
            self.attached.restore(name, item, self.saved.get(name), must_fit=must_fit)

    def begin_loop(self, number: int) -> None:
        self.variables.begin_loop()
        roots = self._roots()
        self.settings.note_first(roots, roots.keys() - self.attached.by_name.keys(), (number, 0))
        self.settings.note_by_hand(self.attached.by_name, roots)

    def go_back_to_start(self, of: str) -> Any:
        """Serves the code that a resume repeats in its ``epoch`` or ``pass``. Returns the data."""
        assert self.variables.saved is not None
        self.variables.restore(self.variables.saved, whole=False)
        if of == "epoch":
            self.attached.restore_all(self.saved, must_fit=False)
        return self.variables.go_back_to_start(of)

    def go_live(self) -> tuple[dict[str, str], list[str]]:
        """Returns the variables that could not be restored, and the settings that have changed."""
        assert self.variables.saved is not None
        failed = self.variables.restore(self.variables.saved, whole=True)
        self.attached.restore_all(self.saved)
        self.saved = {k: state for k, state in self.saved.items() if k not in self.attached.by_name}
        roots, changes = self._roots(), self._config_changes(self.saved_config)
        lines = self.settings.merge(roots, changes)
        lines += settings.changed_functions(roots) if changes is not None else []
        lines += self.settings.apply_by_hand(self.attached.by_name, roots)
        self.variables.end_resume()
        self.settings.is_live = True
        return failed, lines

    def put_loop_end(self, objects: Mapping[str, Any], variables: Mapping[str, Any]) -> None:
        self.variables.restore(variables, whole=True)
        self.attached.restore_all(objects, must_fit=False)
        self.settings.merge(
            self._roots(self.attached.by_name), self._config_changes(self.saved_config)
        )
        self.settings.note_attached(self.attached.by_name)

    def load(
        self, objects: Mapping[str, Any], state: Mapping[str, Any], names: Iterable[str]
    ) -> None:
        """Puts another of the run's checkpoints into some objects, which keep their settings.

        An optimizer that has been given other parameters since then begins afresh.
        """
        roots = self._roots(names)
        for name in roots:
            item, saved = self.attached.by_name[name], objects.get(name)
            try:
                self.attached.restore(name, item, saved)
            except CheckpointError:
                if not _has_other_parameters(item, saved):
                    raise
                item.state.clear()
        then = unpack(state["settings"])
        self.settings.merge(roots, self._config_changes(unpack(state.get("config"))), then)

    def copy_of(self, names: Iterable[str], *, and_small: bool = False) -> dict[str, Any]:
        """Copies objects' states to the host. Training goes on if there is no room for that."""
        with suppress(Exception):
            states = self.attached.states(only=None if and_small else (names := set(names)))
            return {
                name: pack(state, self._copy_tensor, name)
                for name, state in states.items()
                if name in names
                or sum(each.nbytes for each in values.leaves(state)) <= _MOST_HELD_BYTES
            }
        return {}

    def marks_of(self, names: Container[str]) -> dict[str, Any]:
        """Returns for each object a value that is different once its arrays have changed."""
        arrays = {
            k: [*values.leaves(state)] for k, state in self.attached.states(only=names).items()
        }
        return {
            name: (readings.of_arrays(each), sum(map(values.version_of, each)))
            for name, each in arrays.items()
        }

    def read(self, *, only_weights: bool) -> dict[str, readings.Reading]:
        """The weights come first, since the size of a difference is that of the first one."""
        objects, variables = self.attached.by_name, self.variables
        found = readings.of_weights(objects)
        if not only_weights:
            found |= readings.of_other_state(objects, variables.gradients.applied())
            found |= {k: readings.of_arrays([v]) for k, v in variables.carried_arrays().items()}
        return found


def _has_other_parameters(item: Any, saved: Any) -> bool:
    if not isinstance(item, Optimizer) or "param_groups" not in saved:
        return False
    then, now = unpack(saved["param_groups"]), item.param_groups
    return [len(each["params"]) for each in then] != [len(each["params"]) for each in now]
