"""Reads MLflow runs as events, for ``tracker import mlflow``."""

from __future__ import annotations

import ast
import heapq
import math
import sys
import uuid
import warnings
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import groupby, repeat
from typing import TYPE_CHECKING, Any, Literal

import click

from tracker import events
from tracker.errors import UsageError
from tracker.plugin import Retry, choices
from tracker_plugins.mlflow import _names as names
from tracker_plugins.mlflow import _runs as runs
from tracker_plugins.mlflow._importer.media import CopyFile, read_media
from tracker_plugins.mlflow._importer.source import opened
from tracker_plugins.mlflow._store import Failed, Store, StoreError, configure

if TYPE_CHECKING:
    from mlflow.entities import Run

_ENDINGS: dict[str, Literal["finished", "failed", "killed"]] = {
    "FINISHED": "finished",
    "FAILED": "failed",
    "KILLED": "killed",
}
# These tags point at things in the old store, or are kept in another form.
_LEFT_OUT = (names.OWN_PREFIX, names.NOTE, names.RUN_NAME, "mlflow.log", names.PARENT)
_RETRIES = 2


@click.command()
@click.argument("source")
@click.option("--experiment", "experiments", multiple=True, help="Only this one. May be repeated.")
@click.option("--filter", "query", default="", help="Only the runs that match an MLflow search.")
@click.option("--artifacts", is_flag=True, help="Also download artifacts and images.")
def find_runs(source: str, experiments: list[str], query: str, artifacts: bool) -> Iterator[Any]:
    """Import from SOURCE: a tracking URI, an mlflow.db file or an mlruns folder."""
    configure(retries=_RETRIES)
    with opened(source) as store, _retries_as_errors():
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
def _retries_as_errors() -> Iterator[None]:
    try:
        yield
    except Failed as error:
        raise StoreError(str(error)) from None
    except Retry as error:
        raise StoreError(f"{error}; run the command again to go on") from None


def _experiment_id(store: Store, name: str) -> str:
    with store.request() as client:
        experiment = client.get_experiment_by_name(name)
        if experiment is None or experiment.lifecycle_stage != "active":
            known = choices(name, (one.name for one in client.search_experiments()))
            raise UsageError(f"MLflow has no experiment {name!r}; {known}")
    return str(experiment.experiment_id)


def _read(store: Store, run: Run, artifacts: bool, copy_file: CopyFile) -> Iterator[events.Event]:
    tags, began = run.data.tags, (run.info.start_time or 0) / 1000
    yield from _description(run, store.address.public, began)
    step, latest = 0, began
    with _retries_as_errors():
        for event in _metrics(store, run):
            step, latest = max(step, event.step), max(latest, event.time)
            yield event
        ended = run.info.end_time / 1000 if run.info.end_time else latest
        status = _ENDINGS.get(run.info.status)
        if artifacts:
            yield from read_media(store, run, copy_file, step, ended)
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
        config[name] = _parse_param(held.get(names.key_for(names.CURRENT + name), text))
    yield events.Config(time=time, values=config)
    tags = {}
    for key, value in held.items():
        name = names.name_for(key, held)
        users_own = name.startswith(names.OWN_PREFIX) and key == names.key_for(name, force=True)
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


def _parse_param(text: str) -> Any:
    """MLflow keeps ``str(value)``. Undo that only where it gives exactly this text again."""
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text
    plain = value is None or isinstance(value, int | float | list | dict)
    return value if plain and str(value) == text else text


def _metrics(store: Store, run: Run) -> Iterator[events.Event]:
    """Yields every point in order of time. Those with one time and step become one event."""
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
