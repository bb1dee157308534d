"""Picking a model's weights out of a checkpoint's objects, and writing them as safetensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from tracker._shared.models import without_compile_prefix
from tracker._shared.text import choices, warn
from tracker.errors import CheckpointError

_COUNT = "n_averaged"


def is_average(name: str, state: Any) -> bool:
    """``fit`` attaches its average as ``ema``, and torch's ``AveragedModel`` has a count."""
    return isinstance(state, Mapping) and (name == "ema" or _COUNT in state)


def model_name(objects: Mapping[str, Any], name: str | None, *, averaged: bool) -> str:
    """Without a name there must be one model."""
    models = [key for key, state in objects.items() if _has_tensors(state)]
    if name is None:
        found = [key for key in models if is_average(key, objects[key]) == averaged]
        found = ["model"] if "model" in found else found
        if len(found) != 1:
            what = "averaged weights" if averaged else "model"
            problem = f"more than one {what}" if found else f"no {what}"
            raise CheckpointError(
                f"the checkpoint holds {problem}; name one of: {', '.join(models or objects)}"
            )
        name = found[0]
    if name not in models:
        raise CheckpointError(f"the checkpoint holds no model {name!r}; {choices(name, models)}")
    return name


def model_weights(
    objects: Mapping[str, Any], name: str | None = None, *, averaged: bool = False
) -> dict[str, Any]:
    """Returns a state dict with the plain model's keys."""
    state = dict(objects[model_name(objects, name, averaged=averaged)])
    if state.pop(_COUNT, None) is not None:
        state = {key.removeprefix("module."): value for key, value in state.items()}
    return {without_compile_prefix(key): value for key, value in state.items()}


def _has_tensors(state: Any) -> bool:
    return isinstance(state, Mapping) and any(isinstance(each, Tensor) for each in state.values())


def write_weights(
    objects: Mapping[str, Any],
    path: Path,
    metadata: Mapping[str, str],
    *,
    name: str | None = None,
    averaged: bool = False,
) -> None:
    """Writes a model from ``checkpoints.read`` as safetensors, or raises ``CheckpointError``.

    Tied weights are written once for each key, so that ``load_state_dict`` finds them all.
    """
    from safetensors.torch import save_file

    tensors, seen = {}, set()
    for key, value in model_weights(objects, name, averaged=averaged).items():
        if not isinstance(value, Tensor):
            warn(f"left out {key!r}, because a safetensors file holds only tensors")
            continue
        value = value.to_dense().contiguous()
        storage = value.untyped_storage().data_ptr()
        tensors[key] = value.clone() if storage in seen else value
        seen.add(storage)
    path.touch()
    mode = path.stat().st_mode  # safetensors would make a file that only its owner can read
    save_file(tensors, path, {"format": "pt", **metadata})
    path.chmod(mode)
