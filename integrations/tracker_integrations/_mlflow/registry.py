"""Stands in for MLflow's model registry, so that registering a model does not end the script."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.store.entities.paged_list import PagedList

from tracker_integrations._adapters.unsupported import skip

_WHY = "tracker has no model registry, and keeps the model among the run's artifacts"


class Registry:
    """Skips every change. Under ``tracker run``, the script still reads from its own registry."""

    def __init__(self, uri: str, tracking_uri: str | None, real: Callable[..., Any] | None) -> None:
        self._arguments, self._real = {"store_uri": uri, "tracking_uri": tracking_uri}, real

    @cached_property
    def _original(self) -> Any:
        assert self._real is not None
        taken = inspect.signature(self._real).parameters
        return self._real(**{k: v for k, v in self._arguments.items() if k in taken})

    def create_registered_model(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return RegisteredModel(name)

    def create_model_version(self, name: str, *args: Any, **kwargs: Any) -> Any:
        skip("mlflow.register_model", _WHY)
        return ModelVersion(name, "0", 0)

    def __getattr__(self, name: str) -> Any:
        if self._real and name.startswith(("get_", "search_")):
            return getattr(self._original, name)
        if name.startswith("_") and name != "_await_model_version_creation":
            raise AttributeError(name)

        def method(*args: Any, **kwargs: Any) -> Any:
            if not name.startswith("_"):
                skip(f"mlflow.{name}", _WHY)
            return PagedList([], None) if name.startswith("search_") else None

        return method
