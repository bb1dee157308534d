"""Tells a relaunch from a checkpoint apart from a different experiment, before the run is opened.

``tracker.start`` refuses any difference in the config. A trainer collects far more than the user
chose, so here only the plain values that both configs have are compared.
"""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

from tracker import Record, events
from tracker._shared.config import normalise
from tracker._shared.resume_policy import config_changes
from tracker._shared.secrets import is_secret

_MAY_CHANGE = {
    # These only extend a run.
    *("max_epochs", "max_steps", "max_time", "num_train_epochs", "num_epochs", "epochs"),
    # These differ from one launch to the next.
    *("ckpt_path", "resume", "resume_from_checkpoint", "ignore_data_skip", "local_rank"),
    *("output_dir", "logging_dir", "run_name", "num_workers", "dataloader_num_workers"),
    # Transformers fills these in as a model is loaded or first called.
    *("_name_or_path", "problem_type"),
}


def plain_changes(record: Record, new: Mapping[str, Any], secrets: Sequence[str]) -> dict[str, str]:
    """Maps each plain value that differs from the recorded one to the text ``old -> new``."""
    configs = [event for event in record.events() if isinstance(event, events.Config)]
    later = configs[-1].later if configs else []  # set in mid-run, so no launch has them yet
    old = {key: value for key, value in record.config.items() if key not in later}
    before, after = {}, {}
    for path, recorded, given in _comparable(old, new, secrets):
        before[path], after[path] = recorded, given
    return config_changes(before, normalise(after, secret_keys=()))


def _comparable(old: Any, new: Any, secrets: Sequence[str], path: str = "") -> Iterator[Any]:
    """Yields the path and both values of each number, text and list length in both configs.

    Secrets and other objects are skipped, since the record holds only a placeholder for them.
    """
    new = new.value if isinstance(new, Enum) else new
    if isinstance(old, Mapping) and new is not None:
        fields = new if isinstance(new, Mapping) else getattr(new, "__dict__", {})
        for key, value in fields.items():
            name = str(key)
            secret = is_secret(name) or is_secret(name, secrets)
            if name in old and name not in _MAY_CHANGE and not secret:
                yield from _comparable(old[name], value, secrets, f"{path}.{name}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list | tuple):
        yield f"{path}.length", len(old), len(new)
        for index, (before, after) in enumerate(zip(old, new, strict=False)):
            yield from _comparable(before, after, secrets, f"{path}[{index}]")
    elif isinstance(new, str | numbers.Real | None):
        yield path, old, new
