"""Translates each event into MLflow's metrics, params, tags and artifacts."""

import io
import json
import math
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import tracker
from tracker import events
from tracker.plugin import SinkContext, flatten
from tracker_plugins.mlflow import _names as names
from tracker_plugins.mlflow._history import Digest
from tracker_plugins.mlflow._outbox import Outbox, Status, milliseconds

_THUMBNAIL = (256, 256)
_MAX_IMAGE_KEY = 160
_OUTPUT = "tracker/output.txt"


class Translator:
    """Fills one run's outbox. It never uses the network, so it never has to be repeated."""

    def __init__(self, outbox: Outbox, context: SinkContext, *, artifacts: bool) -> None:
        self._outbox = outbox
        self._context = context
        self._artifacts = artifacts

    def add(self, event: events.Event, digest: Digest) -> None:
        """Queues one event, which ``digest`` must already include."""
        outbox = self._outbox
        match event:
            case events.Metrics():
                outbox.points(event.values, event.step, event.time)
            case events.SystemSample():
                values = {
                    names.SYSTEM + name.removeprefix(names.SYSTEM): value
                    for name, value in event.values.items()
                }
                outbox.points(values, event.step, event.time)
            case events.RoundEnd():
                counts = event.model_dump(include={"clients", "failed", "examples"})
                counts |= event.costs.model_dump()
                values = {names.ROUND + name: float(value) for name, value in counts.items()}
                outbox.points(values, event.step, event.time)
            case events.Histogram():
                prefix = f"{names.HISTOGRAM}{event.name}/"
                values = {prefix + name: value for name, value in _statistics(event).items()}
                outbox.points(values, event.step, event.time)
            case events.Start():
                self._start(event)
            case events.End():
                self._end(event)
            case events.Config():
                self._config(event.values)
            case events.Tags():
                tags = {
                    outbox.key(name, force=name.startswith(names.OWN_PREFIX)): value
                    for name, value in event.tags.items()
                }
                outbox.annotate(digest.annotations, tags)
            case events.Note():
                outbox.annotate(digest.annotations, {}, event.text)
            case events.Parameters():
                outbox.tag("tracker.parameters.trainable", str(event.trainable))
                outbox.tag("tracker.parameters.total", str(event.total))
            case events.Goal():
                outbox.tag(names.GOAL, f"{event.mode} {event.name}")
            case events.Alert():
                outbox.tag(outbox.key(names.ALERT + event.kind), event.message)
            case events.Image() if self._artifacts:
                self._image(event)
            case events.Text() if self._artifacts:
                self._text(f"text/{self._path(event.name)}/{event.step}.txt", event.text)
            case events.Table() if self._artifacts:
                self._table(event)
            case events.Audio() | events.Video() if self._artifacts:
                file = names.path_for(f"{event.step}{PurePosixPath(event.path).suffix}")
                path = f"{event.type}/{self._path(event.name)}/{file}"
                outbox.upload(path, lambda: self._context.path(event.path))
            case events.Output() if self._artifacts:
                outbox.tag(names.OUTPUT, _OUTPUT)
            case events.Artifact() if self._artifacts:
                outbox.upload(self._path(event.name), lambda: self._context.path(event.path))

    def _start(self, event: events.Start) -> None:
        outbox = self._outbox
        outbox.status = Status("RUNNING")
        outbox.tag(names.REASON, "")
        outbox.tag("tracker.attempt", str(event.attempt))
        outbox.tag("tracker.host", event.host)
        outbox.tag("tracker.command", shlex.join(event.command))
        if event.parent:
            outbox.tag("tracker.forked_from", f"{event.parent.run_id} at step {event.parent.step}")

    def _end(self, event: events.End) -> None:
        self._outbox.status = Status(event.status.upper(), milliseconds(event.time))
        self._outbox.tag(names.REASON, event.reason)
        if event.traceback:
            self._text("tracker/traceback.txt", event.traceback)
        # An artifact cannot be appended to, so the printed output goes whole, at each end.
        if self._outbox.tag_value(names.OUTPUT) and self._artifacts:
            self._outbox.upload(_OUTPUT, lambda: tracker.load(self._context.dir).output.encode())

    def _config(self, config: Mapping[str, Any]) -> None:
        params = {name: str(value) for name, value in flatten(config).items()}
        for name, value in params.items():
            self._outbox.param(name, value)
        if any(len(value) > names.MAX_PARAM for value in params.values()):
            self._text("tracker/config.json", json.dumps(config, indent=2, ensure_ascii=False))

    def _path(self, name: str, *, flat: bool = False) -> str:
        """Returns a name's artifact path. With ``flat``, it is short enough for one file name."""
        path = names.path_for(name)
        if flat and len(path.encode()) > _MAX_IMAGE_KEY:
            path = names.path_for(path.replace("/", "~"))
        if path != name:
            self._outbox.tag(names.path_tag(path), name)
        return path

    def _text(self, path: str, text: str) -> None:
        if self._artifacts:
            self._outbox.upload(path, lambda: text.encode(errors="backslashreplace"))

    def _table(self, event: events.Table) -> None:
        """MLflow draws a file as a table if this tag lists it. The newest that fit are listed."""
        path = f"tables/{self._path(event.name)}/{event.step}.json"
        self._outbox.upload(path, lambda: _without_pictures(self._context.path(event.path)))
        entry, listed = {"path": path, "type": "table"}, []
        with suppress(ValueError, TypeError):
            listed = [
                each for each in json.loads(self._outbox.tag_value(names.TABLES)) if each != entry
            ]
        while len(text := json.dumps([*listed, entry])) > names.MAX_TAG and listed:
            del listed[0]
        self._outbox.tag(names.TABLES, text)

    def _image(self, event: events.Image) -> None:
        # MLflow's image grid reads this layout. Its own log_image puts a random id in the
        # name, so that every repeat would add a picture.
        key = self._path(event.name, flat=True).replace("/", "~")
        content = names.path_for(PurePosixPath(event.path).stem[:16])
        stem = f"images/{key}+step+{event.step}+timestamp+{milliseconds(event.time)}+{content}"
        self._outbox.upload(f"{stem}.png", lambda: self._context.path(event.path))
        self._outbox.upload(
            f"{stem}+compressed.webp", lambda: _thumbnail(self._context.path(event.path))
        )
        self._outbox.tag("mlflow.loggedImages", "True")


def _thumbnail(path: Path) -> bytes:
    from PIL import Image

    with Image.open(path, formats=["PNG"]) as picture, io.BytesIO() as out:
        picture.thumbnail(_THUMBNAIL)
        picture.save(out, "WEBP")
        return out.getvalue()


def _without_pictures(path: Path) -> bytes:
    table = json.loads(path.read_bytes())
    rows = [["(image)" if isinstance(c, dict) else c for c in row] for row in table["data"]]
    return json.dumps({"columns": table["columns"], "data": rows}).encode()


def _statistics(histogram: events.Histogram) -> dict[str, float]:
    """The quantiles are read off the bins, as if each bin's values were spread evenly over it."""
    import numpy as np

    count, edges = sum(histogram.counts), histogram.edges
    if count <= 0 or len(edges) != len(histogram.counts) + 1:
        return {}
    mean, shares = histogram.sum / count, np.cumsum([0, *histogram.counts]) / count
    deviation = math.sqrt(max(0.0, histogram.sum_squares / count - mean * mean))
    quantiles = {f"p{p:02}": float(np.interp(p / 100, shares, edges)) for p in (5, 50, 95)}
    return {"min": edges[0], **quantiles, "max": edges[-1], "mean": mean, "std": deviation}
