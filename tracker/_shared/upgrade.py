"""Brings a config that an earlier release stored into the form that it would have today."""

from collections.abc import Mapping
from typing import Any

from tracker._shared.config_objects import TYPE_KEY
from tracker._shared.plugins import RECORDERS
from tracker._shared.secrets import differ_only_in_secrets

#: A stored recipe lacks these settings if they were off, or did not exist yet.
_ADDED_TO_RECIPE = (
    *("steps", "warmup_steps", "shard", "evaluate_train", "test_every_epochs", "max_predictions"),
)


def upgraded(old: Any, new: Any) -> Any:
    """Returns ``old`` in today's form. What it did not record is taken to be as in ``new``."""
    if isinstance(new, Mapping) and TYPE_KEY in new and isinstance(old, str | list):
        # An object was stored as its text, and a named tuple as a list.
        values = [value for key, value in new.items() if key != TYPE_KEY]
        return new if isinstance(old, str) or upgraded(old, values) == values else old
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        added = _ADDED_TO_RECIPE if "trace_steps" in old else ()
        off = {key: new[key] for key in added if key in new and not new[key]}
        if "checkpoint" in old:  # the plugins of `tracker train`, from before these were defaults
            off |= {
                name: options for name, options in RECORDERS.items() if new.get(name) == options
            }
        return off | {key: upgraded(value, new.get(key)) for key, value in old.items()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(upgraded, old, new))
    # Which values are known to be secret depends on the release and on the environment.
    is_text = isinstance(old, str | int) and isinstance(new, str)
    return new if is_text and differ_only_in_secrets(str(old), new) else old
