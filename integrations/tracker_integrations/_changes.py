"""Telling another experiment from a relaunch of the same one, before the run is opened.

``tracker.start`` refuses any difference. A trainer collects far more than the user chose, so from a
checkpoint only plain values that both configs have are compared.
"""

import json
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

from tracker import Record, events
from tracker.errors import ResumeError
from tracker.plugin import flatten, is_secret, mask_text, warn

_MOST_LISTED = 20
_FREE = {
    # These only extend a run.
    *("max_epochs", "max_steps", "max_time", "num_train_epochs", "num_epochs", "epochs"),
    # These differ from one launch to the next.
    *("ckpt_path", "resume", "resume_from_checkpoint", "ignore_data_skip", "local_rank"),
    *("output_dir", "logging_dir", "run_name", "num_workers", "dataloader_num_workers"),
    # Transformers fills these in as a model is loaded or first called.
    *("_name_or_path", "problem_type"),
}


def refuse_changes(record: Record, new: Mapping[str, Any], secret_keys: Sequence[str]) -> None:
    configs = [event for event in record.events() if isinstance(event, events.Config)]
    later = configs[-1].later if configs else []  # set in mid-run, so no launch has them yet
    old = {key: value for key, value in record.config.items() if key not in later}
    if found := list(_changes(old, new, secret_keys)):
        listed = "; ".join(found[:_MOST_LISTED]) + ("; ..." if len(found) > _MOST_LISTED else "")
        raise ResumeError(
            f"the config differs from that of the run in {record.dir} ({listed}); "
            "pass resume=True to go on with the new one, or use another folder"
        )


def report_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    before, after = flatten(old), flatten(new)
    if changed := sorted(key for key in before | after if before.get(key) != after.get(key)):
        warn(f"the run goes on with a changed config: {', '.join(changed)}")


def _changes(old: Any, new: Any, secret_keys: Sequence[str], path: str = "") -> Iterator[str]:
    """``key: old -> new`` for each number, text or list that a recorded config has otherwise.

    Secrets and other objects are passed over, since the record holds only a stand-in for them.
    """
    new = new.value if isinstance(new, Enum) else new
    if isinstance(new, numbers.Real) and not math.isfinite(new):
        new = json.dumps(float(new))  # as the record spells it
    if isinstance(old, Mapping) and new is not None:
        fields = new if isinstance(new, Mapping) else getattr(new, "__dict__", {})
        for key, value in fields.items():
            name = str(key)
            secret = is_secret(name) or is_secret(name, secret_keys)
            if name in old and name not in _FREE and not secret:
                yield from _changes(old[name], value, secret_keys, f"{path}.{name}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list | tuple):
        if len(old) != len(new):
            yield f"{path}: {len(old)} items -> {len(new)}"
        for index, (before, after) in enumerate(zip(old, new, strict=False)):
            yield from _changes(before, after, secret_keys, f"{path}[{index}]")
    elif isinstance(new, str | numbers.Real | None):
        new = mask_text(new) if isinstance(new, str) else new
        if old != new:
            yield f"{path}: {old!r:.200} -> {new!r:.200}"
