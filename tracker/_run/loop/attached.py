"""The objects that checkpoints save."""

import sys
from collections.abc import Mapping
from typing import Any

from tracker._run.loop.gradients import Gradients, is_optimizer
from tracker._run.recording.counter import StepCounter
from tracker.errors import UsageError
from tracker.events import Parameters


class Attached:
    """Owns the attached objects, by name."""

    def __init__(self, counter: StepCounter) -> None:
        self.objects: dict[str, Any] = {}
        self.gradients = Gradients(counter)

    def add(self, name: str, item: Any) -> None:
        if is_optimizer(item) and self.objects.get(name) is not item:
            self.gradients.follow(name, item)
        self.objects[name] = item

    def states(self, training_data: object) -> dict[str, Any]:
        """Returns each object's state. The training pass saves the position of its data itself."""
        from tracker._checkpoints.state import state_of

        def skipped(item: Any) -> bool:
            return _is_map_loader(item) and (item is training_data or item._iterator is None)

        return {
            name: None if skipped(item) else state_of(name, item)
            for name, item in self.objects.items()
        }

    def parameters(self) -> Parameters | None:
        """Counts the parameters of the attached models, without their running averages."""
        import torch

        from tracker._shared.models import count_parameters

        counts = count_parameters(
            item
            for item in self.objects.values()
            if isinstance(item, torch.nn.Module)
            and not isinstance(item, torch.optim.swa_utils.AveragedModel)
        )
        return counts if counts.total else None


def check_attachable(objects: Mapping[str, Any]) -> bool:
    """Raises now for an object that a save would fail on. Returns whether any is sharded."""
    from tracker._checkpoints.codec import map_leaves, pack
    from tracker._checkpoints.state import is_sharded, state_of
    from tracker._shared.models import is_dtensor

    sharded = False
    for name, item in objects.items():
        if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise UsageError(
                f"cannot attach {name!r}: a {type(item).__name__} has no state_dict and "
                "load_state_dict; wrap it in a class that has"
            )
        if not _is_map_loader(item):  # asking a loader for its state would start it
            state = state_of(name, item)
            sharded |= is_sharded(item, state)
            plain = map_leaves(state, lambda _, leaf: None if is_dtensor(leaf) else leaf)
            pack(plain, lambda tensor: tensor, name)
    return sharded


def rebuckets_gradients(item: Any) -> bool:
    """Whether this is a DDP model whose first step sums gradients in another order than later."""
    from torch.nn import Module
    from torch.nn.parallel import DistributedDataParallel

    from tracker._shared.models import layers_of_wrapping

    return isinstance(item, Module) and any(
        each.process_group.size() > 2 and not each.find_unused_parameters
        for each in layers_of_wrapping(item)
        if isinstance(each, DistributedDataParallel)
    )


def _is_map_loader(item: Any) -> bool:
    data = sys.modules["torch"].utils.data
    return isinstance(item, data.DataLoader) and not isinstance(item.dataset, data.IterableDataset)
