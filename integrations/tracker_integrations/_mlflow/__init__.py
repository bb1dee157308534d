"""MLflow's stores for ``tracker://FOLDER``.

Every ``import mlflow`` loads these entry points half-way through, so they import the rest later.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

Builder = Callable[..., Any]


def tracking_store(
    store_uri: str, artifact_uri: str | None = None, real: Builder | None = None
) -> Any:
    """``real`` builds the store that the script meant, if ``tracker run`` has taken its place."""
    original = real and partial(real, store_uri=store_uri, artifact_uri=artifact_uri)
    return import_module(f"{__name__}.store").Store(store_uri, original)


def registry_store(
    store_uri: str, tracking_uri: str | None = None, real: Builder | None = None
) -> Any:
    return import_module(f"{__name__}.registry").Registry(store_uri, tracking_uri, real)


def artifact_repository(artifact_uri: str, **options: Any) -> Any:
    return import_module(f"{__name__}.artifacts").Artifacts(artifact_uri)


def take_over() -> None:
    """Under ``tracker run``, has every tracking URI lead to the script's run."""
    from mlflow.tracking._model_registry.utils import _get_store_registry
    from mlflow.tracking._tracking_service.utils import _tracking_store_registry

    registries: list[tuple[Any, Builder]] = [
        (_tracking_store_registry, tracking_store),
        (_get_store_registry(), registry_store),
    ]
    for registry, ours in registries:
        for scheme, real in list(registry._registry.items()):
            if scheme != "tracker":
                registry.register(scheme, partial(ours, real=real))
