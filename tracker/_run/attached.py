"""The objects that checkpoints save, and the saved state that is waiting for them."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from tracker._run.gradients import Gradients, is_optimizer
from tracker.errors import UsageError
from tracker.events import Parameters


class Attached:
    def __init__(
        self, saved: Mapping[str, Any] | None, gradients: Gradients, doubt: Callable[[str], None]
    ) -> None:
        self.gradients = gradients
        self.objects: dict[str, Any] = {}
        self._saved = dict(saved or {})
        self._expected = set(saved) if saved is not None else None
        self._settled = False
        self._doubt = doubt

    def add(self, objects: Mapping[str, Any]) -> None:
        from tracker._checkpoints.codec import pack
        from tracker._checkpoints.state import restore, state_of

        for name, item in objects.items():
            if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                raise UsageError(
                    f"cannot attach {name!r}: a {type(item).__name__} has no state_dict and "
                    "load_state_dict; wrap it in a class that has"
                )
        for name, item in objects.items():
            if not is_map_loader(item):  # asking one for its state would start it
                pack(state_of(name, item), lambda tensor: tensor, name)  # fail now, not in an hour
            if name in self._saved:
                saved = self._saved.pop(name) if self._settled else self._saved[name]
                if saved is not None:
                    restore(name, item, saved)
                if _regroups_its_sums(item):
                    self._doubt(
                        "DDP regroups its buckets after its first step, which changes the rounding "
                        "on three or more ranks; find_unused_parameters=True keeps them fixed"
                    )
            elif self._expected is not None and name not in self._expected and not self._settled:
                self._doubt(f"the checkpoint holds no {name!r}")
            if is_optimizer(item) and self.objects.get(name) is not item:
                self.gradients.follow(name, item)
            self.objects[name] = item

    def settle(self) -> None:
        """Applies the saved state a last time, undoing the code that ran again, and frees it."""
        from tracker._checkpoints.state import restore

        self._settled = True
        for name, item in self.objects.items():
            if (saved := self._saved.pop(name, None)) is not None:
                restore(name, item, saved)
        if self._saved:
            self._doubt(f"the checkpoint's {', '.join(map(repr, self._saved))} is not attached")

    def states(self, but: object) -> dict[str, Any]:
        """``but`` is the training data, whose place the pass keeps itself."""
        from tracker._checkpoints.state import state_of

        def skipped(item: Any) -> bool:
            return is_map_loader(item) and (item is but or item._iterator is None)

        return {
            name: None if skipped(item) else state_of(name, item)
            for name, item in self.objects.items()
        }

    def parameters(self) -> Parameters | None:
        torch = sys.modules["torch"]
        distinct = {
            id(parameter): parameter
            for item in self.objects.values()
            if isinstance(item, torch.nn.Module)
            and not isinstance(item, torch.optim.swa_utils.AveragedModel)
            for parameter in item.parameters()
            if not torch.nn.parameter.is_lazy(parameter)
        }.values()
        if not distinct:
            return None
        trainable = sum(parameter.numel() for parameter in distinct if parameter.requires_grad)
        return Parameters(trainable=trainable, total=sum(p.numel() for p in distinct))


def _regroups_its_sums(item: Any) -> bool:
    item = getattr(item, "_orig_mod", item)
    if not isinstance(item, sys.modules["torch"].nn.parallel.DistributedDataParallel):
        return False
    return item.process_group.size() > 2 and not item.find_unused_parameters


def is_map_loader(item: Any) -> bool:
    data = sys.modules["torch"].utils.data
    return isinstance(item, data.DataLoader) and not isinstance(item.dataset, data.IterableDataset)
