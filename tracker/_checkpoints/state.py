"""Getting state out of attached objects and putting it back, however a model is wrapped."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tracker._checkpoints.codec import sharded, unpack
from tracker._checkpoints.index import is_whole
from tracker._shared.files import inside
from tracker._shared.text import describe
from tracker.errors import CheckpointError
from tracker.events import Checkpoint

FORMAT = 1


def _plain_keys(module: nn.Module, keys: list[str]) -> list[str]:
    """The keys as they would be with no DDP or ``torch.compile`` wrapper at any depth."""
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    prefixes = [
        f"{name}." if name else "" for name, m in module.named_modules() if isinstance(m, wrappers)
    ]
    for prefix in sorted(prefixes, key=len, reverse=True):
        wrapped = prefix + "module."
        keys = [prefix + k[len(wrapped) :] if k.startswith(wrapped) else k for k in keys]
    return [key.replace("_orig_mod.", "") for key in keys]


def _unwrapped(module: nn.Module) -> nn.Module:
    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        else:
            return module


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
    module = _unwrapped(source)
    state = module.state_dict()
    return _renamed(state, dict(zip(state, _plain_keys(module, list(state)), strict=True)))


def restore(name: str, target: Any, packed: Any) -> None:
    try:
        if isinstance(target, nn.Module):
            module = _unwrapped(target)
            keys = list(module.state_dict())
            names = dict(zip(_plain_keys(module, keys), keys, strict=True))
            module.load_state_dict(_renamed(unpack(packed), names))
        else:
            # Optimizers keep the tensors they are given, and this state may be applied again.
            target.load_state_dict(unpack(packed, clone=True))
    except Exception as error:
        raise CheckpointError(
            f"the checkpoint does not fit {name!r} ({describe(error)}); "
            "build it as it was built before, or use a new folder"
        ) from error


def read_checkpoint(run_dir: Path, checkpoint: Checkpoint) -> dict[str, Any]:
    """The file's packed contents, on the CPU."""
    path = inside(run_dir, checkpoint.path)
    if not is_whole(run_dir, checkpoint):
        raise CheckpointError(f"{path} is damaged; `tracker check` lists the whole checkpoints")
    try:
        contents: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version = contents["format"]
    except Exception as error:
        raise CheckpointError(f"{path} is not a checkpoint: {describe(error)}") from error
    if version > FORMAT:
        raise CheckpointError(
            f"{path} has checkpoint format {version} and this release reads up to format {FORMAT}; "
            "upgrade tracker to open it"
        )
    return contents
