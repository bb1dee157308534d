"""Getting state out of attached objects and putting it back, however a model is wrapped."""

from collections import OrderedDict
from typing import Any

from torch import nn

from tracker._checkpoints.codec import sharded, unpack
from tracker._shared.models import plain_keys, unwrap
from tracker._shared.text import describe
from tracker.errors import CheckpointError


def _renamed(state: Any, names: dict[str, str]) -> Any:
    if all(old == new for old, new in names.items()):
        return state
    result: Any = OrderedDict((names.get(key, key), value) for key, value in state.items())
    result._metadata = getattr(state, "_metadata", {})
    return result


def state_of(name: str, source: Any) -> Any:
    if not isinstance(source, nn.Module):
        return source.state_dict()
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in source.modules()):
        raise sharded(name)
    module = unwrap(source)
    state = module.state_dict()
    return _renamed(state, dict(zip(state, plain_keys(module, list(state)), strict=True)))


def restore(name: str, target: Any, packed: Any) -> None:
    try:
        if isinstance(target, nn.Module):
            module = unwrap(target)
            keys = list(module.state_dict())
            names = dict(zip(plain_keys(module, keys), keys, strict=True))
            module.load_state_dict(_renamed(unpack(packed), names))
        else:
            # Optimizers keep the tensors they are given, and this state may be applied again.
            target.load_state_dict(unpack(packed, clone=True))
    except Exception as error:
        raise CheckpointError(
            f"the checkpoint does not fit {name!r} ({describe(error)}); "
            "build it as it was built before, or use a new folder"
        ) from error
