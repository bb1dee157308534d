"""The digests of one step. They stay on their device until a boundary reads them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tracker.plugin import Digest, block_of, tensors_in, unwrap


class StepDigests:
    """Owns the parts of one step's digests."""

    def __init__(self) -> None:
        self._batch = Digest()
        self._rng: dict[str, str] = {}
        #: By attached name and block. A model's parameters are kept apart from its buffers.
        self._weights: dict[tuple[str, str], Digest] = defaultdict(Digest)
        self._state: dict[tuple[str, str], Digest] = defaultdict(Digest)
        self._sharded: set[tuple[str, str]] = set()
        self._wrapped: list[str] = []

    def add_batch(self, batch: Any) -> None:
        self._batch.add(batch)

    def add_state(self, attached: Mapping[str, Any], depth: int) -> None:
        self._rng = {name: each.hex() for name, each in Digest.of_generators().items()}
        owners: dict[int, str] = {}
        for name, item in attached.items():
            if isinstance(item, nn.Module):
                owners |= self._add_model(name, item, depth)
        for name, item in attached.items():
            if isinstance(item, torch.optim.Optimizer):
                for group in item.param_groups:
                    self._add((name, "settings"), {k: v for k, v in group.items() if k != "params"})
                    for each in group["params"]:
                        self._add((name, owners.get(id(each), "")), item.state.get(each, {}))
            elif not hasattr(item, "state_dict"):
                self._add((name, ""), getattr(item, "__dict__", item))
            # A loader's state is the data's, and a scaler's can be had only by waiting for the device.
            elif not (_is_data(item) or isinstance(item, nn.Module | torch.GradScaler)):
                self._add((name, ""), item.state_dict())

    def _add_model(self, name: str, item: nn.Module, depth: int) -> dict[int, str]:
        model = unwrap(item)
        parallel = nn.parallel.DistributedDataParallel
        if any(isinstance(each, parallel) and unwrap(each) is model for each in item.modules()):
            self._wrapped.append(name)
        modules, owners = dict(model.named_modules()), {}
        for key, tensor in (*model.named_parameters(), *model.named_buffers()):
            block = f"{block_of(key, modules, depth)}.".replace("_orig_mod.", "").rstrip(".")
            owners[id(tensor)] = block
            if not nn.parameter.is_lazy(tensor):
                digest = self._add((name, block), tensor)
                self._weights[name, block].add(digest if isinstance(tensor, nn.Parameter) else ())
        return owners

    def _add(self, key: tuple[str, str], value: Any) -> Digest:
        sharded = any(hasattr(tensor, "device_mesh") for tensor in tensors_in(value))
        self._sharded.update([key] if sharded else [])
        self._state[key].add(digest := Digest(value))
        return digest

    def read(self) -> dict[str, Any]:
        """Returns plain data. This waits for the device."""

        def by_name(digests: Mapping[tuple[str, str], Digest]) -> dict[str, dict[str, str]]:
            found: dict[str, dict[str, str]] = {}
            for (name, block), digest in digests.items():
                found.setdefault(name, {})[block] = digest.hex()
            return found

        replicated = {k: v for k, v in self._weights.items() if k not in self._sharded}
        return {
            "batch": self._batch.hex() if self._batch else "",
            "rng": self._rng,
            "state": by_name(self._state),
            "weights": by_name(replicated),
            "sharded": sorted(self._sharded),
            "wrapped": self._wrapped,
        }


def _is_data(item: object) -> bool:
    return (hasattr(item, "__iter__") or hasattr(item, "__next__")) and not isinstance(
        item, Mapping
    )
