"""The objects that the script has attached, and the states that a checkpoint holds for them."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils import data

from tracker._checkpoints.codec import map_leaves, pack, unsupported_sharding
from tracker._shared.models import count_parameters, is_dtensor, layers_of_wrapping
from tracker._state import objects, values
from tracker._state.encoding import Link
from tracker.errors import CheckpointError
from tracker.events import Parameters

#: Where in the script something happened: how many loops had begun, and the open epoch or 0.
Place = tuple[int, int]


class _Recording(set[Link]):
    """Collects the links that an encoder asks about."""

    def __contains__(self, link: Any) -> bool:
        self.add(link)
        return False


class Attached:
    """Owns where each object was attached, and which of its parts it has kept since then."""

    def __init__(self, by_name: dict[str, Any]) -> None:
        self.by_name = by_name
        #: What identifies each container and array in the latest ``states``.
        self.contents: set[int] = set()
        self._places: dict[str, Place] = {}
        self._layouts: dict[str, dict[str, str]] = {}
        self._addresses: dict[str, dict[str, int]] = {}
        self._links: set[Link] = set()

    def state_dict(self) -> dict[str, Any]:
        return {"places": self._places, "layouts": self._layouts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._places, self._layouts = dict(state["places"]), dict(state["layouts"])

    def check(self, name: str, item: Any) -> bool:
        """Raises now for an object that a save would fail on. Returns whether it is sharded."""

        def refuse_sharded(tensor: Tensor) -> Tensor:
            if is_dtensor(tensor):
                raise unsupported_sharding(name)
            return tensor

        if _is_stateful_map_loader(item):
            return False  # asking a loader for its state would start it
        state = objects.state_of(name, item, links := _Recording())
        self._links |= links
        pack(map_leaves(state, lambda _, v: None if is_dtensor(v) else v), refuse_sharded, name)
        return objects.is_sharded(item, state)

    def add(self, name: str, item: Any, place: Place) -> None:
        if self.by_name.get(name) is not item:
            self._places[name] = max(place, self._places.get(name, place))
        self.by_name[name] = item
        if values.has_state_dict(item) and not isinstance(item, _KNOW_THEIR_PLACES):
            tensors = objects.tensors_by_path(item, item.state_dict())
            self._addresses[name] = {path: values.address_of(t) for path, t in tensors.items()}

    def is_replaced_after(self, name: str, place: Place) -> bool:
        """Whether the checkpoint's state is that of an object which the script attaches later."""
        return place < self._places.get(name, place)

    def states(
        self, training_data: object = None, only: Container[str] | None = None
    ) -> dict[str, Any]:
        """Returns each object's state. The training pass saves the position of its data itself."""
        states: dict[str, Any] = {}
        for name, item in self.by_name.items():
            loader = _is_stateful_map_loader(item)
            if only is None or name in only:
                idle = loader and (item is training_data or item._iterator is None)
                states[name] = None if idle else objects.state_of(name, item, self._links)
                self._note_layout(name, states[name])
        contents: set[int] = set()
        self.contents = contents
        arrays = values.leaves(
            states, lambda each: contents.update((id(each), values.identity_of_items(each)))
        )
        contents.update(map(values.address_of, arrays))
        owned = self._parameters_in_modules()
        for name in states:
            parameters = enumerate(objects.parameters_of(self.by_name[name]))
            loose = {
                i: p.detach() for i, p in parameters if id(p) not in owned and not is_dtensor(p)
            }
            if loose := {i: p for i, p in loose.items() if values.address_of(p) not in contents}:
                states[name] = states[name] | {objects.LOOSE: loose}
                contents.update(map(values.address_of, loose.values()))
        for optimizer in values.instances_in(self.by_name, Optimizer):
            if any(id(moments) in contents for moments in optimizer.state.values()):
                contents.add(id(optimizer.state))
        return states

    def _parameters_in_modules(self) -> set[int]:
        """Returns the ids of the parameters that an attached module saves."""
        modules = values.instances_in(self.by_name, nn.Module)
        return {id(parameter) for module in modules for parameter in module.parameters()}

    def _note_layout(self, name: str, state: Any) -> None:
        tensors = objects.tensors_by_path(self.by_name[name], state)
        layout = {path: each.device.type for path, each in tensors.items() if not each.is_cpu}
        self._layouts[name] = layout | dict.fromkeys(self._kept(name, tensors), objects.KEPT)

    def _kept(self, name: str, tensors: Mapping[str, Tensor]) -> list[str]:
        first = self._addresses.get(name, {})
        return [
            path for path, each in tensors.items() if first.get(path) == values.address_of(each)
        ]

    def restore(self, name: str, item: Any, state: Any, *, must_fit: bool = True) -> None:
        layout = self._layouts.get(name, {})
        if self._addresses.get(name) and id(self.by_name[name]) == id(item):
            tensors = objects.tensors_by_path(item, item.state_dict())
            layout = layout | dict.fromkeys(self._kept(name, tensors), objects.KEPT)
        try:
            if state is not None:
                objects.restore(name, item, state, layout)
        except CheckpointError:
            if must_fit:
                raise

    def restore_all(self, states: Mapping[str, Any], *, must_fit: bool = True) -> None:
        for name, item in self.by_name.items():
            self.restore(name, item, states.get(name), must_fit=must_fit)

    def with_weights(self) -> list[str]:
        """Names the objects that a score may depend on, which are not optimizers or data."""
        owned = self._parameters_in_modules()

        def has_weights(item: Any) -> bool:
            if isinstance(item, Optimizer):
                return not owned.issuperset(map(id, objects.parameters_of(item)))
            if isinstance(item, Tensor) or values.instances_in(item, nn.Module):
                return True
            return values.has_state_dict(item) and not isinstance(item, Iterable | LRScheduler)

        return [name for name, item in self.by_name.items() if has_weights(item)]

    def parameters(self) -> Parameters | None:
        """Counts the parameters of the attached models, without their running averages."""
        models = [each for each in self.by_name.values() if isinstance(each, nn.Module)]
        counts = count_parameters(each for each in models if not isinstance(each, AveragedModel))
        return counts if counts.total else None

    def rebuckets_gradients(self) -> bool:
        """Whether a DDP model's first step sums the gradients in another order than later ones."""
        return any(
            each.process_group.size() > 2 and not each.find_unused_parameters
            for model in values.instances_in(self.by_name, nn.Module)
            for each in layers_of_wrapping(model)
            if isinstance(each, nn.parallel.DistributedDataParallel)
        )


_KNOW_THEIR_PLACES = (nn.Module, Optimizer, data.DataLoader)


def _is_stateful_map_loader(item: Any) -> bool:
    return (
        isinstance(item, data.DataLoader)
        and not isinstance(item.dataset, data.IterableDataset)
        and values.has_state_dict(item)
    )
