"""Leads W&B, ``SummaryWriter``, MLflow and Hydra's jobs to the adapters. It imports none of them."""

import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ADAPTERS = "tracker_integrations"


def _use_our_writer(module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
    try:
        execute(module)  # libraries use its other names, such as the functions that build summaries
    except ImportError:
        module.__doc__ = "The tensorboard package is missing, so this holds only SummaryWriter."
    vars(module)["SummaryWriter"] = import_module(f"{_ADAPTERS}.tensorboard").SummaryWriter


def _use_our_store(module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
    execute(module)
    import_module(f"{_ADAPTERS}._mlflow").take_over()


def _separate_jobs(module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
    execute(module)
    if run_job := vars(module).get("run_job"):
        vars(module)["run_job"] = import_module(f"{_ADAPTERS}._script.hydra").with_own_runs(run_job)


_AMENDED = {
    "hydra.core.utils": _separate_jobs,
    "torch.utils.tensorboard": _use_our_writer,
    "torch.utils.tensorboard.writer": _use_our_writer,
    "tensorboardX.writer": _use_our_writer,
    "mlflow": _use_our_store,
}


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] == "wandb":
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if name not in _AMENDED:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module
            loader.exec_module = lambda module: _AMENDED.get(module.__name__, _run)(module, execute)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        adapter = import_module(f"{_ADAPTERS}.wandb._modules")
        sys.modules[module.__name__] = adapter.standing_in_for(module)

    def find_distributions(self, context: Any) -> Iterator[Any]:
        """Lightning asks for W&B's version before it imports it."""
        if getattr(context, "name", None) == "wandb":
            yield import_module(f"{_ADAPTERS}.wandb._modules").Installed()


def _run(module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
    execute(module)


def install() -> None:
    if not any(isinstance(each, _Finder) for each in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
