"""A PEFT model's adapters, in the form in which PEFT itself saves and loads them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tracker._shared.foreign import loaded
from tracker._shared.models import is_dtensor, unwrap, without_compile_prefix
from tracker._shared.weights import write_weights
from tracker.errors import CheckpointError


def describe_adapters(item: Any) -> dict[str, Any] | None:
    """Asks PEFT for each adapter's config, and for the name that it gives each of its tensors.

    A checkpoint keeps the answer, so that the adapter can be written with no model at hand.
    """
    if not (peft := loaded("peft")) or not isinstance(model := unwrap(item), peft.PeftModel):
        return None
    import torch

    # Only rank 0 asks, so PEFT must get no shards to gather, and no module of its own to run.
    state = {
        key: torch.empty(each.shape, dtype=each.dtype, device="meta") if is_dtensor(each) else each
        for key, each in model.state_dict().items()
    }
    gathers = any(hasattr(each, "_tp_info") for each in model.modules())
    found, keys = {}, {id(tensor): without_compile_prefix(key) for key, tensor in state.items()}
    for name, config in model.peft_config.items():
        own: Mapping[str, Any] = {"": None}  # which stands for a tensor that PEFT would rework
        if not (gathers or config.is_prompt_learning):
            own = peft.get_peft_model_state_dict(model, state, name, save_embedding_layers=False)
        fields = json.dumps(config.to_dict() | {"inference_mode": True}, default=_plain)
        found[name] = {"config": fields, "keys": {k: keys.get(id(v)) for k, v in own.items()}}
    return found


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def write_adapters(
    state: Mapping[str, Any],
    adapters: Mapping[str, Any],
    file: Path,
    metadata: Mapping[str, str],
    *,
    with_config: bool,
) -> None:
    """As in PEFT, the config goes beside the file, and further adapters get subfolders."""
    for number, (name, adapter) in enumerate(adapters.items()):
        if (
            not state.keys() >= {*adapter["keys"].values()}
            or Path(name).name != name
            or name == ".."
        ):
            raise CheckpointError(
                f"PEFT reworks the adapter {name!r} as it saves it; load the checkpoint with "
                "tracker.checkpoints.restore, and call save_pretrained"
            )
        path = file.parent / name / file.name if number else file
        path.parent.mkdir(exist_ok=True)
        write_weights(
            {"model": {k: state[own] for k, own in adapter["keys"].items()}}, path, metadata
        )
        if with_config:
            path.with_name("adapter_config.json").write_text(adapter["config"])
