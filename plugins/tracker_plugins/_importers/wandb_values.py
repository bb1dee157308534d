"""Turns the values of W&B's records into events."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from tracker import events
from tracker_plugins._importers.sources import CopyFile

_OWN = frozenset({"_step", "_timestamp", "_runtime"})


def nested(items: Iterable[Any], into: dict[str, Any] | None = None) -> dict[str, Any]:
    """Puts items together again, which W&B has split by their nested keys."""
    values = {} if into is None else into
    for item in items:
        *outer, last = item.nested_key or [item.key]
        place = values
        for key in outer:
            if not isinstance(place.get(key), dict):
                place[key] = {}
            place = place[key]
        place[last] = json.loads(item.value_json or "null")
    return values


def by_name(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Gives ``outer/inner`` names, as the adapter does, and leaves out W&B's own values."""
    for key, value in values.items():
        if isinstance(value, dict) and "_type" not in value:
            yield from by_name(value, f"{prefix}{key}/")
        elif value is not None and (prefix or key not in _OWN):
            yield prefix + key, float(value) if value in ("NaN", "Infinity", "-Infinity") else value


def media(
    name: str, value: Any, at: dict[str, Any], folder: Path, copy_file: CopyFile
) -> list[events.Event]:
    """Returns the events of a value that is no number, or none if it cannot be imported."""

    def stored(path: str) -> str:
        file = (folder / path).resolve()
        if not (file.is_relative_to(folder.resolve()) and file.is_file()):
            raise LookupError(path)
        return copy_file(file)

    def image(name: str, path: str) -> events.Image:
        size = {"width": value["width"], "height": value["height"]}
        return events.Image(**at, **size, name=name, path=stored(path))

    try:
        match value:
            case str():
                return [events.Text(**at, name=name, text=value)]
            case {"_type": "image-file", "format": "png"}:
                return [image(name, value["path"])]
            case {"_type": "images/separated", "format": "png"}:
                return [image(f"{name}/{n}", path) for n, path in enumerate(value["filenames"])]
            case {"_type": "table-file", "nrows": rows, "ncols": columns}:
                path = stored(value["path"])
                return [events.Table(**at, name=name, path=path, rows=rows, columns=columns)]
            case {"_type": "histogram", "bins": edges, "values": counts}:
                # W&B keeps no moments, so each value counts as the middle of its bin.
                bins = [((a + b) / 2, n) for (a, b), n in zip(pairwise(edges), counts, strict=True)]
                total, squares = (sum(x**power * n for x, n in bins) for power in (1, 2))
                moments: dict[str, Any] = {"sum": total, "sum_squares": squares}
                return [events.Histogram(**at, **moments, name=name, edges=edges, counts=counts)]
    except (LookupError, ValueError, TypeError, OverflowError):
        pass
    return []
