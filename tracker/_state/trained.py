"""What the attached models were before training, so that what it changed can be told later."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from tracker._shared.adapter_weights import describe_adapters
from tracker._shared.digests import Digest
from tracker._shared.models import is_dtensor
from tracker._state import objects


class Trained:
    """Owns a digest of each tensor of each model, from when the run first attached it."""

    def __init__(self, by_name: Mapping[str, Any]) -> None:
        self._by_name = by_name
        self._initial: dict[str, dict[str, str]] = {}
        self._adapters: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"initial": self._initial, "adapters": self._adapters}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._initial, self._adapters = dict(state["initial"]), dict(state["adapters"])

    def note(self, name: str, item: Any, *, is_untrained: bool) -> None:
        if not isinstance(item, nn.Module) or self._by_name.get(name) is item:
            return
        with suppress(Exception):  # without these, only `tracker weights --trainable` is refused
            self._adapters[name] = describe_adapters(item)
        with suppress(Exception):
            if is_untrained and name not in self._initial:
                state = objects.state_of(name, item)
                if not any(map(is_dtensor, state.values())):
                    self._initial[name] = digests_of(state)


def digests_of(state: Mapping[str, Any]) -> dict[str, str]:
    tensors = {
        k: v for k, v in state.items() if isinstance(v, Tensor) and not nn.parameter.is_lazy(v)
    }
    pending = {key: Digest(str(tensor.dtype), tensor) for key, tensor in tensors.items()}
    return {key: digest.hex(8) for key, digest in pending.items()}
