"""Reads MLflow runs as events, for ``tracker import mlflow``."""

from __future__ import annotations

import ast
import dataclasses
import heapq
import math
import os
import re
import sqlite3
import sys
import tempfile
import uuid
import warnings
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import groupby, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tracker import events
from tracker.errors import UsageError
from tracker.plugin import Retry, warn
from tracker_plugins.mlflow import _names as names
from tracker_plugins.mlflow import _runs as runs
from tracker_plugins.mlflow._address import Address
from tracker_plugins.mlflow._store import Failed, Store, StoreError, configure, sqlite_uri

if TYPE_CHECKING:
    from mlflow.entities import Run

#: Copies a file into the new run folder, and returns its path there.
Keep = Callable[[Path], str]
Read = Callable[[Keep], Iterator[events.Event]]

_ENDINGS: dict[str, Literal["finished", "failed", "killed"]] = {
    "FINISHED": "finished",
    "FAILED": "failed",
    "KILLED": "killed",
}
# They point at things in the old store, or are kept in another form.
_LEFT_OUT = (names.OURS, names.NOTE, names.RUN_NAME, "mlflow.log", names.PARENT)
_IMAGE = re.compile(r"images/([^/]+)[+%]step[+%](-?\d+)[+%]timestamp[+%](\d+)[+%][^/]+")
_TEXT = re.compile(r"text/(.+)/(-?\d+)\.txt")
_RETRIES = 2


def find_runs(
    source: str, *, experiments: Sequence[str] = (), query: str = "", artifacts: bool = False
) -> Iterator[tuple[events.Start, Read]]:
    """Each run's ``Start``, and a function that reads the rest of its events."""
    configure(retries=_RETRIES)
    with _opened(source) as store, _no_retry():
        chosen = [_experiment_id(store, name) for name in experiments]
        for run in list(runs.search(store, chosen or list(runs.experiment_ids(store)), query)):
            start = events.Start(
                time=(run.info.start_time or 0) / 1000,
                run_id=uuid.uuid5(uuid.NAMESPACE_URL, f"mlflow:{run.info.run_id}").hex,
                attempt=1,
                name=run.info.run_name or run.info.run_id,
            )
            yield start, partial(_read, store, run, artifacts)


@contextmanager
def _no_retry() -> Iterator[None]:
    try:
        yield
    except Failed as error:
        raise StoreError(str(error)) from None
    except Retry as error:
        raise StoreError(f"{error}; run the command again to go on") from None


@contextmanager
def _opened(source: str) -> Iterator[Store]:
    path = Path(source)
    if os.path.isdir(path) and any(path.glob("*/meta.yaml")):
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        source = path.absolute().as_uri()
    elif os.path.isdir(path):
        if not os.path.exists(path / "mlflow.db"):
            beside = path.absolute().parent / "mlflow.db"
            known = beside if os.path.isfile(beside) else "its tracking URI or mlflow.db file"
            raise UsageError(
                f"{source} holds no MLflow runs. A store with a database keeps only artifacts in "
                f"its mlruns folder; give {known}"
            )
        path /= "mlflow.db"
    local = "://" not in source and (os.path.exists(source) or path.suffix == ".db")
    address = Address.of_database(path) if local else Address.parse(source)
    if address.database is None:
        yield Store(address)
        return
    # MLflow reads a database only after migrating it to its own version: give it a copy.
    with tempfile.TemporaryDirectory(prefix="tracker-") as scratch:
        copy = Path(scratch) / "mlflow.db"
        try:
            with (
                closing(sqlite3.connect(f"{address.database.as_uri()}?mode=ro", uri=True)) as old,
                closing(sqlite3.connect(copy)) as new,
            ):
                old.execute("SELECT run_uuid FROM runs LIMIT 1").fetchall()
                old.backup(new)
        except sqlite3.Error as error:
            raise UsageError(
                f"{address.database} is not an MLflow store ({error}); give a tracking URI, an "
                "mlflow.db file or an mlruns folder"
            ) from None
        from mlflow.db import commands

        commands.main(["upgrade", sqlite_uri(copy)], standalone_mode=False)
        yield Store(dataclasses.replace(address, database=copy))


def _experiment_id(store: Store, name: str) -> str:
    with store.request() as client:
        experiment = client.get_experiment_by_name(name)
        if experiment is None or experiment.lifecycle_stage != "active":
            known = ", ".join(repr(one.name) for one in client.search_experiments(max_results=30))
            raise UsageError(f"MLflow has no experiment {name!r}; choose from: {known}")
    return str(experiment.experiment_id)


def _read(store: Store, run: Run, artifacts: bool, keep: Keep) -> Iterator[events.Event]:
    tags, began = run.data.tags, (run.info.start_time or 0) / 1000
    yield from _description(run, store.address.public, began)
    step, latest = 0, began
    with _no_retry():
        for event in _metrics(store, run):
            step, latest = max(step, event.step), max(latest, event.time)
            yield event
        ended = run.info.end_time / 1000 if run.info.end_time else latest
        status = _ENDINGS.get(run.info.status)
        if artifacts:
            yield from _media(store, run, keep, step, ended)
    yield events.End(
        step=step,
        time=ended if status else latest,
        status=status or "killed",
        reason=tags.get(names.REASON, "") if status else f"{run.info.status} when it was imported",
    )


def _description(run: Run, origin: str, time: float) -> Iterator[events.Event]:
    held: Mapping[str, str] = run.data.tags
    config = {}
    for key, text in run.data.params.items():
        name = names.name_for(key, held)
        config[name] = _typed(held.get(names.key_for(names.CURRENT + name), text))
    yield events.Config(time=time, values=config)
    tags = {}
    for key, value in held.items():
        name = names.name_for(key, held)
        users_own = name.startswith(names.OURS) and key == names.key_for(name, force=True)
        if not key.startswith(_LEFT_OUT) or (users_own and not _is_derived(name)):
            tags[name] = value
    tags["imported.from"] = origin
    tags["imported.run_id"] = run.info.run_id
    if parent := held.get(names.PARENT):
        tags["imported.parent_run_id"] = parent
    yield events.Tags(time=time, tags=tags)
    if note := held.get(names.NOTE):
        yield events.Note(time=time, text=note)
    mode, _, name = held.get(names.GOAL, "").partition(" ")
    if mode in ("min", "max"):
        yield events.Goal(time=time, name=name, mode="min" if mode == "min" else "max")


def _is_derived(name: str) -> bool:
    return name.startswith((names.CURRENT, names.ALERT))


def _typed(text: str) -> Any:
    """MLflow keeps ``str(value)``. Undo that only where it gives exactly this text again."""
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text
    plain = value is None or isinstance(value, int | float | list | dict)
    return value if plain and str(value) == text else text


def _metrics(store: Store, run: Run) -> Iterator[events.Event]:
    """Every point, in order of time. Those with one time and step become one event."""
    columns = [_column(store, run, key) for key in sorted(run.data.metrics)]
    points = heapq.merge(*columns, key=lambda point: point[:2])
    for (timestamp, step), together in groupby(points, key=lambda point: point[:2]):
        rows: list[dict[str, float]] = [{}]
        system = {}
        for _, _, name, value in together:
            if name.startswith(names.SYSTEM):
                system[name.removeprefix(names.SYSTEM)] = value
                continue
            if name in rows[-1]:
                rows.append({})
            rows[-1][name] = value
        for values in filter(None, rows):
            yield events.Metrics(step=step, time=timestamp / 1000, values=values)
        if system:
            yield events.SystemSample(step=step, time=timestamp / 1000, values=system)


def _column(store: Store, run: Run, key: str) -> Iterator[tuple[int, int, str, float]]:
    with store.request() as client:
        history = client.get_metric_history(run.info.run_id, key)
    history.sort(key=lambda point: (point.timestamp, point.step))
    # Arrays take a twentieth of the memory, and all of a run's columns are held at once.
    return zip(
        array("q", (point.timestamp for point in history)),
        array("q", (point.step for point in history)),
        repeat(names.name_for(key, run.data.tags)),
        array("d", (_unclamped(point.value) for point in history)),
    )


def _unclamped(value: float) -> float:
    return math.copysign(math.inf, value) if abs(value) == sys.float_info.max else value


def _media(store: Store, run: Run, keep: Keep, step: int, time: float) -> Iterator[events.Event]:
    def name_of(path: str) -> str:
        return str(run.data.tags.get(names.path_tag(path), path))

    for path in _files(store, run, None):
        image = _IMAGE.fullmatch(path)
        if image and path.endswith("compressed.webp"):
            continue
        with tempfile.TemporaryDirectory(prefix="tracker-") as scratch:
            with store.request() as client:
                file = Path(client.download_artifacts(run.info.run_id, path, scratch))
            if image and (size := _png_size(file)):
                yield events.Image(
                    step=int(image[2]),
                    time=int(image[3]) / 1000,
                    name=name_of(re.sub("[~#]", "/", image[1])),
                    path=keep(file),
                    width=size[0],
                    height=size[1],
                )
            elif names.RUN_ID in run.data.tags and (found := _TEXT.fullmatch(path)):
                text = file.read_bytes().decode(errors="replace")
                yield events.Text(step=int(found[2]), time=time, name=name_of(found[1]), text=text)
            else:
                kept, length = keep(file), file.stat().st_size
                yield events.Artifact(
                    step=step, time=time, name=name_of(path), path=kept, size=length
                )


def _files(store: Store, run: Run, folder: str | None) -> Iterator[str]:
    with store.request() as client:
        entries = client.list_artifacts(run.info.run_id, folder)
    for entry in sorted(entries, key=lambda entry: _natural(entry.path)):
        if {"", ".", ".."} & set(entry.path.split("/")) or entry.path == folder:
            warn(f"left out the artifact {entry.path!r}, whose path is not a plain one")
        elif entry.is_dir:
            yield from _files(store, run, entry.path)
        else:
            yield entry.path


def _natural(path: str) -> str:
    """A sort key that puts step 9 before step 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path)


def _png_size(path: Path) -> tuple[int, int] | None:
    from PIL import Image

    try:
        with Image.open(path, formats=["PNG"]) as picture:
            return picture.size
    except (OSError, Image.DecompressionBombError):
        return None
