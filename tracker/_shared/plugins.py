"""Building the plugins that the user named. Only the entry points that are named are imported."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from pydantic import BaseModel, ValidationError

from tracker._shared.config import normalise
from tracker._shared.text import choices, describe
from tracker.errors import TrackerError, UsageError
from tracker.events import SinkInfo

GROUP = "tracker"
#: These record the circumstances of a run. One that the user names has its own defaults instead.
RECORDERS: dict[str, dict[str, Any]] = {
    "provenance": {"max_diff_bytes": 0},
    "system": {},
    "alerts": {"record_end": False},
}
DEFAULTS = ("console", "tensorboard", "stats", "checkpoint", RECORDERS)
ENVIRONMENT = "TRACKER_PLUGINS"
#: ``tracker sweep`` describes a command's trial in this variable, for the ``sweep_trial`` plugin.
TRIAL_VARIABLE = "_TRACKER_TRIAL"
#: This one has the values, as JSON, that a W&B sweep file puts in ``wandb.config``.
SWEPT_VARIABLE = "TRACKER_WANDB_CONFIG"


class Portable:
    """Marks a sink's option as safe to take from a run folder: ``Annotated[int, Portable]``.

    Only such options are written to the log and reused by ``tracker sync``. Never mark an address,
    a path or a secret: a folder may come from a stranger.
    """


@dataclass(frozen=True)
class Plugin:
    name: str
    instance: Any
    #: What it was built from; None if the user passed the object.
    given: Mapping[str, Any] | None = None
    options: BaseModel | None = None

    def sink_info(self) -> SinkInfo:
        portable: dict[str, Any] = {}
        rest: dict[str, Any] = {}
        if self.options is not None:
            trusted = portable_options(self.instance)
            for key, value in self.options.model_dump(mode="json", exclude_defaults=True).items():
                (portable if key in trusted else rest)[key] = value
        derived = json.dumps(normalise(rest), sort_keys=True) if rest else ""
        destination = str(getattr(self.instance, "destination", derived))
        return SinkInfo(name=self.name, options=portable, destination=destination)


def installed() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=GROUP)}


def load_class(name: str, points: Mapping[str, EntryPoint]) -> Any:
    if name not in points:
        raise UsageError(f"no plugin named {name!r} is installed; {choices(name, points)}")
    try:
        return points[name].load()
    except Exception as error:
        raise UsageError(
            f"plugin {name!r} ({points[name].value}) could not be imported: {describe(error)}; "
            "reinstall it or leave it out"
        ) from error


def options_model(cls: object) -> type[BaseModel] | None:
    model = getattr(cls, "Options", None)
    return model if isinstance(model, type) and issubclass(model, BaseModel) else None


def portable_options(cls: object) -> set[str]:
    fields = model.model_fields if (model := options_model(cls)) else {}
    return {key for key, field in fields.items() if Portable in field.metadata}


def build(name: str, given: Mapping[str, Any], points: Mapping[str, EntryPoint]) -> Plugin:
    cls = load_class(name, points)
    model = options_model(cls)
    valid = model.model_fields if model else {}
    for key in given:
        if key not in valid:
            raise UsageError(f"plugin {name!r} has no option {key!r}; {choices(str(key), valid)}")
    try:
        if model is None:
            return Plugin(name, cls() if callable(cls) else cls, given)
        options = model.model_validate(given)
        return Plugin(name, cls(options), given, options)
    except ValidationError as error:
        problems = [
            f"option {'.'.join(map(str, e['loc']))!r}: {e['msg']}" if e["loc"] else e["msg"]
            for e in error.errors()
        ]
        raise UsageError(f"plugin {name!r}: {'; '.join(problems)}") from None
    except TrackerError:
        raise
    except Exception as error:
        raise UsageError(f"plugin {name!r} could not be created: {describe(error)}") from error


def rebuild(recorded: SinkInfo, given: Mapping[str, Any]) -> Plugin:
    """Builds a sink that a run folder names, from its portable options and the ``given`` ones."""
    points = installed()
    trusted = portable_options(load_class(recorded.name, points))
    kept = {key: value for key, value in recorded.options.items() if key in trusted}
    return build(recorded.name, kept | dict(given), points)


def as_list(given: Iterable[Any] | None, default: Iterable[Any] = ()) -> list[Any]:
    """Takes one name or one mapping for a list of one, and None for the default."""
    if isinstance(given, str | Mapping):
        return [given]
    return list(default if given is None else given)


def resolve(requested: Iterable[object] | None) -> list[Plugin]:
    """Returns the plugins for ``start(plugins=...)``, after the edits in ``TRACKER_PLUGINS``."""
    entries: dict[str, Mapping[str, Any] | Plugin] = {}
    for item in as_list(requested, DEFAULTS):
        if isinstance(item, str):
            entries.setdefault(item, {})
        elif isinstance(item, Mapping):
            entries.update({name: _options(name, options) for name, options in item.items()})
        else:
            name = _free_name(item, entries)
            entries[name] = Plugin(name, item)
    edits = os.environ.get(ENVIRONMENT, "")
    named = edits or not all(isinstance(entry, Plugin) for entry in entries.values())
    points = installed() if named else {}
    _edit(entries, edits, points)
    return [e if isinstance(e, Plugin) else build(name, e, points) for name, e in entries.items()]


def _options(name: str, options: object) -> Mapping[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise UsageError(f"give plugin {name!r} its options as {{{name!r}: {{'option': value}}}}")
    return options or {}


def _free_name(item: object, taken: Mapping[str, object]) -> str:
    if isinstance(item, type):
        raise UsageError(f"plugins holds the class {item.__name__}; pass an instance of it")
    base = getattr(item, "__name__", type(item).__name__)
    names = (base if n == 1 else f"{base}-{n}" for n in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


def _edit(entries: dict[str, Any], edits: str, points: Mapping[str, EntryPoint]) -> None:
    for sign, word in re.findall(r"(?:([+-])\s*)?([^,\s]+)", edits):
        name = word if word in points or word in entries else word.lower()
        if name not in points and name not in entries:
            raise UsageError(
                f"{ENVIRONMENT} names {word!r}, which is not installed; {choices(word, points)}"
            )
        if sign == "-":
            entries.pop(name, None)
        elif name not in entries or entries[name] is RECORDERS.get(name):
            entries[name] = {}
