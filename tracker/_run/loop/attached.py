"""The objects that checkpoints save."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tracker._run.loop import settings, stages
from tracker._run.loop.gradients import Gradients, is_optimizer
from tracker._run.loop.rates import Rates
from tracker._run.recording.counter import StepCounter
from tracker.errors import UsageError
from tracker.events import Parameters

REBUCKETING = (
    "DDP regroups its buckets after its first step, which changes the rounding on three or more "
    "ranks; find_unused_parameters=True keeps them fixed"
)


@dataclass
class _Entry:
    """What is known about the object that has a name now."""

    #: How many different objects have been attached under the name.
    generation: int
    #: The class of the object that a resume attaches before it reaches the present epoch.
    kind_before_epochs: str | None
    #: The epoch in whose body it was last attached, or 0.
    epoch: int
    groups: int
    #: A model's settings when the loops first saw it, and how they differed at the latest look.
    first_settings: dict[tuple[str, str], Any] | None = None
    changed_settings: dict[tuple[str, str], Any] | None = None


class Attached:
    """Owns the attached objects by name, and the record of how the script has changed them."""

    def __init__(self, counter: StepCounter, may_change_rates: bool = False) -> None:
        self.rates = Rates(may_change_rates)
        self.objects: dict[str, Any] = {}
        self.gradients = Gradients(counter)
        self._entries: dict[str, _Entry] = {}
        self._replaced_models: set[str] = set()

    def add(self, name: str, item: Any, epoch: int) -> None:
        """``epoch`` is the one whose body is running, or 0."""
        entry = self._entries.get(name)
        old: Any = self.objects.get(name)
        self.objects[name] = item
        if entry and old is item:
            entry.epoch = entry.epoch and epoch
            return
        if is_optimizer(item):
            self.gradients.follow(name, item)
        if (
            entry
            and _is_model(old)
            and any(True for _ in old.parameters())
            and entry.first_settings is not None
        ):
            kept = _is_model(item) and {*map(id, old.parameters())} <= {*map(id, item.parameters())}
            self._replaced_models.update([] if kept else [name])
        kind = (entry and entry.kind_before_epochs) if epoch else type(item).__name__
        groups = len(item.param_groups) if is_optimizer(item) else 0
        self._entries[name] = _Entry(self.generation(name) + 1, kind or None, epoch, groups)

    def generation(self, name: str) -> int:
        return self._entries[name].generation if name in self._entries else 0

    @property
    def models(self) -> dict[str, Any]:
        """The attached modules, without their wrappers."""
        from tracker._shared.models import unwrap

        return {name: unwrap(item) for name, item in self.objects.items() if _is_model(item)}

    @property
    def optimizers(self) -> dict[str, Any]:
        return {name: item for name, item in self.objects.items() if is_optimizer(item)}

    def states(self, training_data: object) -> dict[str, Any]:
        """Returns each object's state. The training pass saves the position of its data itself."""
        from tracker._checkpoints.state import state_of

        def skipped(item: Any) -> bool:
            return _is_map_loader(item) and (item is training_data or item._iterator is None)

        return {
            name: None if skipped(item) else state_of(name, item)
            for name, item in self.objects.items()
        }

    def look_at_settings(self, *, only_new: bool = False) -> None:
        for name, model in self.models.items() if self.objects else ():
            entry = self._entries[name]
            if not (only_new and entry.first_settings is not None):
                now = settings.settings_of(model)
                first = entry.first_settings = entry.first_settings or now
                entry.changed_settings = {k: v for k, v in now.items() if first.get(k) != v}

    def saved_settings(self) -> settings.Settings:
        return {
            name: (self._entries[name].changed_settings or {}) | dict(settings.metric_states(model))
            for name, model in self.models.items()
        }

    def restore_settings(self, saved: settings.Settings) -> None:
        self.look_at_settings(only_new=True)
        for name, model in self.models.items():
            settings.apply(model, saved.get(name, {}))
        self.look_at_settings()

    def saved_stages(self) -> dict[str, stages.SavedStage]:
        saved = {}
        for name, item in self.objects.items():
            entry = self._entries[name]
            changed = is_optimizer(item) and (entry.epoch or len(item.param_groups) != entry.groups)
            groups = stages.groups_of(item, self.models) if changed else None
            kind = type(item).__name__
            saved[name] = stages.SavedStage(generation=entry.generation, kind=kind, groups=groups)
        return saved

    def restore_stage(self, name: str, stage: stages.SavedStage) -> None:
        entry, item = self._entries[name], self.objects[name]
        if stage["groups"] and is_optimizer(item):
            stages.rebuild(item, stage, self.models)
            entry.groups = 0  # so that later checkpoints describe its groups too
        entry.generation = max(entry.generation, stage["generation"])

    def risks(self, epoch: int) -> Iterator[str]:
        """Yields why a resume in ``epoch`` may not be exact, as far as these objects tell."""
        for name in sorted(self._replaced_models):
            yield (
                f"{name!r} was replaced by another model, and the earlier one is no longer saved; "
                "give each model a name of its own, or each fold a run of its own"
            )
        for name, item in self.objects.items():
            entry = self._entries[name]
            rebuilt = is_optimizer(item) and entry.kind_before_epochs is not None
            if (
                0 < entry.epoch < epoch
                and not rebuilt
                and entry.kind_before_epochs != type(item).__name__
            ):
                yield f"{name!r} was made in an epoch that a resume skips; attach it before the loops"
            optimizer = getattr(item, "optimizer", None)
            if (
                is_optimizer(optimizer)
                and hasattr(item, "last_epoch")
                and not self._holds(optimizer)
            ):
                yield f"the optimizer that {name!r} steers is not attached; pass it to run.attach"
            if rebuckets_gradients(item):
                yield REBUCKETING

    def _holds(self, optimizer: Any) -> bool:
        """An attached wrapper, such as Accelerate's, saves the optimizer that it holds."""
        wrappers = [each for each in self.objects.values() if is_optimizer(each)]
        return any(optimizer in (each, getattr(each, "optimizer", None)) for each in wrappers)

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


def restore_objects(saved: Mapping[str, Any], objects: Mapping[str, Any]) -> None:
    """Restores those of the objects that a checkpoint holds."""
    from tracker._checkpoints.state import restore

    for name, item in objects.items():
        if saved.get(name) is not None:
            restore(name, item, saved[name])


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


def _is_model(item: Any) -> bool:
    return isinstance(item, sys.modules["torch"].nn.Module)
