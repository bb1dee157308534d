"""What the attached models were before training, so that what it changed can be told later."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from tracker._shared.adapter_weights import describe_adapters
from tracker._shared.digests import Digest
from tracker._shared.models import Region, is_dtensor, part_in, region_of
from tracker._state import objects

#: By its key in the state dict, the part of a tensor that a rank has, and a digest of that.
Initial = dict[str, tuple[Region, str]]


class Trained:
    """Owns a digest of each tensor of each model, from when the run first attached it."""

    def __init__(self, by_name: Mapping[str, Any]) -> None:
        self._by_name = by_name
        self._initial: dict[str, Initial] = {}
        self._adapters: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"initial": self._initial, "adapters": self._adapters}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._initial, self._adapters = dict(state["initial"]), dict(state["adapters"])

    def note(self, name: str, item: Any, rank: int, *, is_untrained: bool) -> None:
        """Other ranks note only their shards, since a reader gets all else from rank 0."""
        if not isinstance(item, nn.Module) or self._by_name.get(name) is item:
            return
        with suppress(Exception):  # without these, only `tracker weights --trainable` is refused
            self._adapters[name] = None if rank else describe_adapters(item)
        with suppress(Exception):
            if is_untrained and name not in self._initial:
                tensors = _tensors_in(objects.state_of(name, item))
                own = {key: each for key, each in tensors.items() if is_dtensor(each) or not rank}
                pending = {key: _digest_of(each) for key, each in own.items()}
                self._initial[name] = {k: (region_of(own[k]), d.hex(8)) for k, d in pending.items()}


def changed_in(state: Mapping[str, Any], by_rank: Iterable[Initial]) -> dict[str, Tensor] | None:
    """Returns None if some shards were never noted, as after a resume on fewer ranks."""
    known: dict[str, dict[Region, str]] = {}
    for initial in by_rank:
        for key, (region, digest) in initial.items():
            known.setdefault(key, {})[region] = digest
    changed = {}
    for key, tensor in _tensors_in(state).items():
        regions = known.get(key, {(): ""})
        sizes = [math.prod(size for _, size in each) for each in regions]
        if () not in regions and sum(sizes) < tensor.numel():
            return None
        for (region, digest), size in zip(regions.items(), sizes, strict=True):
            if size and _digest_of(part_in(tensor, region)).hex(8) != digest:
                changed[key] = tensor
    return changed


def _tensors_in(state: Mapping[str, Any]) -> dict[str, Tensor]:
    return {k: v for k, v in state.items() if isinstance(v, Tensor) and not nn.parameter.is_lazy(v)}


def _digest_of(tensor: Tensor) -> Digest:
    return Digest(str(tensor.dtype), tensor)
