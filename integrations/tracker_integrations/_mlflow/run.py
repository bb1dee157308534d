"""One MLflow run: what MLflow's client reads back, and the tracker run behind it."""

import ast
import os
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mlflow import entities
from mlflow.entities import Metric, Param, RunTag

import tracker
from tracker.plugin import flatten
from tracker_integrations._adapters import destination, runs
from tracker_integrations._adapters.request import Request
from tracker_integrations._adapters.session import Session, load

NAME = "mlflow.runName"
NOTE = "mlflow.note.content"
EXPERIMENT = "mlflow.experiment"
ID = "mlflow.id"

#: The runs that this process has made or read, by id.
known: dict[str, "MlflowRun"] = {}


def now() -> int:
    return int(time.time() * 1000)


class MlflowRun:
    """Owns the params, tags and latest metrics, and the hold on the run while it is open."""

    def __init__(self, id: str, dir: Path, experiment_id: str, uri: str) -> None:
        self.id, self.dir, self.experiment_id, self._uri = id, dir, experiment_id, uri
        self.status, self.start_time = "RUNNING", now()
        self.end_time: int | None = None
        self.params: dict[str, str] = {}
        self.tags: dict[str, str] = {}
        self.latest: dict[str, Metric] = {}
        #: When each model was logged.
        self.models: dict[str, int] = {}
        self._session: Session | None = None
        self._pid = 0
        known[id] = self

    @classmethod
    def create(cls, parent: Path, name: str, experiment_id: str, uri: str) -> "MlflowRun":
        sink = destination.sink_options(uri, experiment_id)
        session = runs.begin(Request("mlflow", parent, name, sink=sink))
        run = cls(session.id, session.dir, experiment_id, uri)
        run._session, run._pid = session, os.getpid()
        run.set_tags({EXPERIMENT: destination.experiment_name(experiment_id) or experiment_id})
        return run

    @classmethod
    def of_record(cls, id: str, record: tracker.Record, dir: Path, uri: str) -> "MlflowRun":
        run = cls(id, dir, destination.experiment_id(record.tags.get(EXPERIMENT, "Default")), uri)
        run.status, run.tags = record.status.upper(), dict(record.tags)
        run.start_time = int(next(iter(record.events())).time * 1000)
        run.params = {key: str(value) for key, value in flatten(record.config).items()}
        for name in record.names:
            steps, times, values = record.metric(name).to_numpy()
            run.latest[name] = Metric(name, float(values[-1]), int(times[-1] * 1e3), int(steps[-1]))
        return run

    def open(self) -> Session:
        if self._session is None or self._session.ended:
            sink = destination.sink_options(self._uri, self.experiment_id)
            session = runs.begin(
                Request("mlflow", self.dir.parent, self.dir.name, self.id, sink=sink)
            )
            self._session, self.dir, self._pid = session, session.dir, os.getpid()
            if session.id != self.id:  # it is a run of the script's server
                session.tag({ID: self.id})
        return self._session

    def set_status(self, status: str, end_time: int | None) -> None:
        self.status, self.end_time = status, end_time
        if status in ("RUNNING", "SCHEDULED"):
            self.open()
        elif self._session and self._pid == os.getpid():
            session, self._session = self._session, None
            runs.release(session, _error_for(status))

    def log_metrics(self, metrics: Sequence[Metric]) -> None:
        session, row, row_step = self.open(), dict[str, float](), 0
        for metric in metrics:
            key, model = metric.key, metric.model_id
            # Logging a model sends the earlier points again, to link them to it.
            if model and (metric.timestamp <= self.models.get(model, 0) or key in row):
                continue
            step = metric.step or _step_for_zero(session, key)
            if row and (step != row_step or key in row):
                session.log("mlflow", row, row_step)
                row = {}
            row[key], row_step = metric.value, step
            if key not in self.latest or metric.step >= self.latest[key].step:
                self.latest[key] = metric
        if row:
            session.log("mlflow", row, row_step)

    def log_params(self, params: Iterable[Param]) -> None:
        texts = {param.key: param.value for param in params}
        self.params |= texts
        self.open().call("update_config", {key: _value_of(text) for key, text in texts.items()})

    def set_tags(self, tags: dict[str, str]) -> None:
        self.tags |= tags
        self.open().tag({key: value for key, value in tags.items() if key != NOTE})
        if NOTE in tags:
            self.open().call("note", tags[NOTE])

    def history(self, key: str) -> list[Metric]:
        record = load(self.dir)
        if record is None or key not in record.names:
            return []
        series = record.metric(key)
        points = zip(series.values, series.times, series.steps, strict=True)
        return [Metric(key, value, int(seconds * 1000), step) for value, seconds, step in points]

    @property
    def artifact_uri(self) -> str:
        return f"{destination.SCHEME}//{self.id}{quote(os.fsencode(self.dir))}/artifacts"

    def info(self) -> Any:
        user, name = self.tags.get("mlflow.user", "unknown"), self.tags.get(NAME, self.dir.name)
        times = (self.start_time, self.end_time)
        return entities.RunInfo(
            self.id,
            self.experiment_id,
            user,
            self.status,
            *times,
            "active",
            self.artifact_uri,
            name,
        )

    def entity(self) -> Any:
        params = [Param(*pair) for pair in self.params.items()]
        tags = [RunTag(*pair) for pair in self.tags.items()]
        data = entities.RunData(list(self.latest.values()), params, tags)
        return entities.Run(self.info(), data, entities.RunInputs([]), entities.RunOutputs([]))


def _step_for_zero(session: Session, key: str) -> int:
    """MLflow sends 0 for no step too. It is meant where a counted curve begins again."""
    script = runs.script()
    is_rerun = session.earlier != "finished" or (script and script.launch.resume)
    if is_rerun and session.before and session.before.was_counted(key):
        return 0
    return session.default_step(key)


def _error_for(status: str) -> BaseException | None:
    if status == "FINISHED":
        return None
    if status == "KILLED":
        return KeyboardInterrupt()
    return sys.exception() or RuntimeError("the script ended the run as FAILED")


def _value_of(text: str) -> Any:
    """MLflow has made text of the value. Numbers sort and compare better as what they were."""
    try:
        value = ast.literal_eval(text) if len(text) < 10_000 else text
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    plain = value is None or isinstance(value, int | float | list | dict)
    return value if plain and str(value) == text else text
