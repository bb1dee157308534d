"""Queues and sends the data of one MLflow run.

Filling an outbox needs no network. An item leaves it only once MLflow has answered, and MLflow
ignores an exact repeat, so ``send`` can be called again after any failure.
"""

from __future__ import annotations

import tempfile
from collections import Counter, deque
from collections.abc import Callable, Mapping
from operator import attrgetter
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from urllib.parse import unquote

from tracker.plugin import Retry, mask_text, warn
from tracker_plugins.mlflow import _names as names
from tracker_plugins.mlflow import _runs as runs
from tracker_plugins.mlflow._store import Failed, Refused, Store, StoreError

if TYPE_CHECKING:
    from mlflow.entities import Run

Kind = Literal["metrics", "params", "tags"]

_MAX_BATCH: dict[Kind, int] = {"metrics": 1000, "params": 100, "tags": 100}
_MAX_REFUSALS = 3
_UPLOAD_TRIES = 5
_MAX_WARNINGS = 20


class Status(NamedTuple):
    name: str
    end_ms: int | None = None


class _Annotation(NamedTuple):
    number: int
    tags: Mapping[str, str]
    note: str


class _Upload(NamedTuple):
    path: str
    source: Callable[[], Path | bytes]


def milliseconds(seconds: float) -> int:
    """Converts a time. It never gives 0, which MLflow's client would replace with the present."""
    return int(seconds * 1000) if 1e-3 <= seconds < 1e15 else 1


class Outbox:
    """Owns a run's unsent data. Files are uploaded only to inside ``artifact_limit``, if given."""

    def __init__(self, store: Store, run: Run, artifact_limit: Path | None = None) -> None:
        self.run = run
        #: How many batches and files MLflow has taken.
        self.sent = 0
        self._store = store
        self._id: str = run.info.run_id
        self._artifact_limit = artifact_limit
        # These are the params and tags that the run will hold once everything here is sent.
        self._params: dict[str, str] = dict(run.data.params)
        self._tags: dict[str, str] = dict(run.data.tags)
        running = run.info.status == "RUNNING"
        self.status = self._status_sent = Status(
            run.info.status, None if running else run.info.end_time
        )

        self._points: list[Any] = []
        self._new: dict[Kind, dict[str, str]] = {"params": {}, "tags": {}}
        self._batches: deque[tuple[Kind, list[Any]]] = deque()
        self._annotations: list[_Annotation] = []
        self._uploads: deque[_Upload] = deque()

        self._keys: dict[str, str] = {}
        self._accepted: set[str] = set(run.data.metrics)
        self._refusals: Counter[str] = Counter()
        self._upload_failures = 0
        self._warned: set[str] = set()

    def key(self, name: str, *, force: bool = False) -> str:
        """Returns MLflow's key for a name. If they differ, a tag keeps the name."""
        key = names.key_for(name, force=force)
        if key != name:
            self.tag(names.original_tag(key) or key, name)
        return key

    def points(self, values: Mapping[str, float], step: int, time: float) -> None:
        from mlflow.entities import Metric

        if not -(2**63) <= step < 2**63:
            self._warn_skipped("steps beyond 64 bits", f"it has no room for step {step}")
            return
        keys, timestamp = self._keys, milliseconds(time)
        for name, value in values.items():
            key = keys.get(name) or keys.setdefault(name, self.key(name))
            self._points.append(Metric(key, value, timestamp, step))

    def param(self, name: str, value: str) -> None:
        """MLflow never changes a param, so a later value goes into a tag."""
        key, value = self.key(name), names.fit(value, names.MAX_PARAM)
        if key not in self._params:
            self._params[key] = self._new["params"][key] = value
        elif value != self._params[key] or names.key_for(names.CURRENT + name) in self._tags:
            self.tag(self.key(names.CURRENT + name), value)

    def tag(self, key: str, value: str) -> None:
        """An empty value clears the tag if it is there, and creates none."""
        value = names.fit(value, names.MAX_TAG)
        if self._tags.get(key, "") != value:
            self._tags[key] = self._new["tags"][key] = value

    def tag_value(self, key: str) -> str:
        return self._tags.get(key, "")

    def annotate(self, number: int, tags: Mapping[str, str], note: str = "") -> None:
        """Queues the ``number``-th change of tags or notes. It is sent once, so users' edits stay."""
        self._annotations.append(_Annotation(number, tags, note))

    def upload(self, path: str, source: Callable[[], Path | bytes]) -> None:
        self._uploads.append(_Upload(path, source))

    def send(self) -> None:
        self._pack()
        while self._batches:
            self._send_batch()
        self._send_annotations()
        while self._uploads:
            self._send_upload()
        self._send_status()
        if self._new["tags"]:  # something was refused, which added a tag
            self.send()

    def _pack(self) -> None:
        from mlflow.entities import Param, RunTag

        self._queue("params", [Param(*item) for item in self._new["params"].items()])
        self._queue("tags", [RunTag(*item) for item in self._new["tags"].items()])
        # MLflow reads and rewrites a row for each name in a request, so keep names together.
        self._queue("metrics", sorted(self._points, key=attrgetter("key")))
        self._new, self._points = {"params": {}, "tags": {}}, []

    def _queue(self, kind: Kind, items: list[Any]) -> None:
        most = _MAX_BATCH[kind]
        self._batches.extend((kind, items[at : at + most]) for at in range(0, len(items), most))

    def _send_batch(self) -> None:
        kind, items = self._batches[0]
        if kind == "metrics" and self._refusals:
            items = [item for item in items if not self._is_key_refused(item.key)]
        try:
            with self._store.request() as client:
                batch: dict[str, Any] = {kind: items}
                client.log_batch(self._id, **batch, synchronous=True)
        except Refused as refusal:
            self.fetch_run()  # a deleted run is refused with the same code as a bad item
            self._batches.popleft()
            self._bisect(kind, items, refusal)
        else:
            self._batches.popleft()
            self.sent += 1
            if kind == "metrics":
                self._accepted.update(item.key for item in items)

    def _bisect(self, kind: Kind, items: list[Any], refusal: Refused) -> None:
        """One bad item fails its whole request, so try each half."""
        if len(items) > 1:
            half = len(items) // 2
            self._batches.extendleft([(kind, items[half:]), (kind, items[:half])])
            return
        if kind == "metrics":
            self._refusals[items[0].key] += 1
        self._warn_skipped(f"the {kind.removesuffix('s')} {items[0].key!r}", refusal)

    def _is_key_refused(self, key: str) -> bool:
        """Says if MLflow refuses the key itself, in which case its other points are not tried."""
        return self._refusals[key] >= _MAX_REFUSALS and key not in self._accepted

    def _send_annotations(self) -> None:
        if not self._annotations:
            return
        held = self.fetch_run().data.tags
        done = held.get(names.ANNOTATIONS, "")
        todo = [one for one in self._annotations if not done.isdecimal() or one.number > int(done)]
        tags = {key: value for one in todo for key, value in one.tags.items()}
        # The notes and the count go in one request, so the count shows whether they were added.
        last = {names.ANNOTATIONS: str(self._annotations[-1].number)}
        if notes := [one.note for one in todo if one.note]:
            before = tags.get(names.NOTE, held.get(names.NOTE))
            tags.pop(names.NOTE, None)
            last[names.NOTE] = "\n\n".join([before, *notes] if before else notes)
        if todo:
            self._set_tags(tags)
            self._set_tags(last)
        self._annotations.clear()

    def _set_tags(self, tags: Mapping[str, str]) -> None:
        from mlflow.entities import RunTag

        self._queue("tags", [RunTag(key, names.fit(tags[key], names.MAX_TAG)) for key in tags])
        while self._batches:
            self._send_batch()

    def _send_upload(self) -> None:
        upload = self._uploads[0]
        try:
            self._put(upload)
            self.sent += 1
            self._upload_failures = 0
        except Failed as failure:
            # A file that the server cannot store must not hold up the points for ever. The count
            # goes on to the next file, or a broken artifact store would cost every one a wait.
            self._upload_failures += 1
            if self._upload_failures < _UPLOAD_TRIES:
                raise
            self._warn_skipped(f"the file {upload.path!r}", failure)
        except (Retry, ConnectionError, TimeoutError):
            raise
        except Exception as error:  # each artifact store has a client, with errors of its own
            self.fetch_run()
            self._warn_skipped(f"the file {upload.path!r}", error)
        self._uploads.popleft()

    def _put(self, upload: _Upload) -> None:
        self.check_artifact_location(self.run.info.artifact_uri)
        target, source = PurePosixPath(upload.path), upload.source()
        with tempfile.TemporaryDirectory(prefix="tracker-") as scratch:
            staged = Path(scratch) / target.name  # MLflow names an artifact after its file
            if isinstance(source, bytes):
                staged.write_bytes(source)
            elif source.is_file():
                staged.symlink_to(source.absolute())
            else:
                raise FileNotFoundError(f"{source} is missing")
            with self._store.request() as client:
                client.log_artifact(self._id, str(staged), "/".join(target.parent.parts) or None)

    def check_artifact_location(self, location: str) -> None:
        if (limit := self._artifact_limit) is None:
            return
        path = Path(unquote(location.removeprefix("file://")))
        local = location.startswith(("/", "file:///"))
        if not (local and path.resolve().is_relative_to(limit)):
            raise StoreError(
                f"the store keeps artifacts at {location}, outside its own folder, as after a "
                "move; delete it and replay, or name it with the option 'uri' to allow that"
            )

    def _send_status(self) -> None:
        status, end = self.status
        if self.status != self._status_sent:
            try:
                with self._store.request() as client:
                    if end is None:
                        client.update_run(self._id, status)
                    else:
                        client.set_terminated(self._id, status, end)
            except Refused:
                self.fetch_run()
                raise
            self._status_sent = self.status

    def fetch_run(self) -> Run:
        """Fetches the run as MLflow has it now, and raises if it was deleted."""
        run = runs.get(self._store, self._id)
        if run is None or run.info.lifecycle_stage != "active":
            raise runs.deleted(self._store, self._id)
        return run

    def _warn_skipped(self, what: str, cause: object) -> None:
        if what in self._warned or len(self._warned) >= _MAX_WARNINGS:
            return
        self._warned.add(what)
        last = "; no more of these are shown" if len(self._warned) == _MAX_WARNINGS else ""
        warn(f"mlflow: skipped {what}, which stays in the log: {mask_text(str(cause))}{last}")
        if names.REFUSED not in self._tags:
            self.tag(names.REFUSED, what)
