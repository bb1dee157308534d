"""Telling another experiment from a relaunch of the same one, before the run is opened."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

from tracker.plugin import is_secret, mask_text

_FREE = {
    # These only extend a run.
    *("max_epochs", "max_steps", "max_time", "num_train_epochs", "num_epochs", "epochs"),
    # These differ from one launch to the next.
    *("ckpt_path", "resume", "resume_from_checkpoint", "ignore_data_skip", "local_rank"),
    *("output_dir", "logging_dir", "run_name", "num_workers", "dataloader_num_workers"),
    # Transformers fills these in as a model is loaded or first called.
    *("_name_or_path", "problem_type"),
}


def changes(old: Any, new: Any, secret_keys: Sequence[str], path: str = "") -> Iterator[str]:
    """``key: old -> new`` for each number, text or list that a recorded config has otherwise.

    Secrets and other objects are passed over, since the record holds only a stand-in for them.
    """
    new = new.value if isinstance(new, Enum) else new
    if isinstance(old, Mapping) and new is not None:
        fields = new if isinstance(new, Mapping) else getattr(new, "__dict__", {})
        for key, value in fields.items():
            name = str(key)
            secret = is_secret(name) or is_secret(name, secret_keys)
            if name in old and name not in _FREE and not secret:
                yield from changes(old[name], value, secret_keys, f"{path}.{name}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list | tuple):
        if len(old) != len(new):
            yield f"{path}: {len(old)} items -> {len(new)}"
        for index, (before, after) in enumerate(zip(old, new, strict=False)):
            yield from changes(before, after, secret_keys, f"{path}[{index}]")
    elif isinstance(new, str | None) or (isinstance(new, numbers.Real) and math.isfinite(new)):
        new = mask_text(new) if isinstance(new, str) else new
        if old != new:
            yield f"{path}: {old!r:.200} -> {new!r:.200}"
