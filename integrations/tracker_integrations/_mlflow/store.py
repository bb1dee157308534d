"""The logging half of an MLflow tracking store. The rest of its methods warn and do nothing."""

import inspect
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import mlflow
from mlflow import entities
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import RESOURCE_DOES_NOT_EXIST
from mlflow.store.entities.paged_list import PagedList
from mlflow.store.tracking.abstract_store import AbstractStore
from mlflow.utils.async_logging.run_operations import RunOperations
from mlflow.utils.search_utils import SearchUtils

from tracker._shared.files import run_path
from tracker.plugin import mask_text, warn
from tracker_integrations._adapters import destination, runs
from tracker_integrations._adapters.request import Request
from tracker_integrations._adapters.session import load
from tracker_integrations._adapters.unsupported import skip
from tracker_integrations._mlflow.run import EXPERIMENT, ID, NAME, MlflowRun, known, now

#: These methods of the base class only call others, or manage its queue.
_INHERITED = re.compile(r"log_metric|log_param|set_tag|.*async.*|.*trace_store.*|supports_.*|close")

_models: dict[str, Any] = {}


class Store(AbstractStore):
    """Writes runs under one folder. ``original`` builds the store that ``tracker run`` replaced."""

    def __init__(self, uri: str, original: Callable[[], Any] | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._uri, self._original = uri, original and cache(original)
        if original is None:
            folder = (
                uri.removeprefix(destination.SCHEME).removeprefix("//").partition("?server=")[0]
            )
            self._parent = run_path(folder or "runs")
        elif script := runs.script():
            self._parent = script.launch.dir.parent if script.launch.dir else script.launch.parent
            if uri != mlflow.get_tracking_uri() or mlflow.is_tracking_uri_set():
                _say_how_to_deliver(uri)
            else:
                self._uri = ""  # MLflow's default, and so the sink's

    # Experiments

    def create_experiment(self, name: str, artifact_location: Any = None, tags: Any = None) -> str:
        return destination.experiment_id(name)

    def get_experiment(self, experiment_id: Any) -> Any:
        id = str(experiment_id or "0")
        location = f"{destination.SCHEME}//{self._parent}"
        return entities.Experiment(id, destination.experiment_name(id) or id, location, "active")

    def get_experiment_by_name(self, experiment_name: str) -> Any:
        return self.get_experiment(destination.experiment_id(experiment_name))

    # Runs

    def create_run(
        self, experiment_id: Any, user_id: str, start_time: int, tags: Any, run_name: str | None
    ) -> Any:
        given = {tag.key: str(tag.value) for tag in tags or ()}
        name = run_name or given.get(NAME, "")
        run = MlflowRun.create(self._parent, name, str(experiment_id or "0"), self._uri)
        run.set_tags(given | {NAME: name or run.dir.name})
        return run.entity()

    def _find(self, run_id: str) -> MlflowRun | None:
        if run_id not in known:
            folder = Request("mlflow", self._parent, resumes=run_id).find()
            if folder and (record := load(folder)):
                MlflowRun.of_record(run_id, record, folder, self._uri)
        return known.get(run_id)

    def _run(self, run_id: str) -> MlflowRun:
        if run := known.get(run_id) or self._find(run_id):
            return run
        if self._original:  # the script goes on with a run of its server
            return MlflowRun(run_id, self._parent / run_id, "0", self._uri)
        message = (
            f"there is no run with the id {run_id!r} in {self._parent}; check the tracking URI"
        )
        raise MlflowException(message, RESOURCE_DOES_NOT_EXIST)

    def get_run(self, run_id: str) -> Any:
        if self._original and self._find(run_id) is None:
            return self._original().get_run(run_id)  # the script needs its files or its params
        return self._run(run_id).entity()

    def update_run_info(self, run_id: str, run_status: Any, end_time: Any, run_name: Any) -> Any:
        run = self._run(run_id)
        if run_name:
            run.set_tags({NAME: run_name})
        run.set_status(entities.RunStatus.to_string(run_status), end_time)
        return run.info()

    def log_batch(
        self, run_id: str, metrics: Sequence[Any], params: Sequence[Any], tags: Sequence[Any]
    ) -> None:
        run = self._run(run_id)
        if params:
            run.log_params(params)
        if tags:
            run.set_tags({tag.key: str(tag.value) for tag in tags})
        if metrics:
            run.log_metrics(metrics)

    def log_batch_async(self, run_id: str, metrics: Any, params: Any, tags: Any) -> Any:
        """Writing to the log takes less time than MLflow's queue does."""
        self.log_batch(run_id, metrics, params, tags)
        return RunOperations([])

    def get_metric_history(
        self, run_id: str, metric_key: str, max_results: Any = None, page_token: Any = None
    ) -> Any:
        if self._original and self._find(run_id) is None:
            return self._original().get_metric_history(run_id, metric_key, max_results, page_token)
        return PagedList(self._run(run_id).history(metric_key), None)

    def search_runs(
        self,
        experiment_ids: Sequence[str],
        filter_string: str | None,
        run_view_type: Any,
        max_results: int = 1000,
        order_by: Any = None,
        page_token: Any = None,
    ) -> Any:
        """A script may look here for the run to resume, or for the best one."""
        if self._original and self._uri:
            _say_where_search_looks(str(self._parent))
        deleted = run_view_type == entities.ViewType.DELETED_ONLY
        found = [] if deleted else [r for r in self._runs() if r.experiment_id in experiment_ids]
        chosen = SearchUtils.filter([run.entity() for run in found], filter_string)
        ordered = SearchUtils.sort(chosen, order_by)
        return PagedList(*SearchUtils.paginate(ordered, page_token, max_results))

    def _runs(self) -> Iterator[MlflowRun]:
        for log in self._parent.glob("*/log"):
            if (record := load(log.parent)) and EXPERIMENT in record.tags:
                id = record.tags.get(ID, record.id)
                yield known.get(id) or MlflowRun.of_record(id, record, log.parent, self._uri)

    def log_inputs(self, run_id: str, datasets: Any = None, models: Any = None) -> None:
        used = [each.dataset for each in datasets or ()]
        if tags := {f"dataset.{each.name}": f"{each.digest} {each.source}" for each in used}:
            self._run(run_id).set_tags(tags)

    # A logged model is a folder among its run's artifacts.

    def create_logged_model(
        self,
        experiment_id: str,
        name: str | None = None,
        source_run_id: str | None = None,
        tags: Any = None,
        params: Any = None,
        model_type: str | None = None,
    ) -> Any:
        run = self._run(source_run_id or mlflow.start_run().info.run_id)
        id, name = f"m-{uuid.uuid4().hex}", name or "model"
        location = f"{run.artifact_uri}/{name}"
        _models[id] = entities.LoggedModel(
            experiment_id,
            id,
            name,
            location,
            now(),
            now(),
            model_type,
            run.id,
            tags=tags,
            params=params,
        )
        run.models[id] = now()
        return _models[id]

    def get_logged_model(self, model_id: str, *args: Any, **kwargs: Any) -> Any:
        if model_id in _models:
            return _models[model_id]
        if self._original:
            return self._original().get_logged_model(model_id)
        message = f"this process logged no model {model_id!r}; load it as runs:/RUN_ID/NAME"
        raise MlflowException(message, RESOURCE_DOES_NOT_EXIST)

    def finalize_logged_model(self, model_id: str, status: Any) -> Any:
        model = self.get_logged_model(model_id)
        model.status = status
        return model

    def set_logged_model_tags(self, model_id: str, tags: Any) -> None:
        self.get_logged_model(model_id).tags.update({tag.key: tag.value for tag in tags})

    def log_outputs(self, run_id: str, models: Any) -> None:
        self._run(run_id).models.update({model.model_id: now() for model in models})

    def search_logged_models(self, *args: Any, **kwargs: Any) -> Any:
        """MLflow calls this whenever it lists artifacts, and models are among those already."""
        return PagedList([], None)


def _say_how_to_deliver(uri: str) -> None:
    if not any(isinstance(each, dict) for each in Request("mlflow").plugins()):
        warn(f"nothing is sent to {mask_text(uri)} unless you set TRACKER_PLUGINS=+mlflow")


@cache
def _say_where_search_looks(parent: str) -> None:
    warn(f"mlflow.search_runs finds the runs in {parent}, and not those of the script's server")


def _unsupported(name: str) -> Callable[..., Any]:
    def method(self: Store, *args: Any, **kwargs: Any) -> Any:
        skip(f"mlflow.{name}")
        if name == "search_traces":
            return [], None
        return PagedList([], None) if name.startswith(("search_", "list_")) else None

    return method


for _name, _ in inspect.getmembers(AbstractStore, inspect.isfunction):
    if not (_name.startswith("_") or _name in vars(Store) or _INHERITED.fullmatch(_name)):
        setattr(Store, _name, _unsupported(_name))
Store.__abstractmethods__ = frozenset()
